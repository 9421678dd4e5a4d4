"""Names in the user's modules that the caller has assigned from outside: `config.RATE = 5`.

A worker imports its own copy of a module, and much that an import computes should differ there. So
a value travels only if the caller is known to have assigned it:

- the module sets the name to a literal, and it now has another value;
- it held a constant when a task first used the module, and holds something else now; or
- another text assigns it (`outside.py`), or it comes from a value that is gone (`history.py`).

A small value goes with every call. A large one, or an object that may be just as the import made
it, goes only with the calls that use it, and is merged into the worker's own (`merging.py`).

What a module's own functions assign is its state, and stays each process's own.
"""

import linecache
import logging
import re
from collections.abc import Collection, Iterator
from functools import cache
from math import inf
from operator import is_
from typing import Any, NamedTuple

from callq import _compat
from callq.shipping.importable import is_own
from callq.shipping.objects import imported, paths
from callq.shipping.objects.changes import is_constant, is_frozen
from callq.shipping.objects.paths import Missing
from callq.shipping.objects.pickling import Pickler, TooLarge
from callq.shipping.settings import history, merging, outside
from callq.shipping.settings.libraries import Values, Watch
from callq.shipping.settings.originals import Withheld
from callq.shipping.settings.outside import Change

_MOST_BYTES = 1 << 13  # for a value that goes with every call


class _Use(NamedTuple):
    spec: Any  # a reload makes another
    constants: Values  # as importing left them, as far as is known
    literals: set[str]  # those for which that is certain
    state: set[str]
    merged: set[str]  # once a name has gone that way it stays there, so that it has one owner
    live: set[str]  # the names whose values cannot be pickled
    first: dict[str, int]  # the id of the first such value that each was seen with


in_use: dict[str, _Use] = {}
# The objects that have been sent to be merged, each with the modules that were there by then.
edited: dict[imported.Address, Collection[str]] = {}
news: list[object] = []  # it grows whenever tasks may have come to need more of any module


def note_use(values: dict[str, Any]) -> None:
    """For the globals of a module that a task's code reaches."""
    name, spec = values.get("__name__", ""), values.get("__spec__")
    if spec is None or name == "__main__" or (name in in_use and in_use[name].spec is spec):
        return
    from callq.shipping.settings import texts

    linecache.checkcache(values["__file__"])
    outside.survey(is_stale=outside.survey().specs.get(name) is not spec)
    text = texts.read(outside.source_of(values), False)
    literals = {key: x for key, x in text.literals.items() if is_constant(x)}
    known = {key: x for key, x in list(values.items()) if key[:2] != "__" and is_constant(x)}
    for key, literal in literals.items():
        if type(known.get(key, Missing)) is not type(literal) or known[key] != literal:
            known[key] = literal  # else it keeps the very object, so that identity tells
    for origin, _ in history.changes_before(name):
        note_use(imported.globals_of(origin))
    # It is listed only once it is known what is merged, since other threads take that as done.
    _read(values, use := _Use(spec, known, set(literals), text.declared_global, set(), set(), {}))
    in_use[name] = use
    news.append(name)


def note_edit(address: imported.Address) -> None:
    if address not in edited:
        edited[address] = outside.survey().specs.keys()
        news.append(address)


def has_state(values: dict[str, Any]) -> bool:
    """Whether these are the globals of a user's module whose functions assign some of them."""
    is_users = values.get("__spec__") and is_own(values.get("__file__"))
    return bool(is_users and re.search(r"\bglobal\s", outside.source_of(values)))


def read(values: dict[str, Any]) -> tuple[Watch | None, dict[str, bytes]]:
    """How to tell that nothing has changed since, and the pickles of what was assigned."""
    if is_own(values.get("__file__")):
        note_use(values)  # it may have been imported afresh, and computed other constants
    use = in_use.get(values.get("__name__", ""))
    return _read(values, use) if use and use.spec is values.get("__spec__") else (None, {})


def _read(values: dict[str, Any], use: _Use) -> tuple[Watch | None, dict[str, bytes]]:
    module, survey, counter = values["__name__"], outside.survey(), _compat.edit_counter(values)
    if survey.serial not in news:
        news.append(survey.serial)
    count = counter and counter.value
    assigned = [each for each in survey.changes(module) if each.how in ("assigns", "may assign")]
    computed = history.computed_from_lost_values(survey, module)
    known = dict.fromkeys((*computed, *(each.key for each in assigned)), Missing)
    known = use.constants | known | {key: use.constants[key] for key in use.literals}
    seen = {key: paths.get(values, key) for key in known.keys() - use.state - use.merged}
    new = {key: x for key, x in seen.items() if x is not known[key] and x is not Missing}
    pickles = _pickles(module, use, new, assigned)
    names, attributes = ([key for key in seen if ("." in key) is dot] for dot in (False, True))
    named = [values.get(name) if seen[name] is Missing else seen[name] for name in names]
    mutable = [key for key in pickles if not is_constant(new[key]) and key not in use.live]
    is_simple = not (attributes or mutable)

    def holds() -> bool:
        is_untouched = counter is not None and counter.value == count
        if not (is_untouched or all(map(is_, map(values.get, names), named))):
            return False
        return is_simple or (
            all(paths.get(values, key) is seen[key] for key in attributes)
            and all(_pickle(new[key]) == pickles[key] for key in mutable)
        )

    return holds if seen else None, pickles


def _pickle(value: Any) -> bytes:
    return Pickler(inf, limit=_MOST_BYTES).in_one_piece(value)


def _pickles(module: str, use: _Use, values: Values, assigned: list[Change]) -> dict[str, bytes]:
    """Of those that are to go with every call."""
    pickles = {}
    for key, value in sorted(values.items()):
        if not paths.is_definition(module, key, value):
            changes = [each for each in assigned if each.key == key and each.how == "assigns"]
            pickle, is_merged = _route(module, use, key, value, changes)
            if pickle and not is_merged:
                pickles[key] = pickle
            elif is_merged and not imported.is_a_librarys(value):
                use.merged.add(key)
                news.append(key)
    guards = set(_guards(use, values, assigned))
    return {key: pickle for key, pickle in pickles.items() if key not in guards}


def _route(
    module: str, use: _Use, key: str, value: Any, changes: list[Change]
) -> tuple[bytes | None, bool]:
    """The value's pickle or its stand-in's, and whether it is to be merged instead."""
    is_certain = key in use.constants or any(each.module == outside.SCRIPT for each in changes)
    is_merged = not is_certain and paths.is_data(key, value) and not is_frozen(value, depth=3)
    use.live.discard(key)
    try:
        try:
            return _pickle(value), is_merged
        except TooLarge:
            Pickler().pack(value, copy=False)  # it may fail further on
            return None, True
    except Exception:
        use.live.add(key)
    if is_certain or "." in key or any(each.is_patch for each in changes):
        _warn(module, key)
    is_merged &= not callable(value)  # a mock, in place of a function
    if merging.has_parts(value):
        return None, is_merged
    if _has_been_assigned(changes, use.first.setdefault(key, id(value)) != id(value)):
        return _pickle(Withheld(f"{module}.{key}", "")), False
    return _pickle(Withheld(f"{module}.{key}", type(value).__name__)), is_merged


def _has_been_assigned(changes: list[Change], is_another: bool) -> bool:
    """By code that a worker does not run itself, as a task or as it imports a module."""
    callers = [x for x in changes if (x.function or x.module == outside.SCRIPT) and not x.is_patch]
    is_another &= not any(each.is_patch for each in changes)
    places = [(each.module, each.function) for each in callers]
    return any(
        history.has_run(each) or (is_another and places.count(place) == 1)  # else it may undo that
        for each, place in zip(callers, places, strict=True)
        if place not in outside.run_by_tasks
    )


def _guards(use: _Use, values: Values, assigned: list[Change]) -> Iterator[str]:
    """One such as `READY = True` is no good without the connection that it stands for."""
    makers = {(x.module, x.function) for x in assigned if x.key in use.live and x.function}
    for key, _, by, function, *_ in assigned:
        uses_callq = "callq" in outside.survey().imports.get(by, ())
        is_guard = not uses_callq or type(values.get(key)) is bool
        if is_guard and (by, function) in makers and key not in use.live:
            yield key


@cache
def _warn(module: str, key: str) -> None:
    logging.getLogger("callq").warning(
        "What this process has assigned to %s.%s cannot be pickled, so it is not sent. "
        "If tasks need it, a set-up must assign it in the workers.",
        *(module, key),
    )
