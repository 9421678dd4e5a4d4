"""Constants of the user's modules that the caller has assigned from outside: `config.RATE = 5`.

A worker imports its own copy of a module, and much that an import computes should differ there. So
a constant travels only if the caller is known to have assigned it:

- the module sets it to a literal, and it now has another value;
- the script has a statement that assigns it; or
- it has changed since a task first used the module.

What a module's own functions assign is its state, and stays each process's own. So do all its
names once one has been given a live object, since `READY = True` is no good without its `MODEL`.
"""

import linecache
import re
import sys
from contextlib import suppress
from operator import is_, is_not
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from callq import _compat
from callq.shipping.changes import is_frozen
from callq.shipping.ledgers import Missing
from callq.shipping.libraries import Library, Values, Watch
from callq.shipping.stdlib import LOCKS

# In the caller: the modules that tasks use, and their constants as importing leaves them.
in_use: dict[str, Values] = {}
_specs: dict[str, Any] = {}
uses: list[str] = []  # it grows with each change to those

# In a worker.
_as_imported: WeakKeyDictionary[ModuleType, Values] = WeakKeyDictionary()


def _is_constant(value: Any) -> bool:
    is_code = callable(value) or issubclass(type(value), ModuleType)
    return not is_code and type(value) not in (object, *LOCKS) and is_frozen(value)


def _is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) not in (list, set, dict):
        return _is_constant(value)
    parts = [*value, *value.values()] if type(value) is dict else list(value)
    return depth > 0 and len(parts) <= 200 and all(_is_plain(x, depth - 1) for x in parts)


def note_use(values: dict[str, Any]) -> None:
    """For the globals of a module that a task's code reaches."""
    name, spec = values.get("__name__", ""), values.get("__spec__")
    if spec is None or name == "__main__" or _specs.get(name) is spec:  # a reload makes another
        return
    plain = {k: x for k, x in list(values.items()) if not k.startswith("__") and _is_plain(x)}
    linecache.checkcache(values["__file__"])
    literals, state = _bindings("".join(linecache.getlines(values["__file__"])))
    known = plain | {key: x for key, x in literals.items() if _is_constant(x)}
    known |= dict.fromkeys(_assigned_by_script(values) & plain.keys(), Missing)
    for key in known.keys() & plain.keys():
        if type(known[key]) is type(plain[key]) and known[key] == plain[key]:
            known[key] = plain[key]  # from here on, identity tells
    in_use[name] = {key: x for key, x in known.items() if key not in state}
    _specs[name] = spec
    uses.append(name)


def _bindings(source: str) -> tuple[Values, set[str]]:
    """The names that only `NAME = literal` binds, and those that functions declare global."""
    import ast  # which a worker is spared

    literals: Values = {}
    with suppress(SyntaxError, ValueError):  # the file has been edited since
        tree = ast.parse(source)
        for statement in tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    with suppress(ValueError, TypeError):
                        literals[name] = ast.literal_eval(value)  # type: ignore[arg-type]
        nodes = list(ast.walk(tree))
        state = {name for node in nodes if type(node) is ast.Global for name in node.names}
        bound = [x.id for x in nodes if type(x) is ast.Name and type(x.ctx) is not ast.Load]
        bound += [x.asname or x.name for x in nodes if type(x) is ast.alias]
        return {name: x for name, x in literals.items() if bound.count(name) == 1}, state
    return {}, set()


def _assigned_by_script(module: dict[str, Any]) -> set[str]:
    script = getattr(sys.modules.get("__main__"), "__dict__", {})
    names = [k for k, x in list(script.items()) if type(x) is ModuleType and vars(x) is module]
    cells = script["In"] if "get_ipython" in script and "In" in script else ()
    text = "\n".join([*linecache.getlines(script.get("__file__") or ""), *cells])
    owners = "|".join(map(re.escape, [module["__name__"], *names]))
    return set(re.findall(rf"(?m)^\s*(?:{owners})\.(\w+)\s*[-+*/|]?=(?!=)", text))


def assigned(module: ModuleType) -> Values:
    values, known = vars(module), in_use.get(module.__name__, {})
    new = {key: x for key in known if (x := values.get(key, known[key])) is not known[key]}
    return new if all(map(_is_plain, new.values())) else {}


def _watch(module: ModuleType) -> Watch:
    values, keys = vars(module), list(in_use.get(module.__name__, ()))
    counter, seen = _compat.edit_counter(values), [*map(values.get, keys)]
    count = counter and counter.value

    def holds() -> bool:
        if counter is not None and counter.value == count:
            return True
        return all(map(is_, map(values.get, keys), seen))

    if not (lists := [x for x in assigned(module).values() if not is_frozen(x)]):
        return holds
    text = repr(lists)
    return lambda: holds() and repr(lists) == text


def note_import(module: ModuleType) -> Values:
    """In a worker, as the module's import ends."""
    items = list(vars(module).items())
    _as_imported[module] = {key: x for key, x in items if key[:2] != "__" and _may_be_plain(x)}
    return _as_imported[module]


def _may_be_plain(value: Any) -> bool:
    """A quick guess, which keeps no model alive after the worker has dropped it."""
    return type(value) in (list, set, dict, tuple) or _is_constant(value)


# Any module of the user's. `defaults` is for workers, and `watch` for the caller.
OWN_MODULE = Library(
    vars,
    lambda module: _as_imported.get(module) or note_import(module),
    lambda module, values: vars(module).update(values),
    _watch,
    differ=is_not,
)
