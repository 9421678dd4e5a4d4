"""Carries what was read to fill `callq.current().state` over to the later tasks that use it.

Only the first task in a worker opens the model's file, but the results of all depend on it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import callq
from callq.pipeline.observed import variables
from callq.pipeline.observed.access import signature_of
from callq.pipeline.observed.watch import Observation

_ATTRIBUTE = "_callq_sources"


@contextmanager
def tracked_state() -> Iterator[Observation]:
    """Yields what the state was made from. Add the task's own observation to that."""
    state = vars(callq.current().state)
    sources: dict[str, Observation] = state.pop(_ATTRIBUTE, {})
    for name in [name for name in sources if name not in state or _is_stale(sources[name])]:
        del sources[name]
        state.pop(name, None)  # So that the task loads it again.
    before, seen = dict(state), Observation()
    for each in sources.values():
        seen.add(each)
    try:
        yield seen
        sources |= {x: seen for x in state if x not in before or state[x] is not before[x]}
    except BaseException:
        for name in state.keys() - before.keys():  # What it was made from is not known.
            del state[name]
        raise
    finally:
        if sources:
            state[_ATTRIBUTE] = sources


def _is_stale(seen: Observation) -> bool:
    files = (use.access for use in seen.files.uses if use.aspect == "contents")
    return any(signature_of(each.path) != each.signature for each in files) or any(
        digest not in (None, variables.digest(name, os.environ.get(name)))
        for name, digest in seen.variables.items()
    )
