"""Counting the unfinished tasks of a view or a session."""

import threading
from collections.abc import Callable

from callq.queue.flag import Flag
from callq.worker.control import uninterruptible


class Scope:
    closed = False
    _count = 0

    def __init__(self, parent: "Scope | None", when_over: Callable[[], None] | None = None) -> None:
        self.parent = parent
        self._when_over = when_over
        self._lock = threading.RLock()  # a finalizer may close it from inside `enter`
        self._waiting: list[Flag] = []

    @uninterruptible
    def enter(self, count: int) -> None:
        with self._lock:
            if self.closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self.parent is not None:
                self.parent.enter(count)
            self._count += count

    @uninterruptible
    def leave(self, count: int) -> None:
        with self._lock:
            self._count -= count
            if self.closed and not self._count:
                if self._when_over is not None:
                    self._when_over()
                    self._when_over = None
                while self._waiting:
                    self._waiting.pop().set()
        if self.parent is not None and count:
            self.parent.leave(count)

    def close(self) -> Flag:
        """The flag is set once the last task has ended."""
        over = Flag()
        with self._lock:
            self.closed = True
            self._waiting.append(over)
            self.leave(0)
        return over


def is_within(inner: Scope | None, outer: Scope | None) -> bool:
    """None stands for the whole queue."""
    return inner is outer or (inner is not None and is_within(inner.parent, outer))
