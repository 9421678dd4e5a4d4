"""Python 3.15's `lazy import`, which leaves a placeholder in the globals until the name is used.

Sending a function counts as using the names that it reads, so they travel as after a plain import.
An import that fails in the caller travels as a placeholder, and fails only a task that reaches it.
"""

import sys
import types
from contextlib import suppress
from typing import Any

from callq import _compat

Placeholder: Any = getattr(types, "LazyImportType", None)


def peek(value: Any) -> Any:
    """What a placeholder stands for, if that takes no import.

    Any other value is returned as it is.
    """
    if type(value) is not Placeholder:
        return value
    module, name = _compat.lazy_import_target(value)
    if name is None:
        return sys.modules.get(module.partition(".")[0])
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def load_submodule(parent: types.ModuleType, name: str) -> None:
    """Loads a submodule, since after `lazy import a.b`, using `a` does not yet import `b`."""
    if f"{parent.__name__}.{name}" in getattr(sys, "lazy_modules", ()):
        with suppress(Exception):
            getattr(parent, name)


def reduce(placeholder: Any) -> Any:
    return _placeholder, _compat.lazy_import_target(placeholder)


def _placeholder(module: str, name: str | None) -> Any:
    scope: dict[str, Any] = {}
    exec(f"lazy from {module} import {name}" if name else f"lazy import {module}", scope)
    return scope[name or module.partition(".")[0]]
