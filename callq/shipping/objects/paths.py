"""The places in a module that can be given another value, each named by a key.

They are its globals, such as `RATE`, and its classes' attributes, such as `Options.debug`.
"""

from types import FunctionType, ModuleType
from typing import Any


class Missing:
    """The value of a name that is not bound."""


def get(values: dict[str, Any], key: str, default: Any = Missing) -> Any:
    owner, _, name = key.rpartition(".")
    return (getattr(values.get(owner), "__dict__", {}) if owner else values).get(name, default)


def put(module: ModuleType, key: str, value: Any) -> None:
    owner, _, name = key.rpartition(".")
    holder = vars(module)[owner] if owner else module
    if value is Missing:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def everything(module: ModuleType) -> dict[str, Any]:
    values = dict(vars(module))
    for owner, cls in list(values.items()):
        if is_class_of(module.__name__, cls):
            values |= {f"{owner}.{name}": value for name, value in vars(cls).items()}
    return values


def is_class_of(module: str, value: Any) -> bool:
    return issubclass(type(value), type) and value.__module__ == module


def is_definition(module: str, key: str, value: Any) -> bool:
    """Whether it is the function or the class that the module itself defines at this place."""
    is_code = issubclass(type(value), type | FunctionType | classmethod | staticmethod)
    return is_code and (value.__module__, getattr(value, "__qualname__", "")) == (module, key)


def is_data(key: str, value: Any) -> bool:
    is_code = issubclass(type(value), type | FunctionType | ModuleType)
    return not is_code and not key.startswith("__")
