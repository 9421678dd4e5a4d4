"""The places in a module that can be given another value, each named by a dotted key.

They are its globals, its classes' attributes and its functions' defaults: `RATE`, `Options.debug`,
`simulate.rate` and `Options.__init__.debug`.
"""

from types import FunctionType, ModuleType
from typing import Any

from callq.shipping.stdlib import CachedFunction


class Missing:
    """The value of a name that is not bound."""


def _function(value: Any) -> FunctionType | None:
    """The one inside any decorators."""
    while type(value) in (staticmethod, classmethod, CachedFunction) or (
        type(value) is FunctionType and "__wrapped__" in vars(value)
    ):
        value = value.__wrapped__
    return value if type(value) is FunctionType else None


def _positional_defaults(function: FunctionType) -> dict[str, Any]:
    code, values = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(values) : code.co_argcount]
    return dict(zip(names, values, strict=False))


def _members(owner: Any) -> dict[str, Any]:
    if function := _function(owner):
        return _positional_defaults(function) | (function.__kwdefaults__ or {})
    return getattr(owner, "__dict__", {})


def get(values: dict[str, Any], key: str, default: Any = Missing) -> Any:
    owner, _, name = key.rpartition(".")
    return (_members(get(values, owner, None)) if owner else values).get(name, default)


def put(module: ModuleType, key: str, value: Any) -> None:
    owner, _, name = key.rpartition(".")
    holder = get(vars(module), owner) if owner else module
    if (function := _function(holder)) is None:
        delattr(holder, name) if value is Missing else setattr(holder, name, value)
    elif name in (defaults := _positional_defaults(function)):
        function.__defaults__ = tuple((defaults | {name: value}).values())
    else:
        function.__kwdefaults__ = (function.__kwdefaults__ or {}) | {name: value}


def everything(module: ModuleType) -> dict[str, Any]:
    values = dict(vars(module))
    for owner, cls in list(values.items()):
        if is_class_of(module.__name__, cls):
            values |= {f"{owner}.{name}": value for name, value in vars(cls).items()}
    for owner, function in list(values.items()):
        if _function(function):
            values |= {f"{owner}.{name}": value for name, value in _members(function).items()}
    return values


def is_class_of(module: str, value: Any) -> bool:
    return issubclass(type(value), type) and value.__module__ == module


def is_definition(module: str, key: str, value: Any) -> bool:
    """Whether it is the function or the class that the module itself defines at this place."""
    found = value if is_class_of(module, value) else _function(value)
    return found is not None and (found.__module__, found.__qualname__) == (module, key)


def is_data(key: str, value: Any) -> bool:
    is_code = issubclass(type(value), type | ModuleType) or _function(value)
    return not is_code and not key.startswith("__")
