"""Which functions and classes a worker can import, and so can travel by name."""

import os
import sys
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

_findable: WeakKeyDictionary[ModuleType, bool] = WeakKeyDictionary()
_SITE_FOLDERS = {"site-packages", "dist-packages"}
_CALLQ = os.path.dirname(os.path.dirname(__file__))


# Installed packages that are the user's own all the same, since they have made a queue.
applications: set[str] = set()


@lru_cache(maxsize=4096)
def is_own(file: str | None) -> bool:
    """Whether a module's file is the user's own, and not Python's or an installed library's."""
    if not isinstance(file, str) or not file.endswith(".py"):
        return False
    if file.startswith(_CALLQ + os.sep) or "callq_backends" in file.split(os.sep):
        return False
    if package := installed_package(file):
        return package in applications
    return not file.startswith(os.path.dirname(os.__file__) + os.sep)


def installed_package(file: str) -> str | None:
    """The file or folder just below `site-packages`."""
    return next((b for a, b in pairwise(file.split(os.sep)) if a in _SITE_FOLDERS), None)


def is_importable(module: ModuleType) -> bool:
    """False for a script, and for a file that was loaded by its path, as pytest may do."""
    by_value = (found := sys.modules.get("cloudpickle")) and found.list_registry_pickle_by_value()
    if by_value and not by_value.isdisjoint(accumulate(module.__name__.split("."), "{}.{}".format)):
        return False
    if (findable := _findable.get(module)) is None:
        findable = _findable[module] = is_findable(module)
    return findable


def is_findable(module: ModuleType) -> bool:
    """Looks past namespace packages, since any folder named `tests` on the path makes one."""
    parts = module.__name__.split(".")
    if parts[0] in ("__main__", "__mp_main__"):
        return False
    folders = None
    for name in accumulate(parts, "{}.{}".format):
        loaded = getattr(sys.modules.get(name), "__spec__", None)
        if str(getattr(loaded, "origin", "")).endswith((".so", ".pyd")):
            return True  # compiled code has no other way to travel
        if (found := _find(name, folders)) is None:
            return False
        if found.origin is not None or not found.submodule_search_locations:
            return loaded is None or _real(loaded.origin) == _real(found.origin)
        folders = list(found.submodule_search_locations)
    return True


def _real(path: str | None) -> str | None:
    return os.path.realpath(path) if path and os.path.isabs(path) else path  # or "built-in"


def _find(name: str, folders: list[str] | None) -> ModuleSpec | None:
    for finder in sys.meta_path:
        with suppress(AttributeError, KeyError):  # an old finder; a parent that is not loaded
            if found := finder.find_spec(name, folders):
                return found
    return None


def goes_by_name(obj: Any) -> bool:
    module = sys.modules.get(getattr(obj, "__module__", None) or "")
    return isinstance(module, ModuleType) and is_importable(module) and is_named(obj)


def is_named(obj: Any) -> bool:
    """Whether a function's or a class's own module and name lead to it."""
    found: Any = sys.modules.get(obj.__module__)
    for part in (getattr(obj, "__qualname__", None) or obj.__name__).split("."):
        found = getattr(found, part, None)
    return found is obj
