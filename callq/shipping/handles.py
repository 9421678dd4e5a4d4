"""Noting which handles a pickle resolved, as a worker loads it.

What was loaded holds the objects that they stood for then. So it is dropped when one of them is
freed or swapped, and the next task that needs it loads it again.

A future among a call's arguments is a handle too, for its result. That travels beside the call.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_resolved: ContextVar[set[Hashable] | None] = ContextVar("resolved", default=None)
results: ContextVar[Sequence[Any]] = ContextVar("results")  # of the call that is being loaded


class Inputs(list[Any]):
    """The futures among a call's arguments. They come last in what a packed call keeps."""


def find_result(position: int) -> Any:
    return results.get()[position]


@contextmanager
def noting() -> Iterator[set[Hashable]]:
    found: set[Hashable] = set()
    token = _resolved.set(found)
    try:
        yield found
    finally:
        _resolved.reset(token)


def note(handles: Iterable[Hashable]) -> None:
    if (found := _resolved.get()) is not None:
        found.update(handles)


def call_with_row(fn: Callable[..., Any], row: tuple[Any, ...], _: object) -> Any:
    """For an item of a map that holds futures, and so must travel as a part of the function."""
    return fn(*row)
