"""Settings that the user's code assigns in any library: `Image.MAX_IMAGE_PIXELS = None`.

The texts say which attributes to look at, and a task gets the constants that are found there. One
that was never assigned after all has its default, which does no harm.
"""

import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from types import ModuleType
from typing import Any

from callq.shipping import imported
from callq.shipping.constants import is_constant
from callq.shipping.libraries import LIBRARIES, Library, Values, watching
from callq.shipping.modules import is_own
from callq.shipping.outside import Survey

_ASSIGNMENT = r"(?m)(?:^|[;:])[ \t]*(\w+(?:\.\w+)+) ?=(?!=)"


@lru_cache(1)
def assigned(survey: Survey, _modules: int) -> dict[str, Library]:
    """By the name of each module that has any."""
    keys: dict[str, set[str]] = {}
    for module, key in _places(survey):
        keys.setdefault(module, set()).add(key)
    return {module: library_of(each) for module, each in keys.items()}


def _places(survey: Survey) -> Iterator[imported.Address]:
    for home, target in survey.find(_ASSIGNMENT):
        first, *path = target.split(".")
        holder = imported.globals_of(home).get(first, sys.modules.get(first))
        if issubclass(type(holder), ModuleType):
            module = holder.__name__  # type: ignore[union-attr]
            while len(path) > 1 and f"{module}.{path[0]}" in sys.modules:
                module += f".{path.pop(0)}"
            # Such as `flask.g`, which stands for a request's object.
            kind = type(imported.value_at((module, path[0])))
            if is_of_a_library(module) and not re.search("(?i)local|proxy", kind.__name__):
                yield module, ".".join(path)


def is_of_a_library(module: str) -> bool:
    """One that has no entry in `libraries.py`. What Python's own modules hold is the process's."""
    package = module.partition(".")[0]
    is_known = module in LIBRARIES or package in (*sys.stdlib_module_names, "callq", "__main__")
    file = imported.globals_of(module).get("__file__")
    return not is_known and module in sys.modules and not is_own(file)


def library_of(keys: Collection[str]) -> Library:
    def read(module: Any) -> Values:
        values = {}
        for key in keys:
            with suppress(Exception):  # it is not there yet, or is a property that cannot be read
                if is_constant(value := attrgetter(key)(module)):
                    values[key] = value
        return values

    return Library(read, read, _write, lambda module: watching(lambda: read(module)))


def _write(module: Any, values: Values) -> None:
    for key, value in values.items():
        owner, _, name = key.rpartition(".")
        setattr(attrgetter(owner)(module) if owner else module, name, value)
