"""Deadlines. A worker has one at a time, so a million timed tasks leave no million entries."""

import heapq
import itertools
from collections.abc import Iterator

from callq.scheduler.model import NEVER, Task, Worker


class Timers:
    def __init__(self) -> None:
        self.next = NEVER
        self._heap: list[tuple[float, int, Worker | Task]] = []
        self._serials = itertools.count()

    def watch(self, worker: Worker, due: float) -> None:
        worker.due = due
        if due < worker.alarm:
            worker.alarm = due
            self.add(due, worker)

    def add(self, due: float, subject: Worker | Task) -> None:
        heapq.heappush(self._heap, (due, next(self._serials), subject))
        self.next = self._heap[0][0]

    def expired(self, now: float) -> Iterator[Worker | Task]:
        while self.next <= now:
            when, _, subject = heapq.heappop(self._heap)
            self.next = self._heap[0][0] if self._heap else NEVER
            if isinstance(subject, Task):
                yield subject
            elif when == subject.alarm:
                due, subject.alarm = subject.due, NEVER
                if due <= now:
                    subject.due = NEVER
                    yield subject
                else:
                    self.watch(subject, due)
