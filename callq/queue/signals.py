"""Holding back Ctrl-C while the main thread is halfway through a change to a queue."""

# The C module, because `signal` spends more on converting to enums than the calls take.
from _signal import SIGINT, default_int_handler, getsignal, signal  # type: ignore[import-not-found]
from threading import get_ident, main_thread
from typing import Any

_pressed: list[Any] = []


def _remember(*_: Any) -> None:
    _pressed.append(True)


def hold() -> bool:
    """Returns whether `release` must follow."""
    if getsignal(SIGINT) is not default_int_handler or get_ident() != main_thread().ident:
        return False
    try:
        signal(SIGINT, _remember)
    except ValueError:  # not the main interpreter
        return False
    return True


def release() -> None:
    signal(SIGINT, default_int_handler)
    if _pressed:
        _pressed.clear()
        raise KeyboardInterrupt
