"""Waiting for something that another process will put in the store."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def pause_after(waited: float) -> float:
    """A short wait is overshot by a tenth at most, and a long one costs 20 looks a second."""
    return min(max(waited / 10, 0.001), 0.05)


def poll(look: Callable[[], T], timeout: float) -> T:
    """Return the first true value of `look`, or its value at the deadline."""
    start = time.monotonic()
    while not (found := look()) and (waited := time.monotonic() - start) < timeout:
        time.sleep(min(pause_after(waited), timeout - waited))
    return found
