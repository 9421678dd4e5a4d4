"""Carries what was read to fill `callq.current().state` over to the later tasks that use it.

Only the first task in a worker opens the model's file, but every task's result depends on it.
"""

import gc
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import callq
from callq.pipeline.observed import places, variables
from callq.pipeline.observed.watch import Observation, WatchSettings
from callq.shipping.objects.functions import cell_values

_ATTRIBUTE = "_callq_sources"
_REACH_ANY_NAME = {"getattr", "vars", "__dict__"}
_DEEPEST, _MOST_ITEMS = 3, 20


class Provenance(NamedTuple):
    seen: Observation
    environment: dict[str, str]


@contextmanager
def tracked_state(scope: WatchSettings, names: set[str]) -> Iterator[Observation]:
    """Yields what the state was made from. Add the task's own observation to that.

    `names` are the names that the task's code uses.
    """
    state = vars(callq.current().state)
    sources: dict[str, Provenance] = state.pop(_ATTRIBUTE, {})
    for name in [name for name in sources if name not in state or is_stale(sources[name])]:
        del sources[name]
        state.pop(name, None)  # So that the task loads it again.
    before, seen = {name: _outline(value) for name, value in state.items()}, Observation()
    for each in sources.values():
        seen.add(each.seen)
    foreign = state.keys() - sources.keys()
    used = foreign if names & _REACH_ANY_NAME else foreign & names
    if used and not places.Ignored(scope.ignore, ()).has_word(places.STATE):
        seen.unknown = f"callq did not see what its worker's `state.{min(used)}` was made from"

    def filled() -> list[str]:
        return [x for x in state.keys() - foreign if _outline(state[x]) != before.get(x)]

    try:
        yield seen
        sources |= dict.fromkeys(filled(), Provenance(seen, dict(os.environ)))
    except BaseException:
        for name in filled():  # A failed task's reads are not known.
            del state[name]
        raise
    finally:
        if sources:
            state[_ATTRIBUTE] = sources


class _Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _outline(value: Any, depth: int = _DEEPEST) -> list[Any]:
    """A quick outline of a value: enough to see that it was replaced, or that a cache grew."""
    if isinstance(value, dict | list | set):
        parts: Collection[Any] = value.values() if isinstance(value, dict) else value
    elif isinstance(value, FunctionType):  # A function's globals are no part of the state.
        parts = [*cell_values(value.__closure__), *(value.__defaults__ or ())]
    elif isinstance(value, type | ModuleType):
        parts = ()
    else:  # The referents include `__slots__`, and what a cache written in C holds.
        own = getattr(value, "__dict__", {})
        parts = [*own.values(), *(each for each in gc.get_referents(value) if each is not own)]
    items = islice(parts, _MOST_ITEMS * bool(depth))
    return [_Same(value), len(parts), [_outline(each, depth - 1) for each in items]]


def is_stale(source: Provenance) -> bool:
    seen, then = source
    is_whole = variables.EVERY in seen.variables
    names = then.keys() | os.environ.keys() if is_whole else seen.variables
    return any(use.has_changed() for use in seen.files.uses) or any(
        then.get(name) != os.environ.get(name) for name in names
    )
