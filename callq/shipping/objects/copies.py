"""Telling whether a loaded value can serve again as a fresh copy, by comparing two loads of it."""

import dis
from collections.abc import Callable
from functools import lru_cache, partial
from operator import attrgetter, itemgetter
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType
from typing import Any

from callq.shipping.objects.code import nested
from callq.shipping.objects.fingerprints import identical
from callq.shipping.objects.frozen import is_constant
from callq.shipping.objects.functions import cell_values
from callq.wire.messages import SCALARS, TEXTS

_layout = attrgetter("__basicsize__", "__itemsize__", "__dictoffset__", "__weakrefoffset__")


class _Plain:
    """An instance with this layout has no state but its attributes."""


def watch(one: Any, other: Any) -> Callable[[], bool] | None:
    """A quick test of whether `one` is still as it was loaded, or None if no such test is possible.

    `other` is a second load of the same pickle. What both loads found in the worker, such as a
    global or a resource, is one object in both, and is no part of the copy. If nothing in the copy
    can change, the test is `never_changes`.
    """
    found: list[Any] = []
    if not _collect(one, other, found, depth=8):
        return None
    if not found:
        return never_changes
    saved = [(each, _state(each)) for each in found]

    def is_unchanged() -> bool:
        for instance, state in saved:  # noqa: SIM110, since this runs for each item
            if not identical(state, _state(instance)):
                return False
        return True

    return is_unchanged


def never_changes() -> bool:
    return True


def _collect(one: Any, other: Any, found: list[Any], depth: int) -> bool:
    """Adds the instances in `one` to `found`. Returns whether those hold all of its state."""
    if one is other or (_is_plain(one) if type(one) is tuple else is_constant(one)):
        return True
    ours, theirs = _parts(one), _parts(other)
    if ours is None or theirs is None or len(ours) != len(theirs) or not depth:
        return False
    if _is_instance(one):
        found.append(one)
    return all(_collect(*pair, found, depth - 1) for pair in zip(ours, theirs, strict=True))


def _state(instance: Any) -> list[Any]:
    return [type(instance), *(own := vars(instance)), *own.values()]


def _is_instance(value: Any) -> bool:
    return _layout(type(value)) == _layout(_Plain)


def _is_plain(values: tuple[Any, ...]) -> bool:
    return (SCALARS | TEXTS).issuperset(map(type, values))


def _parts(value: Any) -> list[Any] | None:
    """What an object holds. None if it may have state that this does not show."""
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
    return list(vars(value).values()) if _is_instance(value) else None


@lru_cache(maxsize=256)
def _assigns_to_closure(code: CodeType) -> bool:
    return any(
        each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval in code.co_freevars
        for inner in nested(code)
        for each in dis.get_instructions(inner)
    )
