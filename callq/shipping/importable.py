"""Which modules are the user's own, and what a worker can import and so can travel by name."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

Address: TypeAlias = tuple[str, str]  # a module, and a name in it

_asking: set[tuple[int, int, str]] = set()  # searches under way, by thread, finder and module
_findable: WeakKeyDictionary[ModuleType, bool] = WeakKeyDictionary()
_SITE_FOLDERS = {"site-packages", "dist-packages"}
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
# The built-in backends lie beside callq once installed, and in `backends/` in a clone.
_CALLQ_FOLDERS = tuple(
    os.path.join(_ROOT, *parts, "")
    for parts in (["callq"], ["callq_backends"], ["backends", "callq_backends"])
)


# Installed packages that are the user's own all the same, since they have made a queue.
applications: set[str] = set()


class Missing:
    """The value of a name that is not bound."""


def globals_of(module: str) -> dict[str, Any]:
    """A loaded module's globals, or {}. Bypasses `__getattribute__`, so a lazy module stays so."""
    found = sys.modules.get(module)
    is_module = issubclass(type(found), ModuleType)
    return object.__getattribute__(found, "__dict__") if is_module else {}


def claim(packages: Iterable[str]) -> bool:
    """Count these installed packages as the user's own. Says whether any is new."""
    if is_new := not applications.issuperset(packages):
        applications.update(packages)
        is_own.cache_clear()
    return is_new


@lru_cache(maxsize=4096)
def is_own(file: str | None) -> bool:
    """Whether a module's file is the user's own, and not Python's or an installed library's."""
    if not isinstance(file, str) or not file.endswith(".py") or is_callqs(file):
        return False
    if package := installed_package(file):
        return package in applications
    return not file.startswith(os.path.dirname(os.__file__) + os.sep)


def is_callqs(file: str) -> bool:
    return file.startswith(_CALLQ_FOLDERS)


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
    """Whether importing the module's name would find this module.

    The search goes on past namespace packages, since any folder named `tests` on the path makes
    one.
    """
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


def find(name: str) -> ModuleSpec | None:
    """The spec that importing this name would load. Imports nothing, not even a parent package."""
    parent = name.rpartition(".")[0]
    if not parent:
        return _find(name, None)
    folders = globals_of(parent).get("__path__")
    if folders is None and (spec := find(parent)) is not None:
        folders = spec.submodule_search_locations
    return _find(name, list(folders)) if folders else None


def ask_other_finders(finder: object, name: str, path: Any, target: Any) -> ModuleSpec | None:
    """Finds a spec for `finder`, which only observes imports.

    Another finder may delegate in the same way, so a search that comes back to `finder` ends there.
    """
    if (key := (threading.get_ident(), id(finder), name)) in _asking:
        return None
    _asking.add(key)
    try:
        others = (each for each in list(sys.meta_path) if hasattr(each, "find_spec"))
        return next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
    finally:
        _asking.discard(key)


def around_execution(
    loader: Any, context: Callable[[ModuleType], AbstractContextManager[object]]
) -> None:
    """Run the loader's next module in a context.

    The wrapper is set on the loader itself, since other code checks a loader's class. Most loaders
    serve one module each.
    """
    if isinstance(loader, type) or "exec_module" in getattr(loader, "__dict__", ["exec_module"]):
        return

    def exec_module(module: ModuleType) -> None:
        vars(loader).pop("exec_module", None)
        with context(module):
            loader.exec_module(module)

    loader.exec_module = exec_module


def goes_by_name(obj: Any) -> bool:
    module = sys.modules.get(getattr(obj, "__module__", None) or "")
    return isinstance(module, ModuleType) and is_importable(module) and is_named(obj)


def is_named(obj: Any) -> bool:
    """Whether a function's or a class's own module and name lead to it."""
    found: Any = sys.modules.get(obj.__module__)
    for part in (getattr(obj, "__qualname__", None) or obj.__name__).split("."):
        found = getattr(found, part, None)
    return found is obj
