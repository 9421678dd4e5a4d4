"""Which values cannot change."""

from collections.abc import Iterable
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from callq.shipping.objects.stdlib import LOCKS, CachedFunction
from callq.wire.messages import SCALARS, TEXTS

# A function's contents are watched separately, and so are a class's.
_FROZEN = {*SCALARS, *TEXTS, *LOCKS, range, object}
_FROZEN |= {FunctionType, CodeType, CachedFunction, MemberDescriptorType}
_FROZEN_IN = {"datetime", "decimal", "fractions", "pathlib", "pathlib._local", "uuid", "zoneinfo"}


def is_frozen(value: Any, depth: int = 20) -> bool:
    """Whether the value pickles the same for as long as its functions hold the same objects."""
    kind = type(value)
    if kind in _FROZEN or issubclass(kind, type | ModuleType | Enum):
        return True
    if issubclass(kind, tuple | frozenset) and not kind.__dictoffset__:
        return are_frozen(value, depth - 1)
    if kind is BuiltinFunctionType:
        return is_frozen(value.__self__, depth - 1)
    if kind is classmethod or kind is staticmethod:
        return is_frozen(value.__func__, depth - 1)
    if kind is property:
        return are_frozen((value.fget, value.fset, value.fdel), depth - 1)
    if kind.__module__ == "numpy":
        return any(base.__name__ in ("number", "bool", "ufunc") for base in kind.__mro__)
    if kind.__module__ == "re":
        return kind.__name__ == "Pattern"
    return kind.__module__ in _FROZEN_IN and kind.__hash__ is not None


def is_constant(value: Any) -> bool:
    """Whether the value is frozen data: not code, a sentinel or a lock."""
    is_code = callable(value) or issubclass(type(value), ModuleType)
    return not is_code and type(value) not in (object, *LOCKS) and is_frozen(value, depth=3)


def are_frozen(values: Iterable[Any], depth: int = 20) -> bool:
    if _FROZEN.issuperset(map(type, values)):
        return True
    return depth > 0 and all(is_frozen(value, depth) for value in values)
