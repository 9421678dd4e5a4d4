"""What the script's own text does to the user's modules: `config.RATE = 5`, `config.DB["x"] = 1`.

Python has no hook for an assignment, and the queue may be made long after it. The text is evidence
only of where to look: the values that are found there decide what travels.
"""

import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

from callq.shipping.imported import Address
from callq.shipping.modules import is_own

# A dotted name, and then what assigns it or one of its items.
_MENTION = r"(?<![\w.])(\w+(?:\.\w+)+)(?:(?=(\[.*\])?[ \t]*([-+*/|]?=)(?!=)))?"
_EDITS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


def _script() -> dict[str, Any]:
    return getattr(sys.modules.get("__main__"), "__dict__", {})


def cells() -> Sequence[str]:
    """A notebook's, in a list that grows as they run."""
    found = _script().get("In") if "get_ipython" in _script() else None
    return found if type(found) is list else ()


@lru_cache(1)
def _targets(file: str | None, count: int) -> set[tuple[str, str, str]]:
    text = "\n".join([*linecache.getlines(file or ""), *cells()[:count]])
    return set(re.findall(_MENTION, text))


def _statements() -> Iterator[tuple[Address, bool]]:
    """A name in a module, or `Class.name`; and whether its value must be sent whole.

    Any other use may edit the object, by a method or under another name.
    """
    script = _script()
    for target, item, assignment in _targets(script.get("__file__"), len(cells())):
        first, *path = target.split(".")
        holder, address = script.get(first), None
        while path and (place := _place_of(holder)):
            address = place[0], place[1] + path[0]
            holder = vars(holder).get(path.pop(0))
        if address is not None and "." in address[1]:
            is_edited = type(holder) in (dict, list, set) and not _EDITS.isdisjoint(path)
            yield address, bool(assignment or is_edited)
        elif address is not None:
            yield address, bool(assignment and not (path or item))


def _place_of(holder: Any) -> Address | None:
    is_class = issubclass(type(holder), type)
    module = sys.modules.get(holder.__module__) if is_class else holder
    if type(module) is not ModuleType or not is_own(vars(module).get("__file__")):
        return None
    if is_class and vars(module).get(holder.__name__) is not holder:
        return None
    return module.__name__, f"{holder.__name__}." if is_class else ""


def assigned(module: str) -> set[str]:
    return {name for (home, name), is_assigned in _statements() if is_assigned and home == module}


def edited() -> set[Address]:
    return {address for address, is_assigned in _statements() if not is_assigned}
