"""Digests that are equal for equal values, in any process.

A pickle will not do: its bytes depend on the order of sets and on which objects are shared.
"""

import copyreg
import hashlib
import marshal
import struct
import sys
from collections.abc import Iterable
from functools import cached_property
from types import MappingProxyType, MethodType
from typing import Any

_NUMBERS = frozenset({type(None), bool, int, float, complex})
_ATOMS = _NUMBERS | {str, bytes}
# Anything larger is digested piece by piece, so that it is never in memory twice.
_PIECE = 1 << 24
_TYPE_NAMES = {
    "NewType": ("__name__", "__supertype__"),
    "TypeAliasType": ("__name__", "__value__"),
    "TypeVar": ("__name__", "__bound__", "__constraints__"),
    "ParamSpec": ("__name__",),
    "TypeVarTuple": ("__name__",),
}


def checksum(plain: Any) -> str:
    """The digest of atoms, or of lists, tuples and dicts of them."""
    # Version 2 is the last that writes shared and interned objects like any others.
    return hashlib.sha256(marshal.dumps(plain, 2)).hexdigest()[:32]


def is_atom(value: object) -> bool:
    return type(value) in _ATOMS


def atom_digest(value: Any) -> str:
    if not _is_large(value):
        return checksum(value)
    return checksum([checksum(value[at : at + _PIECE]) for at in range(0, len(value), _PIECE)])


def _is_large(atom: Any) -> bool:
    return type(atom) not in _NUMBERS and len(atom) > _PIECE


class Digester:
    """Digests data. A subclass says, in `describe`, what functions and classes stand for."""

    def __init__(self) -> None:
        # Each object is kept beside its digest so that its id is not used again.
        self._finished: dict[int, tuple[str, object]] = {}
        self._unfinished: dict[int, int] = {}

    @property
    def objects(self) -> list[object]:
        """The objects that were digested, each after the objects that it holds."""
        return [value for _, value in self._finished.values()]

    def digest(self, value: Any) -> str:
        if is_atom(value):
            return atom_digest(value)
        if known := self._finished.get(id(value)):
            return known[0]
        if id(value) in self._unfinished:
            return f"cycle of {len(self._unfinished) - self._unfinished[id(value)]}"
        self._unfinished[id(value)] = len(self._unfinished)
        try:
            digest = checksum(self.describe(value))
        finally:
            del self._unfinished[id(value)]
        self._finished[id(value)] = digest, value
        return digest

    def each(self, values: Iterable[Any]) -> list[Any]:
        values = list(values)
        if _NUMBERS.issuperset(map(type, values)):
            return values
        return [x if is_atom(x) and not _is_large(x) else (self.digest(x),) for x in values]

    def describe(self, value: Any) -> Any:
        """All that can be observed of `value`, in a form that `checksum` takes."""
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, self.each(value)
        if kind in (dict, MappingProxyType):  # In order, because code can see the order.
            return kind.__name__, self.each(value), self.each(value.values())
        if isinstance(value, set | frozenset):
            elements = sorted(map(self.digest, value))
            return "set", elements, self.each([kind, getattr(value, "__dict__", None)])
        return "object", self.digest(kind), self.each(_contents(value))


def _contents(value: Any) -> Iterable[Any]:
    kind = type(value)
    if (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray:
        return value.dtype, value.shape, _cells(value)
    if (pandas := sys.modules.get("pandas")) and kind is pandas.DataFrame:
        # Column by column, since equal frames may group their columns differently in memory.
        columns = [column.array for _, column in value.items()]
        return value.columns, value.index, value.attrs, columns
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.TypedStorage):
        # A tensor's pickle names its storage by memory address.
        raw = torch.empty(0, dtype=torch.uint8).set_(value._untyped_storage.cpu())
        return value.dtype, value._untyped_storage.device, raw.numpy()
    match value:
        case MethodType():
            return value.__func__, value.__self__
        case property():
            return value.fget, value.fset, value.fdel, getattr(value, "__dict__", None)
        case staticmethod() | classmethod():
            return (value.__func__,)
        case cached_property():
            return (value.func,)
        case bytearray() if kind is bytearray and len(value) > _PIECE:
            return (hashlib.sha256(value).digest(),)
        case struct.Struct():
            return (value.format,)
    if kind in (type({}.keys()), type({}.values()), type({}.items())):
        return list(value)
    return _type_name(value) or _reduced(value)


def _type_name(value: Any) -> tuple[Any, ...]:
    """The fields of a `NewType` or the like. pickle would name only its module, maybe a script."""
    fields = _TYPE_NAMES.get(type(value).__name__) if type(value).__module__ == "typing" else None
    return tuple(getattr(value, field) for field in fields or ())


def _cells(array: Any) -> Any:
    if array.dtype.hasobject:
        return array.tolist()
    digest = hashlib.sha256()
    for piece in _pieces(array):
        digest.update(piece.tobytes())
    return digest.digest()


def _pieces(array: Any) -> Iterable[Any]:
    if array.nbytes <= _PIECE or not array.ndim:
        return [array]
    if rows := _PIECE * len(array) // array.nbytes:
        return (array[at : at + rows] for at in range(0, len(array), rows))
    return (piece for row in array for piece in _pieces(row))


def _reduced(value: Any) -> Iterable[Any]:
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
    return *reduced[:3], *(list(items or ()) for items in reduced[3:5])
