"""Noting which handles a pickle resolved, as a worker loads it.

A loaded value holds the objects that its handles stood for at the time. So the value is dropped
when one of those objects is freed or swapped, and the next task that needs it loads it again.

A future among a call's arguments is a handle too, for its result. The result travels beside the
call.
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
    """Runs a map's item that holds futures. Such an item travels as a part of the function."""
    return fn(*row)
