"""The time, as last given to the scheduler, and the alarms that the scheduler has set."""

import heapq
import itertools
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from callq.scheduler.model import NEVER


class Alarm(Enum):
    # For a task.
    RETRY = auto()  # its backoff is over
    TIMEOUT = auto()
    DEADLINE = auto()
    UNRESPONSIVE = auto()  # it was told to stop, and has had its grace
    UNREAD = auto()  # a stream that holds up a shutdown has not been read
    AFFINITY_WAIT = auto()  # it has waited long enough for its home worker
    # For a worker.
    STALL = auto()  # it holds work that was sent ahead, and may have met a long task
    UNANSWERED = auto()  # it has not answered a recall, so its link has probably stalled
    IDLE = auto()
    EXIT_GRACE = auto()  # it was asked to exit, and has had its grace
    SECOND_SIGTERM = auto()  # it was sent one SIGTERM, and only a second ends it
    TURN = auto()  # it has been held for a while, and is still not free
    # For the workers together.
    ABSENT = auto()  # tasks have waited, and no worker has come
    SIGNALLED = auto()  # every SIGTERM of a service's stop has arrived by now
    STOP = auto()  # all were sent SIGTERM, and yet the program has gone on
    # For a worker's index, a failed build, a backlog of items, a session and a client.
    RELAUNCH = auto()
    REBUILD = auto()
    BATCH_WAIT = auto()  # an item has waited `max_wait`
    UNUSED = auto()  # a session's `ttl` has passed since its last task
    GIVE_UP = auto()  # a client ended on an error, and no worker has come for its tasks


class Timers:
    """A cleared alarm stays in the heap, emptied, until it reaches the top or most are empty."""

    def __init__(self) -> None:
        self.now = 0.0
        self.next = NEVER  # when the first alarm is due
        self.by_subject: dict[Any, dict[Alarm, list[Any]]] = {}
        self._heap: list[list[Any]] = []  # [when, serial, alarm, subject]
        self._serials = itertools.count()
        self._cleared = 0

    def set(self, subject: Any, alarm: Alarm, delay: float) -> None:
        self.clear(subject, alarm)
        entry = [self.now + delay, next(self._serials), alarm, subject]
        self.by_subject.setdefault(subject, {})[alarm] = entry
        heapq.heappush(self._heap, entry)
        self.next = self._heap[0][0]

    def is_set(self, subject: Any, alarm: Alarm) -> bool:
        return alarm in self.by_subject.get(subject, ())

    def clear(self, subject: Any, *alarms: Alarm) -> None:
        """Clear these alarms of a subject, or all its alarms if none is named."""
        if (entries := self.by_subject.get(subject)) is None:
            return
        for alarm in alarms or list(entries):
            if entry := entries.pop(alarm, None):
                entry[2:] = None, None
                self._cleared += 1
        if not entries:
            del self.by_subject[subject]
        if self._cleared * 2 > len(self._heap):
            self._heap = sorted(entry for entry in self._heap if entry[2])
            self._cleared = 0
        while self._heap and not self._heap[0][2]:
            heapq.heappop(self._heap)
            self._cleared -= 1
        self.next = self._heap[0][0] if self._heap else NEVER

    def expired(self) -> Iterator[tuple[Alarm, Any]]:
        while self.next <= self.now:
            alarm, subject = self._heap[0][2:]
            self.clear(subject, alarm)
            yield alarm, subject
