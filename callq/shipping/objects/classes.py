"""Taking a class apart to send it by value, and building its copy.

A copy starts as a bare skeleton, so that its attributes can refer to it. The script's own
metaclasses and `__init_subclass__` hooks do not run again: what they did is in the attributes.
"""

import abc
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import EnumType
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from callq import _compat
from callq.shipping.importable import goes_by_name
from callq.shipping.objects.frozen import is_frozen

_IMMUTABLE_TYPE = 1 << 8
_AT_CREATION = ("__module__", "__orig_bases__", "__dict__", "__class__")
# Python adds these as it goes, or makes them again for the copy.
_DERIVED = {"__slotnames__", "__annotate_func__", "__annotations_cache__", "_abc_impl"}
_ENUM_TABLES = {
    *("_member_map_", "_member_names_", "_value2member_map_"),
    *("_hashable_values_", "_unhashable_values_", "_unhashable_values_map_"),
}
_MEMBER_BASICS = {"_name_", "_value_", "__objclass__", "_sort_order_"}  # the copy has them
_REGISTERED = "<virtual subclasses>"  # the attribute under which they travel


class Step:
    """Unpickles as a call, which takes effect before the rest of the pickle is loaded."""

    def __init__(self, function: Callable[..., Any], *args: Any, after: Any = None) -> None:
        """`after` is a function and a value. It is called with the call's result and the value."""
        self._call = (function, args, after[1], None, None, after[0]) if after else (function, args)

    def __reduce__(self) -> Any:
        return self._call


def goes_by_value(cls: type) -> bool:
    return not (is_native(cls) or goes_by_name(cls))


def is_native(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def skeleton(cls: Any) -> tuple[Any, ...]:
    """The arguments for `build`."""
    own = vars(cls)
    slots = [name for name, value in own.items() if is_slot(cls, value)]
    body = {name: own[name] for name in _AT_CREATION if name in own and name not in slots}
    body["__qualname__"] = cls.__qualname__
    if "__slots__" in own:
        body["__slots__"] = tuple(slots)
    members: Any = cls.__members__.items() if isinstance(cls, EnumType) else ()
    recipes = {name: (member._value_, _native_arguments(member)) for name, member in members}
    return type(cls), cls.__name__, cls.__bases__, body, recipes


def attributes(cls: Any) -> dict[str, Any]:
    """The attributes that travel. Methods come first, since unpickling the others may call them."""
    found = {
        name: value
        for name, value in dict(vars(cls)).items()
        if name not in _DERIVED and name not in _AT_CREATION and not is_slot(cls, value)
    }
    if vars(cls).get("__annotate_func__"):
        with suppress(ImportError, NameError):  # from 3.14 they are evaluated here, and may fail
            found["__annotations__"] = cls.__annotations__
    found |= _compat.pydantic_scratch(cls)
    if registered := virtual_subclasses(cls):
        found[_REGISTERED] = registered
    if isinstance(cls, EnumType):
        members: Any = cls.__members__
        found = {n: v for n, v in found.items() if n not in members and n not in _ENUM_TABLES}
        for name, member in members.items():
            for key, value in vars(member).items():
                found[f"{name}.{key}"] = None if key in _MEMBER_BASICS else value
            found.pop(f"{name}._inverted_", None)  # a flag's cache
    return dict(sorted(found.items(), key=lambda item: "." in item[0] or not is_frozen(item[1])))


def virtual_subclasses(cls: type) -> tuple[type, ...]:
    return _compat.virtual_subclasses(cls) if isinstance(cls, abc.ABCMeta) else ()


def is_slot(cls: type, value: Any) -> bool:
    if type(value) not in (MemberDescriptorType, GetSetDescriptorType):
        return False
    # From 3.15, all classes share one descriptor for each of these two.
    is_shared = value.__objclass__ is object and value.__name__ in ("__dict__", "__weakref__")
    return is_shared or value.__objclass__ is cls


def _native_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if is_native(base))


def _native_arguments(member: Any) -> Any:
    """The arguments that make the `int` in an IntEnum's member, which need not be its value."""
    native = _native_base(type(member))
    if native is object:
        return ()
    if hasattr(native, "__getnewargs__"):
        return native.__getnewargs__(member)
    return native.__reduce__(member)[1]


def _library_metaclass(metaclass: type) -> Any:
    if metaclass.__name__ == "_TypedDictMeta":
        return type  # this metaclass refuses the very bases that it gives its classes
    return next(m for m in metaclass.__mro__ if issubclass(m, type) and not goes_by_value(m))


def build(
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    body: dict[str, Any],
    members: dict[str, tuple[Any, Any]],
) -> type:
    library = _library_metaclass(metaclass)
    namespace = library.__prepare__(name, bases)
    for key, value in (body | _enum_body(members)).items():
        namespace[key] = value
    with ExitStack() as hooks:
        for base in {ancestor for parent in bases for ancestor in parent.__mro__}:
            if (hook := vars(base).get("__init_subclass__")) and goes_by_value(base):
                remove(base, "__init_subclass__")
                hooks.callback(assign, base, "__init_subclass__", hook)
        cls: type = library.__new__(metaclass, name, bases, namespace)
        library.__init__(cls, name, bases, namespace)
    if members:
        remove(cls, "__init__")
        remove(cls, "__new_member__")
    return cls


def reduce_afresh(cls: type) -> Any:
    """Reduces a class so that each load makes a new copy, with the attributes as they are now."""
    steps = [Step(assign, cls, *item) for item in attributes(cls).items()]
    return _build_named, (_compat.tracking_name(cls), skeleton(cls)), steps, None, None, _ignore


def _build_named(name: str, skeleton: tuple[Any, ...]) -> type:
    """Builds a copy under the original's tracking name, so its instances return as originals."""
    _compat.name_class(name, cls := build(*skeleton))
    return cls


def _ignore(*_: Any) -> None:
    pass


def rebuild(workers_name: str | None, skeleton: tuple[Any, ...]) -> type:
    """A copy of a class, or the original if this process once sent it under that name."""
    original = None if workers_name is None else _compat.tracked_class(workers_name)
    return build(*skeleton) if original is None else original


def _enum_body(members: dict[str, tuple[Any, Any]]) -> dict[str, Any]:
    """A body that makes the members without the enum's constructor, whose arguments are unknown."""
    if not members:
        return {}
    recipes = iter(members.values())

    def new(cls: type, *_: Any) -> Any:
        value, arguments = next(recipes)
        member = _native_base(cls).__new__(cls, *arguments)
        vars(member)["_value_"] = value
        return member

    return {"__new__": new, "__init__": lambda *_: None, **dict.fromkeys(members, 0)}


def assign(cls: Any, name: str, value: Any) -> None:
    if name == _REGISTERED:
        for subclass in value:
            abc.ABCMeta.register(cls, subclass)
    elif isinstance(cls, EnumType) and "." in name:
        member, _, key = name.rpartition(".")
        own: Any = vars(cls.__members__[member])
        had = own.pop(key, None)  # so that the attributes end up in the original's order
        own[key] = had if key in _MEMBER_BASICS else value
    else:
        _library_metaclass(type(cls)).__setattr__(cls, name, value)


def remove(cls: type, name: str) -> None:
    if name in vars(cls):
        _library_metaclass(type(cls)).__delattr__(cls, name)
