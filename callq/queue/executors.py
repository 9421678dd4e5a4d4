"""Threads for work that may run the user's code, so that such work never holds up the pool.

Only the queue's own threads put work here, so ordinary locks are safe from Ctrl-C.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import process_time, sleep
from typing import Any

_CHECK_SECONDS = 0.02


def run_quietly(work: Callable[..., object], *args: Any) -> None:
    try:
        work(*args)
    except BaseException:
        logging.getLogger("callq").exception("an error escaped a callback")


class DeferredExecutor:
    """Keeps work until `catch_up`, for a queue that has no threads."""

    def __init__(self) -> None:
        self.threads: set[threading.Thread] = set()
        self._work: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()

    def put(self, work: Callable[..., object], *args: Any) -> None:
        self._work.append((work, args))

    def catch_up(self) -> None:
        while self._work:
            try:
                work, args = self._work.popleft()
            except IndexError:  # another thread took the last
                break
            work(*args)

    def close(self) -> None:
        """Finish the work. No more may be put."""


class SerialExecutor(DeferredExecutor):
    """Runs work in order, on a thread that starts with the first piece of work."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._changed = threading.Condition(threading.Lock())
        self._serving = self._idle = self._finished = 0
        self._closed = False

    def put(self, work: Callable[..., object], *args: Any) -> None:
        with self._changed:
            self._work.append((work, args))
            self._changed.notify()
            if not self._serving:
                self._serving += self._start(self._serve)
            elif len(self._work) > self._idle:
                self._fall_behind()
            stranded = not self._serving
        if stranded:  # the interpreter is exiting, and starts no more threads
            run_quietly(self.catch_up)

    def _fall_behind(self) -> None:
        """Called when no thread is free for the waiting work."""

    def _start(self, target: Callable[[], None]) -> bool:
        thread = threading.Thread(target=target, name=self._name, daemon=True)
        self.threads.add(thread)  # first, since its work may ask whether the thread is ours
        with suppress(RuntimeError):
            thread.start()
            return True
        self.threads.remove(thread)
        return False

    def _serve(self) -> None:
        while True:
            with self._changed:
                while not self._work:
                    if self._idle or self._closed:  # one idle thread is enough
                        self._serving -= 1
                        return
                    self._idle += 1
                    self._changed.wait()
                    self._idle -= 1
                work, args = self._work.popleft()
            run_quietly(work, *args)
            del work, args
            self._finished += 1

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        while others := [t for t in self._alive() if t is not threading.current_thread()]:
            others[0].join()

    def _alive(self) -> list[threading.Thread]:
        with self._changed:
            return [thread for thread in self.threads if thread.is_alive()]


class ElasticExecutor(SerialExecutor):
    """Runs work in any order, and adds threads without limit while that work is blocked."""

    _watching = False

    def _fall_behind(self) -> None:
        if not self._watching:
            self.threads = {thread for thread in self.threads if thread.is_alive()}
            self._watching = self._start(self._watch)

    def _watch(self) -> None:
        while True:
            finished, cpu = self._finished, process_time()
            sleep(_CHECK_SECONDS)
            with self._changed:
                if not self._work:
                    self._watching = False
                    return
                if finished == self._finished:
                    # Threads that compute would only slow each other down, so add those slowly.
                    blocked = process_time() - cpu < _CHECK_SECONDS / 2
                    for _ in range(min(self._serving if blocked else 1, len(self._work))):
                        self._serving += self._start(self._serve)
