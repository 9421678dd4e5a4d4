"""Names in the user's modules that the caller has assigned from outside: `config.RATE = 5`.

A worker imports its own copy of a module, and much that an import computes should differ there. So
a value travels only if the caller is known to have assigned it:

- the module sets the name to a literal, and it now has another value;
- the script has a statement that assigns it, or an attribute of one of the module's classes; or
- it held a constant when a task first used the module, and holds something else now.

What a module's own functions assign is its state, and stays each process's own. So do all its
names once one has been given a live object, since `READY = True` is no good without its `MODEL`.
"""

import linecache
import logging
import re
from contextlib import suppress
from functools import cache
from math import inf
from operator import is_, is_not
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from callq import _compat
from callq.shipping import outside
from callq.shipping.changes import is_frozen
from callq.shipping.ledgers import Missing
from callq.shipping.libraries import Library, Values, Watch
from callq.shipping.modules import is_own
from callq.shipping.pickling import Pickler, TooLarge
from callq.shipping.stdlib import LOCKS

_MOST_BYTES = 1 << 13  # it goes with every call


def _is_constant(value: Any) -> bool:
    is_code = callable(value) or issubclass(type(value), ModuleType)
    return not is_code and type(value) not in (object, *LOCKS) and is_frozen(value, depth=3)


def _get(values: dict[str, Any], key: str) -> Any:
    """A key is a global's name, or `Class.name`."""
    owner, _, name = key.rpartition(".")
    return (getattr(values.get(owner), "__dict__", {}) if owner else values).get(name, Missing)


# In the caller.


class _Use(NamedTuple):
    spec: Any  # a reload makes another
    constants: Values  # as importing left them, as far as is known
    literals: set[str]  # those for which that is certain
    state: set[str]


in_use: dict[str, _Use] = {}
uses: list[str] = []  # it grows with each change to `in_use`


def note_use(values: dict[str, Any]) -> None:
    """For the globals of a module that a task's code reaches."""
    name, spec = values.get("__name__", ""), values.get("__spec__")
    if spec is None or name == "__main__" or (name in in_use and in_use[name].spec is spec):
        return
    linecache.checkcache(values["__file__"])
    literals, state = _bindings("".join(linecache.getlines(values["__file__"])))
    known = {key: x for key, x in list(values.items()) if key[:2] != "__" and _is_constant(x)}
    for key, literal in literals.items():
        if type(known.get(key, Missing)) is not type(literal) or known[key] != literal:
            known[key] = literal  # else it keeps the very object, so that identity tells
    in_use[name] = _Use(spec, known, set(literals), state)
    uses.append(name)


def has_state(values: dict[str, Any]) -> bool:
    """Whether these are the globals of a user's module whose functions assign some of them."""
    if not values.get("__spec__") or not is_own(file := values.get("__file__")):
        return False
    return bool(re.search(r"\bglobal\s", "".join(linecache.getlines(str(file)))))


def _bindings(source: str) -> tuple[Values, set[str]]:
    """The names that only `NAME = literal` binds, and those that functions declare global."""
    import ast  # which a worker is spared

    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the file has been edited since
        return {}, set()
    literals: Values = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                with suppress(ValueError, TypeError):
                    literals[name] = ast.literal_eval(value)  # type: ignore[arg-type]
    nodes = list(ast.walk(tree))
    bound = [x.id for x in nodes if type(x) is ast.Name and type(x.ctx) is not ast.Load]
    bound += [x.asname or x.name for x in nodes if type(x) is ast.alias]
    bound += [x.name for x in nodes if type(x) is ast.FunctionDef or type(x) is ast.ClassDef]
    once = {key: x for key, x in literals.items() if bound.count(key) == 1 and _is_constant(x)}
    return once, {name for node in nodes if type(node) is ast.Global for name in node.names}


def read(module: ModuleType) -> tuple[Watch | None, dict[str, bytes]]:
    """How to tell that nothing has changed since, and the pickles of what was assigned."""
    values, cells = getattr(module, "__dict__", {}), outside.cells()
    if is_own(values.get("__file__")):
        note_use(values)  # it may have been imported afresh, and computed other constants
    use = in_use.get(values.get("__name__", ""))
    if use is None or use.spec is not values.get("__spec__"):
        return None, {}
    length, counter = len(cells), _compat.edit_counter(values)
    count = counter and counter.value
    known = use.constants | dict.fromkeys(outside.assigned(module.__name__) - use.literals, Missing)
    seen = {key: _get(values, key) for key in known if key not in use.state}
    new = {key: x for key, x in seen.items() if x is not known[key] and x is not Missing}
    pickles = _pickles(module.__name__, new)
    names, attributes = ([key for key in seen if ("." in key) is dot] for dot in (False, True))
    named = [values.get(name) if seen[name] is Missing else seen[name] for name in names]
    mutable = [key for key in pickles if not _is_constant(new[key])]
    is_simple = not (attributes or mutable or cells)

    def holds() -> bool:
        is_untouched = counter is not None and counter.value == count
        if not (is_untouched or all(map(is_, map(values.get, names), named))):
            return False
        return is_simple or (
            len(cells) == length
            and all(_get(values, key) is seen[key] for key in attributes)
            and all(_pickle(new[key]) == pickles[key] for key in mutable)
        )

    return holds if seen or cells else None, pickles


def _pickle(value: Any) -> bytes:
    return Pickler(inf, limit=_MOST_BYTES).in_one_piece(value)


def _pickles(module: str, values: Values) -> dict[str, bytes]:
    pickles = {}
    for key, value in values.items():
        try:
            pickles[key] = _pickle(value)
        except Exception as error:
            _warn(module, key, "is large" if type(error) is TooLarge else "cannot be pickled")
            return {}
    return pickles


@cache
def _warn(module: str, key: str, reason: str) -> None:
    logging.getLogger("callq").warning(
        "What this process has assigned in the module %s is not sent with tasks, because its %s "
        "%s. If tasks need those values, a set-up must assign them in the workers.",
        *(module, key, reason),
    )


# In a worker.


class _Id(int):
    """Stands for an object that may be large, and must be freed if the worker drops it."""


_as_imported: WeakKeyDictionary[ModuleType, Values] = WeakKeyDictionary()


def _names(module: ModuleType) -> Values:
    values = dict(vars(module))
    for owner, cls in list(values.items()):
        if issubclass(type(cls), type) and cls.__module__ == module.__name__:
            values |= {f"{owner}.{name}": value for name, value in vars(cls).items()}
    return values


def note_import(module: ModuleType) -> Values:
    """As the module's import ends."""
    marks = {key: x if _is_constant(x) else _Id(id(x)) for key, x in _names(module).items()}
    _as_imported[module] = marks
    return marks


def _is(mark: Any, value: Any) -> bool:
    return mark == id(value) if type(mark) is _Id else mark is value


def _write(module: ModuleType, values: Values) -> None:
    for key, value in values.items():
        owner, _, name = key.rpartition(".")
        holder = vars(module)[owner] if owner else module
        if value is Missing:
            delattr(holder, name)
        else:
            setattr(holder, name, value)


class _OwnModule(Library):
    def changed(self, module: Any) -> Values:
        marks = _as_imported.get(module) or note_import(module)
        return {k: x for k, x in _names(module).items() if not _is(marks.get(k, Missing), x)}


OWN_MODULE = _OwnModule(_names, note_import, _write, lambda _: bool, differ=is_not)
