"""Noting which handles a pickle resolved, as a worker loads it.

What was loaded holds the objects that they stood for then. So it is dropped when one of them is
freed or swapped, and the next task that needs it loads it again.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_resolved: ContextVar[set[Hashable] | None] = ContextVar("resolved", default=None)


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
