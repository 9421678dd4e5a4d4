"""Threads for the user's code, so that it never holds up the driver."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any

PATIENCE = 0.02
_MOST_THREADS = 64


def run_quietly(work: Callable[..., object], args: tuple[Any, ...]) -> None:
    try:
        work(*args)
    except BaseException:
        logging.getLogger("callq").exception("an error escaped a callback")


class Lane:
    """Runs work in order on a thread, or, before `start` and after `close`, at once."""

    submitted = 0
    finished = 0

    def __init__(self, name: str) -> None:
        self._name = name
        self._work: SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]] | None] = (
            SimpleQueue()
        )
        self.threads: list[threading.Thread] = []

    def start(self) -> None:
        self._add_thread(self._run, True)

    def _add_thread(self, target: Callable[..., object], *args: Any) -> None:
        thread = threading.Thread(target=target, args=args, name=self._name, daemon=True)
        thread.start()
        self.threads = [*(other for other in self.threads if other.is_alive()), thread]

    def put(self, work: Callable[..., object], *args: Any) -> None:
        if self.threads:
            self.submitted += 1
            self._work.put((work, args))
            if not self.threads:  # it closed meanwhile
                self._run_what_is_left()
        else:
            work(*args)

    def _run(self, lasting: bool) -> None:
        with suppress(Empty):
            while (item := self._work.get(lasting)) is not None:
                run_quietly(*item)
                del item
                self.finished += 1
            self._work.put(None)  # for the other threads

    def close(self) -> None:
        self._work.put(None)
        for thread in self.threads:
            thread.join()
        self.threads = []
        self._run_what_is_left()

    def _run_what_is_left(self) -> None:
        with suppress(Empty):
            while True:
                if item := self._work.get_nowait():
                    run_quietly(*item)


class WideningLane(Lane):
    """Keeps no order, and gains a thread for as long as slow work blocks the rest."""

    _watched = False
    _progress = -1, 0.0

    def __init__(self, name: str, wake_watcher: Callable[[], None]) -> None:
        super().__init__(name)
        self._wake_watcher = wake_watcher

    def put(self, work: Callable[..., object], *args: Any) -> None:
        super().put(work, *args)
        if not self._watched and self.submitted - self.finished > 1:
            self._watched = True
            self._wake_watcher()

    def put_first(self, work: Callable[..., object], *args: Any) -> None:
        """For the thread that polls: ahead of whatever waits."""
        if self.submitted == self.finished or not self._widen(run_quietly, work, args):
            self.put(work, *args)

    def watch(self, now: float) -> bool:
        """Returns whether to call again within PATIENCE."""
        self._watched = False
        if self._work.empty():
            return False
        self._watched = True
        finished, since = self._progress
        if finished != self.finished:
            self._progress = self.finished, now
        elif now - since >= PATIENCE:
            self._progress = finished, now
            self._widen(self._run, False)
        return True

    def _widen(self, target: Callable[..., object], *args: Any) -> bool:
        if sum(thread.is_alive() for thread in self.threads) < _MOST_THREADS:
            with suppress(RuntimeError):  # the interpreter is exiting
                self._add_thread(target, *args)
                return True
        return False

    def close(self) -> None:
        """Go on widening, since what blocks the lane may be waiting for what is behind it."""
        while self.watch(monotonic()):
            sleep(0.001)
        super().close()
