"""Waiting for something that another process will put in the store."""

import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self

from callq import waits
from callq.jobs.stores import JobStore
from callq.jobs.stores.notices import LONGEST_SLEEP, Names, Subject, Watcher

_SHORTEST_SLEEP = 0.001
_LONGEST_PAUSE = 0.05


class Waiter:
    """One thread's sleep between its reads of a store. Leaving `with` removes its watchers.

    A notice or `wake` ends the sleep. On a polled store it also ends by itself, after a tenth of
    the time since anything last happened, and 50 ms at most.
    """

    def __init__(self) -> None:
        self._wakes: SimpleQueue[None] = SimpleQueue()  # Its put is safe in a signal handler.
        self._watching: list[tuple[JobStore, Watcher]] = []
        self._active_at = time.monotonic()
        self._races_lost = 0

    def watch(
        self,
        store: JobStore,
        queue: str,
        subject: Subject,
        notify: Callable[[Names], None] | None = None,
    ) -> None:
        """Have notices passed to `notify`, which is `wake` by default."""
        self._watching.append((store, watcher := Watcher(queue, subject, notify or self.wake)))
        store.watch(watcher)

    def wake(self, cause: object = None) -> None:
        """End the present sleep, or else the next one. Any thread may call it."""
        if self._wakes.empty():
            self._wakes.put(None)

    def sleep(self, limit: float) -> bool:
        """Sleep for up to `limit` seconds. Returns whether anything may have changed."""
        start = time.monotonic()
        if poll := any(store.is_polled for store, _ in self._watching):
            limit = min(limit, (start - self._active_at) / 10, _LONGEST_PAUSE)
        woken = False
        with suppress(Empty):
            waits.get(self._wakes, min(max(limit, _SHORTEST_SLEEP), LONGEST_SLEEP))
            woken, self._active_at = True, time.monotonic()
        if time.monotonic() - start > 1:
            self.record_take(found=True)  # Notices this rare need no back-off.
        return woken or poll or limit > LONGEST_SLEEP

    def record_take(self, found: bool) -> None:
        """Back off from notices after several takes in a row have found no job.

        Every idle consumer is notified of every job, and only one of them gets it.
        """
        self._races_lost = 0 if found else self._races_lost + 1
        for _, watcher in self._watching:
            if watcher.subject == "jobs":
                watcher.pause = min(max(self._races_lost - 2, 0) * 0.005, _LONGEST_PAUSE)

    def __enter__(self) -> Self:
        self._active_at = time.monotonic()
        return self

    def __exit__(self, *details: object) -> None:
        while self._watching:
            store, watcher = self._watching.pop()
            store.unwatch(watcher)
