"""Telling whether a value has changed since it was last sent.

A missed change serves a stale value, and a false one wipes the worker's copy.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from callq.wire.messages import SCALARS, TEXTS

_versions = itertools.count(1)
_ATOMS = SCALARS | TEXTS | {ModuleType, MemberDescriptorType, range, object}


class Fingerprint(NamedTuple):
    pickle: bytes
    digests: list[bytes]  # of the out-of-band buffers


def outline(value: Any, parts: list[Any], depth: int = 6) -> bool:
    """Collect the objects whose identities decide how a value pickles; False if it is mutable."""
    kind = type(value)
    parts.append(value)
    if kind is FunctionType:
        parts.append(value.__code__)
        if not (value.__defaults__ or value.__closure__ or value.__kwdefaults__ or value.__dict__):
            return True
        keywords = value.__kwdefaults__ or {}
        inner = [*(value.__defaults__ or ()), *keywords.values(), *value.__dict__.values()]
        inner += cell_values(value.__closure__).values()
    elif kind in _ATOMS or issubclass(kind, type):  # a class is watched on its own account
        return True
    elif kind is BuiltinFunctionType:
        inner = [value.__self__]
    elif kind is tuple or kind is frozenset:
        inner = value
    elif kind is classmethod or kind is staticmethod:
        inner = [value.__func__]
    elif kind is property:
        inner = [value.fget, value.fset, value.fdel]
    else:
        return False
    return depth > 0 and all(outline(part, parts, depth - 1) for part in inner)


def cell_values(closure: tuple[CellType, ...] | None) -> dict[int, Any]:
    values = {}
    for position, cell in enumerate(closure or ()):
        try:
            values[position] = cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    return values


def identical(old: list[Any] | None, new: list[Any]) -> bool:
    return old is not None and len(old) == len(new) and all(map(operator.is_, old, new))


class Watch:
    """Gives the value under one name a version, which is new after each change or rebinding."""

    version = 0
    _outline: list[Any] | None = None
    _fingerprint: Fingerprint | None = None
    _previous: Callable[[], Any] = object  # gives a value that is never the watched one

    @property
    def immutable(self) -> bool:
        return self._outline is not None

    def is_same_immutable(self, value: Any) -> bool:
        parts: list[Any] = []
        return outline(value, parts) and identical(self._outline, parts)

    def fingerprint(self, value: Any) -> Fingerprint:
        raise NotImplementedError

    def observe(self, value: Any) -> None:
        parts: list[Any] = []
        immutable = outline(value, parts)
        if immutable and identical(self._outline, parts):
            return
        old, new = self._fingerprint, self.fingerprint(value)
        rebound = value is not self._previous()
        if rebound or old is None or (old != new and _differ(old, new, self.fingerprint(value))):
            self.version = next(_versions)
        self._outline = parts if immutable else None
        self._fingerprint = new
        try:
            self._previous = weakref.ref(value)
        except TypeError:
            self._previous = lambda: value


def _differ(old: Fingerprint, new: Fingerprint, again: Fingerprint) -> bool:
    """Whatever differs between two pickles taken in a row is noise, not a change."""
    steps = itertools.zip_longest(_steps(old), _steps(new), _steps(again))
    return any(before != now == repeat for before, now, repeat in steps)


def _steps(fingerprint: Fingerprint) -> Iterator[Any]:
    """A pickle's instructions, as they would be if equal strings were never one object."""
    import pickletools

    memo: list[Any] = []
    others = itertools.count()
    step: Any = None
    for opcode, argument, _ in pickletools.genops(fingerprint.pickle):
        if opcode.name == "MEMOIZE":
            memo.append(step if type(step[1]) in TEXTS else ("GET", next(others)))
        elif opcode.name.endswith("GET"):
            yield memo[argument or 0]
        elif opcode.name != "FRAME":
            step = opcode.name, (argument.hex() if type(argument) is float else argument)
            yield step
    yield from fingerprint.digests
