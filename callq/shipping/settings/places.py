"""Reading and writing a setting in a library, given its key within a module.

    a.b          an attribute; a step such as `get_context()` is called
    a.b:         what a list or a set holds
    a.b:x:y      an entry of a dict, here `a.b["x"]["y"]`
    get_b/set_b  what one function gives and the other takes

`attributes.py` decides in the caller which keys there are.
"""

import re
import sys
from collections.abc import Callable, Collection
from functools import lru_cache, partial, reduce
from operator import attrgetter
from typing import Any

from callq.shipping.importable import is_own
from callq.shipping.objects import imported
from callq.shipping.objects.paths import Missing
from callq.shipping.settings.edits import refill_container
from callq.shipping.settings.libraries import LIBRARIES, Library, Values, copied, differ

# Setters, each with its getter. All else that Python's own modules hold is the process's.
OF_PYTHON = {
    ("calendar", "setfirstweekday"): "firstweekday",
    ("csv", "field_size_limit"): "field_size_limit",
    ("socket", "setdefaulttimeout"): "getdefaulttimeout",
    ("sys", "set_int_max_str_digits"): "get_int_max_str_digits",
}

_first_items: dict[tuple[str, str], list[Any]] = {}  # of each list, before the caller's came


def is_of_a_library(module: str) -> bool:
    """One that has no entry in `libraries.py`."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return any(module == name for name, _ in OF_PYTHON)
    is_known = module in LIBRARIES or package in ("callq", "__main__")
    file = imported.globals_of(module).get("__file__")
    return not is_known and module in sys.modules and not is_own(file)


def library_of(keys: Collection[str]) -> Library:
    """Its defaults are not known, so all that it holds counts as unchanged."""
    return Library(partial(read, keys), partial(read, keys), _write, lambda _: bool)


def read(keys: Collection[str], module: Any) -> Values:
    found = ((key, find(module, key)) for key in keys)
    return {key: copied(value) for key, value in found if value is not Missing}


def find(module: Any, key: str) -> Any:
    try:
        return _finder(key)(module)
    except Exception:  # it is not there yet, or cannot be read
        return Missing


@lru_cache(maxsize=4096)
def _finder(key: str) -> Callable[[Any], Any]:
    path, *entries = key.split(":")
    path = re.sub("/.*", "()", path)
    if "()" not in path and not any(entries):
        return attrgetter(path)
    return lambda module: reduce(dict.__getitem__, filter(None, entries), _follow(module, path))


def _follow(value: Any, path: str) -> Any:
    for step in filter(None, path.split(".")):
        value = getattr(value, step[:-2])() if step.endswith("()") else getattr(value, step)
    return value


def _write(module: Any, values: Values) -> None:
    for key, value in values.items():
        path, *entries = key.split(":")
        if type(present := find(module, key)) is type(value) and not differ(present, value):
            continue  # others may hold that very object, and a setter may do more than it says
        if entries == [""]:
            _refill(present, value, (module.__name__, key))
        elif entries:
            holder = reduce(_inner, entries[:-1], _follow(module, path))
            holder.pop(entries[-1]) if value is Missing else holder.update({entries[-1]: value})
        elif "/" in path:
            setter = _follow(module, path.partition("/")[2])
            setter(**value) if type(value) is dict else setter(value)
        else:
            owner, _, name = path.rpartition(".")
            holder = _follow(module, owner)
            delattr(holder, name) if value is Missing else setattr(holder, name, value)


def _inner(holder: dict[str, Any], key: str) -> Any:
    if not isinstance(holder.get(key), dict):
        holder[key] = {}
    return holder[key]


def _refill(container: Any, items: Any, address: tuple[str, str]) -> None:
    """It keeps the items that only this process had, such as the folders of another machine."""
    first = _first_items.setdefault(address, list(container))
    refill_container(container, [*(each for each in first if each not in items), *items])
