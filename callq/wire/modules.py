"""Which functions and classes a worker can import, and so can travel by name."""

import sys
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from cloudpickle.cloudpickle import _PICKLE_BY_VALUE_MODULES, _is_registered_pickle_by_value

_findable: WeakKeyDictionary[ModuleType, bool] = WeakKeyDictionary()


def is_importable(module: ModuleType) -> bool:
    """False for a script, and for a file that was loaded by its path, as pytest may do."""
    if _PICKLE_BY_VALUE_MODULES and _is_registered_pickle_by_value(module):
        return False
    if (findable := _findable.get(module)) is None:
        findable = _findable[module] = _is_findable(module.__name__.partition(".")[0])
    return findable


def _is_findable(package: str) -> bool:
    if package in ("__main__", "__mp_main__"):
        return False
    loaded = getattr(sys.modules.get(package), "__spec__", None)
    if str(getattr(loaded, "origin", "")).endswith((".so", ".pyd")):
        return True  # compiled code has no other way to travel
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (found := finder.find_spec(package, None)):
            return loaded is None or loaded.origin == found.origin
    return False


def goes_by_name(obj: Any) -> bool:
    module = sys.modules.get(getattr(obj, "__module__", None) or "")
    if not isinstance(module, ModuleType) or not is_importable(module):
        return False
    found: Any = module
    for part in obj.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is obj
