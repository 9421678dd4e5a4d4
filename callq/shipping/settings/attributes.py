"""Settings that the user's code changes in any library.

It may assign one (`Image.MAX_IMAGE_PIXELS = None`), edit one (`nltk.data.path.append(...)`), or
call a function that does (`setters.py`). The texts say only which places to look at (`places.py`),
and a task gets the plain data that is found there. A place that was never changed after all has its
default, which does no harm. Of a dict, only the entries count that the statement names: the rest
may be this machine's own, or a secret.
"""

import re
import sys
from collections.abc import Collection, Iterator
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

from callq.shipping.importable import goes_by_name, is_own
from callq.shipping.objects import imported
from callq.shipping.objects.changes import is_constant
from callq.shipping.settings import outside, places, setters
from callq.shipping.settings.libraries import LIBRARIES, Values, Watch, watching
from callq.shipping.settings.outside import Survey
from callq.shipping.settings.setters import OF_ONE_PROCESS, SETTER, Group

_START = r"(?m)(?:^|[;:])[ \t]*"
_ASSIGNMENT = _START + r"(\w+(?:\.(?:get_(?:context|config)\(\)|\w+))+) ?[-+*|]?=(?!=)"
_EDIT = _START + r"(\w+(?:\.\w+)*)(?:\[.*\] ?[-+*|]?=(?!=)|\.(?:add|append|extend|insert|update)\()"
_CALL = rf"(?<![\w.])((?:\w+\.)*(?:{SETTER}\w*|field_size_limit(?!\(\))))[(,]"
_PATTERNS = _ASSIGNMENT, _EDIT, _CALL
# `flask.g` stands for a request's object, Django's settings load when they are first read, and
# `libraries.py` knows matplotlib's better.
_LEFT_ALONE = re.compile("(?i)local|proxy|lazy|rcparams")
_CONTAINERS = dict, list, set
_MOST_ITEMS = 500


class Settings(NamedTuple):
    """Those of one module."""

    groups: frozenset[Group]

    def watch(self, module: Any) -> Watch:
        keys = {key for group in self.groups for key in _watched(group, module)}
        return watching(lambda: [places.find(module, key) for key in keys])

    def values(self, module: Any) -> Values:
        found: Values = {}
        for group in self.groups:
            values = places.read(list(_keys(group, module)), module)
            plain = {key: value for key, value in values.items() if is_plain(value)}
            found |= plain if len(group.places) == 1 or len(plain) == len(values) else {}
        return dict(sorted(found.items()))


def _watched(group: Group, module: Any) -> Iterator[str]:
    """All of a dict, since it may gain an entry that is named, unless that would take too long."""
    for place in group.places:
        found = places.find(module, place)
        if not place.endswith(":") or (type(found) in _CONTAINERS and len(found) <= _MOST_ITEMS):
            yield place
        elif issubclass(type(found), dict):
            yield from (place + x for word in group.words for x in {word, word.replace("_", "-")})


def _keys(group: Group, module: Any) -> Iterator[str]:
    for place in group.places:
        found = places.find(module, place)
        if not place.endswith(":") or type(found) in (list, set):
            yield place
        elif issubclass(type(found), dict):
            yield from _entries(place, found, group.words)


def _entries(prefix: str, found: dict[Any, Any], words: Collection[str]) -> Iterator[str]:
    """The innermost that are named."""
    for key, value in list(dict.items(found)):
        is_named = type(key) is str and key.replace("-", "_") in words and ":" not in key
        if is_named and not OF_ONE_PROCESS.search(key):
            is_nested = type(value) is dict and prefix.count(":") < 8
            inner = list(_entries(f"{prefix}{key}:", value, words)) if is_nested else []
            yield from inner or [prefix + key]


def is_plain(value: Any, depth: int = 6) -> bool:
    if type(value) in (*_CONTAINERS, tuple):
        items = [*value, *value.values()] if type(value) is dict else value
        is_small = depth > 0 and len(value) <= _MOST_ITEMS
        return is_small and all(is_plain(each, depth - 1) for each in items)
    if issubclass(type(value), type):  # such as `numpy.float32`
        file = imported.globals_of(value.__module__).get("__file__")
        return not is_own(file) and goes_by_name(value)
    return is_constant(value)


@lru_cache(1)
def mentioned(survey: Survey, _modules: int) -> dict[str, Settings]:
    """By the name of each module that has any."""
    groups = {each for each in _groups(survey) if places.is_of_a_library(each.module)}
    modules = sorted({each.module for each in groups})
    return {name: Settings(frozenset(x for x in groups if x.module == name)) for name in modules}


def is_followed(home: str, dotted: str) -> bool:
    """Whether tasks get what a module's text sets by assigning, editing or calling this name."""
    survey = outside.survey()
    for pattern in (x for x in _PATTERNS if (home, dotted) in survey.find(x)):
        for each in _groups_for(survey, pattern, home, dotted):
            if places.is_of_a_library(each.module):
                values = Settings(frozenset([each])).values(sys.modules[each.module])
                if any(value is not None for value in values.values()):
                    return True
    return False


def _groups(survey: Survey) -> Iterator[Group]:
    for pattern in _PATTERNS:
        for home, dotted in survey.find(pattern):
            yield from _groups_for(survey, pattern, home, dotted)


def _groups_for(survey: Survey, pattern: str, home: str, dotted: str) -> Iterator[Group]:
    for module, path in _resolve(survey, home, dotted.split(".")):
        if pattern is _CALL:
            groups = _set_by(module, path)
        else:
            place = ".".join(path) + (":" if pattern is _EDIT else "")
            is_pythons = module.partition(".")[0] in sys.stdlib_module_names
            groups = set() if is_pythons else {Group(module, frozenset([place]))}
        if groups and (words := _words_for(survey, home, dotted)) is not None:
            yield from (each._replace(words=each.words | words) for each in groups)


def _words_for(survey: Survey, home: str, dotted: str) -> set[str] | None:
    """The keys that the text gives to this name. None if only workers use it.

    What a set-up imports for itself it sets for itself, perhaps before this process can.
    """
    from callq.shipping.settings import texts

    found = []
    for source in (each for each in survey.sources[home] if dotted in each):
        imports = texts.read(source, home == outside.SCRIPT).imports
        functions = (x.function for x in imports if x.name == dotted.partition(".")[0])
        if theirs := frozenset(x for x in functions if x and (home, x) in outside.run_by_tasks):
            source = texts.without(source, theirs)
        found += [texts.keys_given(source, dotted)] if dotted in source else []
    return set().union(*found) if found else None


def _set_by(module: str, path: tuple[str, ...]) -> set[Group]:
    """The places that a call of this function may change."""
    if getter := places.OF_PYTHON.get((module, path[0])):
        return {Group(module, frozenset([f"{getter}/{path[0]}"]))}
    # torch has more settings than `libraries.py` reads.
    is_known = module.partition(".")[0] in {*LIBRARIES, *sys.stdlib_module_names} - {"torch"}
    return set() if is_known or not re.match(SETTER, path[-1]) else setters.set_by(module, path)


def _resolve(survey: Survey, home: str, words: list[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """If a dotted name in a text leads into a loaded library: that module, and the rest."""
    for module, *path in ((*start, *words[1:]) for start in _imported_as(survey, home, words[0])):
        while len(path) > 1 and f"{module}.{path[0]}" in sys.modules:
            module += f".{path.pop(0)}"
        file = imported.globals_of(module).get("__file__")
        if path and module in sys.modules and not (is_own(file) or module.startswith("callq")):
            kind = type(imported.value_at((module, path[0])))
            if not _LEFT_ALONE.search(kind.__name__):
                yield module, tuple(path)


def _imported_as(survey: Survey, home: str, name: str) -> Iterator[tuple[str, ...]]:
    value: Any = imported.globals_of(home).get(name)
    if issubclass(type(value), ModuleType):
        yield tuple(value.__name__.split("."))
    elif name in survey.imports.get(home, ()):
        imports = (each for text in survey.texts(home) for each in text.imports)
        yield from {each.words for each in imports if each.name == name}
