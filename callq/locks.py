"""Holding a lock in a caller's thread, where a Ctrl-C can land on any instruction."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def holding(lock: Any, work: Callable[..., T], *args: Any) -> T:
    """Call `work` holding an `RLock`. A `with` has instructions that its handler does not cover."""
    try:
        lock.acquire()
        result = work(*args)
        lock.release()
    except BaseException:
        with suppress(RuntimeError):  # the lock was not yet taken, or is already free
            lock.release()
        raise
    return result
