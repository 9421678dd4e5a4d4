"""Waiting so that Ctrl-C is noticed.

On Windows no signal ends a wait for a lock, and so for a queue, an event or a future. A handler
runs only between two waits, so there a long wait is made of short ones. Elsewhere the system
resumes a wait that has no timeout, once a library such as polars has put in its own handler.
"""

import math
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_SLICE = 0.1
_FOR_EVER = repeat(3600.0)


def slices(timeout: float | None) -> Iterable[float]:
    """The timeouts to wait with, one after another, in the place of this one."""
    if sys.platform == "win32":
        return _short_slices(timeout)
    return _FOR_EVER if timeout is None else (timeout,)


def _short_slices(timeout: float | None) -> Iterator[float]:
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > _SLICE:
        yield _SLICE
    yield max(left, 0)


def get(queue: "SimpleQueue[T]", timeout: float | None = None) -> T:
    for seconds in slices(timeout):
        with suppress(Empty):
            return queue.get(timeout=seconds)
    raise Empty
