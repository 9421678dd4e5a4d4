"""Checking the numbers that users pass."""

import operator
from numbers import Real
from typing import Any


def integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be >= {least}, not {number}")
    return number


def seconds(name: str, value: Any, zero: bool = True) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not (float(value) > 0 or (zero and value == 0)):
        raise ValueError(f"{name} must be {'0 or more' if zero else 'more than 0'}, not {value!r}")
    return float(value)
