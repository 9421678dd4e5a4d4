"""Holding back signals whose handlers may raise, while the main thread changes a queue."""

# The C module, because `signal` spends more on converting to enums than the calls take.
import _signal  # type: ignore[import-not-found]
from _signal import getsignal, signal
from collections.abc import Callable
from threading import get_ident, main_thread
from typing import Any

Held = list[tuple[int, Callable[..., Any]]]

_SIGNALS = [getattr(_signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(_signal, n)]
_arrived: dict[int, Any] = {}
_remember = _arrived.__setitem__


def hold() -> Held:
    """If the result is not empty, pass it to `release`."""
    held: Held = []
    if get_ident() == main_thread().ident:
        for number in _SIGNALS:
            if callable(handler := getsignal(number)) and handler is not _remember:
                try:
                    held.append((number, signal(number, _remember)))
                except ValueError:  # an embedded interpreter, where no handler runs in this thread
                    break
    return held


def release(held: Held) -> None:
    for number, handler in reversed(held):
        signal(number, handler)
    for number, handler in held if _arrived else ():
        if number in _arrived:
            handler(number, _arrived.pop(number))
