"""Holding a lock in a caller's thread, where a Ctrl-C can land on any instruction."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def holding(lock: Any, work: Callable[..., T], *args: Any) -> T:
    """For an `RLock`. A `with` has instructions after its body that its handler does not cover."""
    try:
        lock.acquire()
        result = work(*args)
        lock.release()
    except BaseException:
        with suppress(RuntimeError):  # it was not yet taken, or is already free
            lock.release()
        raise
    return result
