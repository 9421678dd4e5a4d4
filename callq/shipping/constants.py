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
import sys
from functools import cache
from math import inf
from operator import is_, is_not
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from callq import _compat
from callq.errors import SerializationError
from callq.shipping import history, imported, outside, paths
from callq.shipping.changes import is_frozen
from callq.shipping.libraries import Library, Values, Watch
from callq.shipping.modules import is_own
from callq.shipping.outside import Change
from callq.shipping.paths import Missing
from callq.shipping.pickling import Pickler, TooLarge
from callq.shipping.stdlib import LOCKS

_MOST_BYTES = 1 << 13  # for a value that goes with every call


def is_constant(value: Any) -> bool:
    is_code = callable(value) or issubclass(type(value), ModuleType)
    return not is_code and type(value) not in (object, *LOCKS) and is_frozen(value, depth=3)


class _Withheld:
    """Stands in a worker for an assigned value that cannot be pickled, and refuses any use.

    If the assignment may never have run, `kind` names the value's class.
    """

    def __init__(self, name: str, kind: str) -> None:
        self._name, self._kind = name, kind

    def _replaces(self, own: Any) -> bool:
        """Code looks for None to make its own, and an import's own object may be the same."""
        return own is not None and own is not Missing and type(own).__name__ != self._kind

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise SerializationError(
            f"the caller has assigned something to {self._name} that cannot be pickled; assign it "
            "in each worker with a set-up"
        )

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._refuse()

    __bool__ = __call__ = __enter__ = __exit__ = __getitem__ = __iter__ = _refuse


# In the caller.


class _Use(NamedTuple):
    spec: Any  # a reload makes another
    constants: Values  # as importing left them, as far as is known
    literals: set[str]  # those for which that is certain
    state: set[str]
    merged: set[str]  # once a name has gone that way it stays there, so that it has one owner
    live: set[str]  # the names whose values cannot be pickled


in_use: dict[str, _Use] = {}
news: list[object] = []  # it grows whenever tasks may have come to need more of any module


def note_use(values: dict[str, Any]) -> None:
    """For the globals of a module that a task's code reaches."""
    name, spec = values.get("__name__", ""), values.get("__spec__")
    if spec is None or name == "__main__" or (name in in_use and in_use[name].spec is spec):
        return
    from callq.shipping import texts  # which no worker needs

    linecache.checkcache(values["__file__"])
    outside.survey(is_stale=outside.survey().specs.get(name) is not spec)
    text = texts.read(outside.source_of(values), False)
    literals = {key: x for key, x in text.literals.items() if is_constant(x)}
    known = {key: x for key, x in list(values.items()) if key[:2] != "__" and is_constant(x)}
    for key, literal in literals.items():
        if type(known.get(key, Missing)) is not type(literal) or known[key] != literal:
            known[key] = literal  # else it keeps the very object, so that identity tells
    for origin, _ in history.changes_before(outside.survey()).get(name, ()):
        note_use(imported.globals_of(origin))
    # It is listed only once it is known what is merged, since other threads take that as done.
    _read(values, use := _Use(spec, known, set(literals), text.declared_global, set(), set()))
    in_use[name] = use
    news.append(name)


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
    by_script = {x.key for x in assigned if (x.how, x.module) == ("assigns", "__main__")}
    at_the_top = {x.key for x in assigned if x.key in by_script and not x.function}
    for key, value in sorted(values.items()):
        if paths.is_definition(module, key, value):
            continue
        is_certain = key in by_script or key in use.constants
        is_merged = not is_certain and paths.is_data(key, value) and not is_frozen(value, depth=3)
        use.live.discard(key)
        try:
            try:
                pickles[key] = _pickle(value)
            except TooLarge:
                Pickler().pack(value, copy=False)  # it may fail further on
                is_merged = True
        except Exception:
            use.live.add(key)
            if is_certain or "." in key:
                _warn(module, key)
            is_merged &= not callable(value)  # a mock, in place of a function
            if not (is_merged or _has_parts(value)):
                kind = "" if key in at_the_top else type(value).__name__
                pickles[key] = _pickle(_Withheld(f"{module}.{key}", kind))
        if is_merged:
            pickles.pop(key, None)
            if not imported.is_a_librarys(value):
                use.merged.add(key)
                news.append(key)
    # A guard, such as `READY = True`, is no good without the connection that it stands for.
    makers = {(x.module, x.function) for x in assigned if x.key in use.live and x.function}
    for key, _, by, function, *_ in assigned:
        is_guard = (
            "callq" not in outside.survey().imports.get(by, ()) or type(values.get(key)) is bool
        )
        if is_guard and (by, function) in makers and key not in use.live:
            pickles.pop(key, None)
    return pickles


def _has_parts(value: Any) -> bool:
    """Merging carries those parts of such an object that can be pickled."""
    home = imported.globals_of(str(type(value).__module__))
    return issubclass(type(value), dict | SimpleNamespace) or is_own(home.get("__file__"))


@cache
def _warn(module: str, key: str) -> None:
    logging.getLogger("callq").warning(
        "What this process has assigned to %s.%s cannot be pickled, so it is not sent. "
        "If tasks need it, a set-up must assign it in the workers.",
        *(module, key),
    )


# In a worker.


class _Id(int):
    """Stands for an object that may be large, and must be freed if the worker drops it."""


_as_imported: WeakKeyDictionary[ModuleType, Values] = WeakKeyDictionary()


def note_import(module: ModuleType) -> Values:
    """As the module's import ends."""
    marks = {key: _mark(value) for key, value in paths.everything(module).items()}
    _as_imported[module] = marks
    return marks


def take_as_imported(module: ModuleType, key: str) -> None:
    _as_imported[module][key] = _mark(paths.get(vars(module), key))


def _mark(value: Any) -> Any:
    return value if is_constant(value) else _Id(id(value))


def _is(mark: Any, value: Any) -> bool:
    return mark == id(value) if type(mark) is _Id else mark is value


def has_been_imported(name: str) -> bool:
    return type(module := sys.modules.get(name)) is ModuleType and module in _as_imported


def is_as_imported(module: ModuleType, key: str) -> bool:
    marks = _as_imported.get(module) or note_import(module)
    return _is(marks.get(key, Missing), paths.get(vars(module), key))


def _write(module: ModuleType, values: Values) -> None:
    for key, value in values.items():
        if type(value) is not _Withheld or value._replaces(paths.get(vars(module), key)):
            paths.put(module, key, value)


class _OwnModule(Library):
    def changed(self, module: Any) -> Values:
        marks = _as_imported.get(module) or note_import(module)
        return {
            k: x for k, x in paths.everything(module).items() if not _is(marks.get(k, Missing), x)
        }


OWN_MODULE = _OwnModule(paths.everything, note_import, _write, lambda _: bool, differ=is_not)
