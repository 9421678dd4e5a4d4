"""Holding back signals whose handlers may raise, while the main thread changes a queue."""

# The C module, because `signal` spends more on converting to enums than the calls take.
import _signal  # type: ignore[import-not-found]
from _signal import getsignal, signal
from collections.abc import Callable
from threading import get_ident, main_thread
from typing import Any

_SIGNALS = [getattr(_signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(_signal, n)]
_handlers: dict[int, Callable[..., Any]] = {}  # the program's own
_arrived: dict[int, Any] = {}
_holding = False


def _stand_in(number: int, frame: Any) -> None:
    """It passes signals on outside a hold, since one handler may raise before all are restored."""
    if _holding:
        _arrived[number] = frame
    else:
        _handlers[number](number, frame)


def hold() -> list[int]:
    """If the result is not empty, pass it to `release`."""
    global _holding
    held: list[int] = []
    if not _holding and get_ident() == main_thread().ident:
        for number in _SIGNALS:
            if callable(handler := getsignal(number)):
                if handler is not _stand_in:
                    _handlers[number] = handler
                try:
                    signal(number, _stand_in)
                except ValueError:  # an embedded interpreter, where no handler runs in this thread
                    break
                held.append(number)
        _holding = held != []
    return held


def release(held: list[int]) -> None:
    global _holding
    _holding = False
    for number in held:
        signal(number, _handlers[number])
    for number in held if _arrived else ():
        if number in _arrived:
            _handlers[number](number, _arrived.pop(number))


def after_fork() -> None:
    """The thread that was holding signals back may not have come along."""
    global _holding
    _holding = False
