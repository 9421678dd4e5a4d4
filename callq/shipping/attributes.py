"""Settings that the user's code changes in any library.

It may assign one (`Image.MAX_IMAGE_PIXELS = None`), edit one (`nltk.data.path.append(...)`), or
call a function that does (`setters.py`). The texts say only which places to look at, and a task
gets the plain data that is found there. A place that was never changed after all has its default,
which does no harm. A place is named within its module:

    a.b          an attribute
    a.b:         what a list or a set holds, or every `a.b:key` of a dict
    get_b/set_b  what one function gives and the other takes
"""

import re
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache, partial, reduce
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

from callq.shipping import imported, outside, setters
from callq.shipping.changes import is_constant
from callq.shipping.edits import refill_container
from callq.shipping.libraries import LIBRARIES, Library, Values, Watch, copied, differ, watching
from callq.shipping.modules import goes_by_name, is_own
from callq.shipping.outside import Survey
from callq.shipping.paths import Missing
from callq.shipping.setters import OF_ONE_PROCESS, SETTER, Group

_ASSIGNMENT = r"(?m)(?:^|[;:])[ \t]*(\w+(?:\.\w+)+) ?[-+*|]?=(?!=)"
_EDIT = (
    r"(?m)(?:^|[;:])[ \t]*(\w+(?:\.\w+)*)"
    r"(?:\[.*\] ?[-+*|]?=(?!=)|(?:\[.*\])?\.(?:add|append|extend|insert|remove|update)\()"
)
_CALL = rf"(?<![\w.])((?:\w+\.)*(?:{SETTER}\w*|field_size_limit))[(,]"
# All else that Python's own modules hold is the process's.
_OF_PYTHON = {
    ("calendar", "setfirstweekday"): "firstweekday",
    ("csv", "field_size_limit"): "field_size_limit",
    ("socket", "setdefaulttimeout"): "getdefaulttimeout",
    ("sys", "set_int_max_str_digits"): "get_int_max_str_digits",
}
_CONTAINERS = dict, list, set
_MOST_ITEMS = 500


# In the caller.


class Settings(NamedTuple):
    """Those of one module."""

    groups: set[frozenset[str]]

    def watch(self, module: Any) -> Watch:
        places = [_parse(place) for place in frozenset().union(*self.groups)]
        return watching(lambda: [_find(module, getter, sign) for getter, sign in places])

    def values(self, module: Any) -> Values:
        found: Values = {}
        for group in self.groups:
            values = _read(group, module)
            plain = {key: value for key, value in values.items() if _is_plain(value)}
            found |= plain if len(group) == 1 or len(plain) == len(values) else {}
        return dict(sorted(found.items()))


@lru_cache(1)
def mentioned(survey: Survey, _modules: int) -> dict[str, Settings]:
    """By the name of each module that has any."""
    found: dict[str, Settings] = {}
    for module, places in _groups(survey):
        if is_of_a_library(module):
            found.setdefault(module, Settings(set())).groups.add(places)
    return found


def _groups(survey: Survey) -> Iterator[Group]:
    for pattern, ending in ((_ASSIGNMENT, ""), (_EDIT, ":")):
        for module, path in _in_modules(survey, pattern):
            if module not in sys.stdlib_module_names:
                yield Group(module, frozenset([".".join(path) + ending]))
    for module, path in _in_modules(survey, _CALL):
        if getter := _OF_PYTHON.get((module, path[0])):
            yield Group(module, frozenset([f"{getter}/{path[0]}"]))
        elif module.partition(".")[0] not in (*LIBRARIES, *sys.stdlib_module_names):
            yield from setters.set_by(module, path) if is_of_a_library(module) else ()


def _in_modules(survey: Survey, pattern: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each dotted name that leads into a loaded module, as that module and the rest."""
    for home, dotted in survey.find(pattern):
        first, *rest = dotted.split(".")
        for module, *path in ((*start, *rest) for start in _imported_as(survey, home, first)):
            while len(path) > 1 and f"{module}.{path[0]}" in sys.modules:
                module += f".{path.pop(0)}"
            # Such as `flask.g`, which stands for a request's object.
            kind = type(imported.value_at((module, path[0]))) if path else None
            if module in sys.modules and kind and not re.search("(?i)local|proxy", kind.__name__):
                yield module, tuple(path)


def _imported_as(survey: Survey, home: str, name: str) -> Iterator[tuple[str, ...]]:
    if issubclass(type(value := imported.globals_of(home).get(name)), ModuleType):
        yield tuple(value.__name__.split("."))  # type: ignore[union-attr]
    elif name in survey.imports[home]:
        for each in (each for text in survey.texts(home) for each in text.imports):
            # What a set-up imports for itself it sets for itself, perhaps before this process can.
            if each.name == name and (home, each.function) not in outside.run_by_tasks:
                yield each.words


def _is_plain(value: Any, depth: int = 5) -> bool:
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, set, tuple):
        return (
            depth > 0 and len(value) <= _MOST_ITEMS and all(_is_plain(x, depth - 1) for x in value)
        )
    if issubclass(type(value), type):  # such as `numpy.float32`
        return not is_own(imported.globals_of(value.__module__).get("__file__")) and goes_by_name(
            value
        )
    return is_constant(value)


# On both sides.


def is_of_a_library(module: str) -> bool:
    """One that has no entry in `libraries.py`."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return any(module == name for name, _ in _OF_PYTHON)
    is_known = module in LIBRARIES or package in ("callq", "__main__")
    file = imported.globals_of(module).get("__file__")
    return not is_known and module in sys.modules and not is_own(file)


def _find(module: Any, getter: "attrgetter[Any]", sign: str) -> Any:
    try:
        value = getter(module)() if sign == "/" else getter(module)
    except Exception:  # it is not there yet, or cannot be read
        return Missing
    if not issubclass(type(value), _CONTAINERS):
        return Missing if sign == ":" else value
    if len(value) > _MOST_ITEMS:
        return Missing
    return dict(dict.items(value)) if sign == ":" and isinstance(value, dict) else value


def _parse(place: str) -> tuple["attrgetter[Any]", str]:
    path, sign, *_ = *re.split("([:/])", place), ""
    return attrgetter(path), sign


def _read(places: Iterable[str], module: Any) -> Values:
    values: Values = {}
    for place in places:
        value = copied(_find(module, *_parse(place)))
        if ":" in place and type(value) is dict:
            keys = (key for key in value if type(key) is str and not OF_ONE_PROCESS.search(key))
            values |= {place + key: value[key] for key in keys}
        elif value is not Missing:
            values[place] = value
    return values


# In a worker.


def library_of(keys: Collection[str]) -> Library:
    places = {"".join(key.partition(":")[:2]) for key in keys}
    read = partial(_read, places)
    return Library(read, read, _write, lambda _: bool)


def _write(module: Any, values: Values) -> None:
    for key, value in values.items():
        place, colon, entry = key.partition(":")
        present = _read([place + colon], module).get(key, Missing)
        if type(present) is type(value) and not differ(present, value):
            continue  # others may hold that very object, and a setter may do more than it says
        if colon:
            _edit(attrgetter(place)(module), entry, value)
        elif "/" in place:
            setter = attrgetter(place.partition("/")[2])(module)
            setter(**value) if type(value) is dict else setter(value)
        else:
            *owners, name = place.split(".")
            holder = reduce(getattr, owners, module)
            delattr(holder, name) if value is Missing else setattr(holder, name, value)


def _edit(container: Any, key: str, value: Any) -> None:
    if not isinstance(container, dict):
        refill_container(container, value)
    elif value is Missing:
        del container[key]
    else:
        container[key] = value
