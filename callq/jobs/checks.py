"""Checks of arguments, shared by JobQueue and the server. Each returns the value to use."""

import numbers
import reprlib
from typing import Any

from callq.jobs.rules import FOREVER

MAX_NAME_LENGTH = 1000
MAX_INTEGER = 2**53  # Redis's Lua holds numbers as doubles.


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {reprlib.repr(value)}")
    return value


def name(value: Any, what: str) -> str:
    if not 0 < len(text(value, what)) <= MAX_NAME_LENGTH:
        raise ValueError(f"{what} must have 1 to {MAX_NAME_LENGTH} characters, not {len(value)}")
    if not value.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value):
        raise ValueError(f"{what} cannot hold NUL or a lone surrogate: {reprlib.repr(value)}")
    return str.__str__(value)


def job_id(value: Any, what: str) -> str:
    is_number = not isinstance(value, str | bool) and isinstance(value, numbers.Integral)
    return name(str(value) if is_number else value, what)


def key(value: Any, what: str) -> str:
    if (checked := job_id(value, what)) == "*":
        raise ValueError(f"{what} cannot be '*': zaku's client would clear the queue to finish it")
    return checked


def integer(value: Any, what: str, least: int = -MAX_INTEGER) -> int:
    if not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {reprlib.repr(value)}")
    if not least <= int(value) <= MAX_INTEGER:
        raise ValueError(f"{what} must be between {least} and 2**53, not {reprlib.repr(value)}")
    return int(value)


def count(value: Any, what: str) -> int:
    return integer(value, what, least=0)


def positive(value: Any, what: str) -> int:
    return integer(value, what, least=1)


def seconds(value: Any, what: str, least: float = 0) -> float:
    if not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"{what} must be a number of seconds, not {reprlib.repr(value)}")
    if value < least or not value <= FOREVER:
        raise ValueError(f"{what} must be between {least} and 10**9 seconds, not {value}")
    return float(value)


def lease(value: Any, what: str) -> float:
    return seconds(value, what, least=0.1)


def timeout(value: Any, what: str) -> float:
    """None and infinity both mean no limit."""
    return FOREVER if value is None or value == float("inf") else seconds(value, what)
