"""Reductions for what a script builds with the standard library, and pickle cannot carry."""

import functools
import sys
import threading
import typing
from collections.abc import Callable
from typing import Any

from callq.shipping.importable import goes_by_name

CachedFunction = type(functools.lru_cache(len))
_DISPATCHING = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
LOCKS: dict[type, Any] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
}


def reduce_thread_state(value: Any) -> Any:
    """A global lock guards its own process's data, so a worker gets a new one. None for others."""
    kind = type(value)
    if kind in LOCKS:
        return LOCKS[kind], ()
    if issubclass(kind, threading.local):
        return kind.__new__, (kind,), dict(vars(value))
    return None


def is_dispatcher(function: Any) -> bool:
    return getattr(function, "__code__", None) is _DISPATCHING


def reduce_decorated(function: Any) -> Any:
    """Reduces a cached or dispatching function, to be decorated afresh. None for any other."""
    if type(function) is CachedFunction:
        return _cached, (function.__wrapped__, function.cache_parameters())
    if is_dispatcher(function):
        registry = dict(function.registry)
        return functools.singledispatch, (function.__wrapped__,), registry, None, None, _register
    return None


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(function: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)


def reduce_classmethod(function: Any) -> Any:
    """Reduces the function inside an importable class's classmethod by name. None for any other.

    That function's name leads to a bound method, so cloudpickle thinks it cannot be imported.
    """
    *path, name = getattr(function, "__qualname__", "").split(".")
    cls: Any = sys.modules.get(function.__module__)
    for part in path:
        cls = getattr(cls, part, None)
    method = vars(cls).get(name) if issubclass(type(cls), type) else None
    is_inside = isinstance(method, classmethod) and method.__func__ is function
    return (_inside_classmethod, (cls, name)) if is_inside and goes_by_name(cls) else None


def _inside_classmethod(cls: type, name: str) -> Any:
    return vars(cls)[name].__func__


def reduce_property(descriptor: Any) -> Any:
    """Reduces an instance of a subclass of `property`, whose constructor may take anything."""
    methods = descriptor.fget, descriptor.fset, descriptor.fdel
    return _property, (type(descriptor), *methods), getattr(descriptor, "__dict__", None)


def _property(kind: type[property], *methods: Any) -> property:
    descriptor = property.__new__(kind)
    property.__init__(descriptor, *methods)
    return descriptor


def _reduce_cached_property(descriptor: Any) -> Any:
    """Up to Python 3.11 a `cached_property` holds a lock, which cannot be pickled."""
    return type(descriptor), (descriptor.func,), {"attrname": descriptor.attrname}


def _reduce_annotation(name: Any) -> Any:
    """Reduces a script's type variable or `NewType`, which pickle would look for in `__main__`."""
    if goes_by_name(name):
        return NotImplemented
    if isinstance(name, typing.NewType):
        return typing.NewType, (name.__name__, name.__supertype__)
    return type(name), (name.__name__,)


def _reduce_alias(alias: Any) -> Any:
    if goes_by_name(alias):
        return NotImplemented
    make: Any = functools.partial(alias.__class__, type_params=alias.__type_params__)
    # An alias cannot be completed later, so one that refers to itself loses its value.
    return make, (alias.__name__, Any if _mentions(alias.__value__, alias, 8) else alias.__value__)


def _mentions(annotation: Any, alias: Any, depth: int) -> bool:
    if isinstance(annotation, type):
        return False
    if annotation is alias or not depth:
        return True
    parts = [getattr(annotation, name, None) for name in ("__value__", "__origin__")]
    parts += getattr(annotation, "__args__", ())
    return any(_mentions(part, alias, depth - 1) for part in parts if part is not None)


REDUCERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("functools", "cached_property"): _reduce_cached_property,
    ("typing", "NewType"): _reduce_annotation,
    ("typing", "ParamSpec"): _reduce_annotation,
    ("typing", "TypeVarTuple"): _reduce_annotation,
    ("typing", "ParamSpecArgs"): lambda args: (getattr, (args.__origin__, "args")),
    ("typing", "ParamSpecKwargs"): lambda kwargs: (getattr, (kwargs.__origin__, "kwargs")),
    ("typing", "TypeAliasType"): _reduce_alias,
}
