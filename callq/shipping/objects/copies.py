"""Comparing two loads of one pickle."""

import dis
from functools import lru_cache, partial
from operator import attrgetter, itemgetter
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType
from typing import Any

from callq.shipping.objects.changes import is_constant
from callq.shipping.objects.code import nested
from callq.shipping.objects.functions import cell_values
from callq.wire.messages import SCALARS, TEXTS


def are_interchangeable(one: Any, other: Any, depth: int = 8) -> bool:
    """Whether no call can change one of these copies and leave the other as it was.

    What both loads found in the worker, such as a global or a resource, is one object in both.
    """
    if one is other or (_is_plain(one) if type(one) is tuple else is_constant(one)):
        return True
    ours, theirs = _parts(one), _parts(other)
    if ours is None or theirs is None or len(ours) != len(theirs) or not depth:
        return False
    return all(are_interchangeable(*pair, depth - 1) for pair in zip(ours, theirs, strict=True))


def _is_plain(values: tuple[Any, ...]) -> bool:
    return (SCALARS | TEXTS).issuperset(map(type, values))


def _parts(value: Any) -> list[Any] | None:
    """What an object holds, if it has no state of its own. None for any other."""
    kind = type(value)
    if kind is tuple:
        return list(value)
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values(), *vars(value).values()]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind in (BuiltinMethodType, MethodWrapperType):
        return [value.__self__]
    if kind in (attrgetter, itemgetter):
        return list(value.__reduce__()[1])
    if kind is FunctionType and not _assigns_to_closure(value.__code__):
        given = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*given, *cell_values(value.__closure__), *vars(value).values()]
    return None


@lru_cache(maxsize=256)
def _assigns_to_closure(code: CodeType) -> bool:
    return any(
        each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval in code.co_freevars
        for inner in nested(code)
        for each in dis.get_instructions(inner)
    )
