"""How many bytes a value will take as a payload, found without encoding it.

Encoding copies a value several times, so one that is far too large would run out of memory before
it could be refused. Most values are small and plain, and `plain_bound` shows that quickly. Any
other is measured.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from itertools import chain, islice
from operator import length_hint
from typing import Any

import msgpack

from callq.jobs import arrays
from callq.jobs.scalars import CODECS

_NUMBERS = frozenset([type(None), bool, int, float])
PLAIN_SCALARS = _NUMBERS | {str, bytes}
_PIECE = 100_000
_CACHED_ABOVE = 1000


def plain_bound(value: Any, limit: float = math.inf) -> float:
    """An upper bound on the bytes of plain data. Infinite for any other value.

    It may also be infinite for plain data whose bound passes `limit`.

    msgpack cannot be asked what is plain: it packs an ExtType, which may come back as anything.
    """
    items: Collection[Any]
    if type(value) is dict:
        if not PLAIN_SCALARS.issuperset(map(type, value)):
            return math.inf
        bound, items = _scalars_bound(value), value.values()
    elif type(value) is list:
        bound, items = 0, value
    else:
        return _scalars_bound([value]) if type(value) in PLAIN_SCALARS else math.inf
    if PLAIN_SCALARS.issuperset(map(type, items)):
        return bound + _scalars_bound(items)
    for item in items:
        if (bound := bound + plain_bound(item, limit)) >= limit:
            return math.inf
    return bound + 5


def _scalars_bound(items: Collection[Any]) -> float:
    """A header takes up to 5 bytes, a number 9 and a character 4."""
    return 5 + 9 * len(items) + 4 * sum(map(length_hint, items))


def measure(value: Any, limit: int) -> int:
    """The size: exact for plain data, a little short for the rest, and 0 if encoding would fail."""
    with suppress(Exception):  # Encoding meets the same error, and says where.
        size = _Measurer(compress=False).size(value)
        # Compressing is slow, so it is done only when the images would not fit without it.
        return size if size <= limit else _Measurer(compress=True).size(value)
    return 0


class _Measurer:
    def __init__(self, compress: bool) -> None:
        self._compress = compress
        # An object may occur many times. The cache keeps it alive, so that its id is not reused.
        self._cache: dict[int, tuple[int, object]] = {}

    def size(self, value: Any) -> int:
        if cached := self._cache.get(id(value)):
            return cached[0]
        if (size := self._size(value)) > _CACHED_ABOVE:
            self._cache[id(value)] = size, value
        return size

    def _size(self, value: Any) -> int:
        kind = type(value)
        if kind in _NUMBERS:
            return len(msgpack.packb(value))
        if kind is str:
            pieces = (value[start : start + _PIECE] for start in range(0, len(value), _PIECE))
            length = len(value) if value.isascii() else sum(len(each.encode()) for each in pieces)
            return length + (1 if length < 32 else _bytes_header(length))
        if kind in (bytes, bytearray, memoryview):
            length = memoryview(value).nbytes
            return length + _bytes_header(length)
        if isinstance(value, dict):
            return self._items_size(value.keys(), value.values())
        if kind in (list, tuple):
            return self._items_size(value)
        if codec := CODECS.get(kind):
            return 2 + self.size(codec.describe(value))
        if (scalar := arrays.unwrap_scalar(value)) is not value:
            return self.size(scalar)
        return arrays.size(value, self._compress)

    def _items_size(self, *parts: Collection[Any]) -> int:
        size, items = _items_header(len(parts[0])), chain(*parts)
        while piece := list(islice(items, _PIECE)):
            if _NUMBERS.issuperset(map(type, piece)):
                size += len(msgpack.packb(piece)) - _items_header(len(piece))
            else:
                size += sum(map(self.size, piece))
        return size


def _bytes_header(length: int) -> int:
    return 2 if length < 2**8 else 3 if length < 2**16 else 5


def _items_header(count: int) -> int:
    return 1 if count < 16 else 3 if count < 2**16 else 5
