"""Deriving seeds, and applying them to the global generators."""

import threading
from functools import cache
from typing import Any


def derive(base: int, family: str, position: int) -> int:
    """63 bits, so that a seed fits a signed 64-bit column."""
    if family == "view" and position == 0:
        return base
    from hashlib import blake2b

    return int.from_bytes(blake2b(f"{base:x} {family} {position}".encode()).digest()[:8]) >> 1


@cache
def _numpy_random() -> Any:
    """Imported now, since a task that imported it itself would find it unseeded."""
    try:
        import numpy.random
    except ImportError:
        return None
    return numpy.random


def apply(seed: int | None) -> None:
    """None draws from the operating system."""
    import random

    random.seed(seed)
    if numpy_random := _numpy_random():
        # Both are Mersenne Twisters: given the same key, they would be the same stream.
        key = None if seed is None else divmod(derive(seed, "numpy", 0), 1 << 32)
        numpy_random.seed(key)


def save() -> list[Any]:
    import random

    state: list[Any] = [(random.setstate, random.getstate())]
    if numpy_random := _numpy_random():
        state.append((numpy_random.set_state, numpy_random.get_state()))
    return state


def restore(state: list[Any]) -> None:
    for put, value in state:
        put(value)


class Loan:
    """Lends the caller's generators to seeded tasks in its own process, and gives them back."""

    _lock = threading.Lock()
    _borrowers = 0
    _callers: list[Any]
    _thread = threading.local()

    def __enter__(self) -> None:
        with Loan._lock:
            self._found = save()
            if not Loan._borrowers:
                Loan._callers = self._found
            Loan._borrowers += 1
        self._nested = getattr(Loan._thread, "borrowing", False)
        Loan._thread.borrowing = True

    def __exit__(self, *_: object) -> None:
        Loan._thread.borrowing = self._nested
        with Loan._lock:
            Loan._borrowers -= 1
            if not Loan._borrowers:
                restore(Loan._callers)
            elif self._nested:
                restore(self._found)
