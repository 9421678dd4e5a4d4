"""What the pools are given to run."""

import functools
import os
import sys
import time
from typing import Any


def no_op(value: Any) -> Any:
    return value


def spin(seconds: float) -> None:
    """Burns CPU time, so that being descheduled does not count as work."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def pid_after(seconds: float) -> int:
    time.sleep(seconds)
    return os.getpid()


def read_slice(array: Any, part: int) -> float:
    """200 parts cover the array."""
    size = len(array) // 200
    return float(array[part * size : (part + 1) * size].sum())


@functools.cache
def _model() -> Any:
    sys.path.append(os.path.join(os.path.dirname(__file__), "../examples/search_service"))
    os.environ["OMP_NUM_THREADS"] = "1"  # the same in every pool; callq alone would set it
    import model

    return model.Encoder("full")


def embed(texts: list[str]) -> Any:
    return [_model().embed([text]) for text in texts]
