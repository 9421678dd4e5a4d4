"""A pool's set-ups, swaps, size and keys in a file, for the process after one that was killed.

Every client keeps that one file open, so it is changed in place. Each part is written once, in the
first gap that is large enough, and so is the index that lists the parts. The last write of a change
is the header, which says where the index is. A kill therefore leaves the old state or the new.

Some room is kept spare, so that a full disk stops only a large part, and never an index.
"""

import os
import struct
from collections.abc import Collection, Hashable
from contextlib import suppress
from io import FileIO
from typing import Any, NamedTuple, TypeAlias

from callq.named.messages import decode, encode
from callq.named.record import write_at
from callq.wire.framing import Decoder
from callq.wire.requests import Resize

FOUNDING, _INDEX = "founding", "index"  # the index names the other parts
_HEADER = struct.Struct("<QQ")
_SPARE_BYTES = 1 << 16

Extent: TypeAlias = tuple[int, int]  # where a part starts and ends


class Index(NamedTuple):
    steps: list[int]  # the ids of the set-ups that a new worker runs; each part is a `Step`
    shelved: list[int]  # the ids of the swaps whose resources no client holds now
    seen: set[Hashable]  # the ids of all set-ups so far, and the resources that have been swapped
    resize: Resize | None
    keys: list[str]  # the parts that hold the keys of sessions


class State:
    def __init__(self, file: FileIO) -> None:
        self._descriptor = file.fileno()
        self._extents: dict[Hashable, Extent] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._extents

    def load(self) -> Index:
        self._extents[_INDEX] = _HEADER.unpack(os.pread(self._descriptor, _HEADER.size, 0))
        index, extents = self.get(_INDEX)
        self._extents |= extents
        return index  # type: ignore[no-any-return]

    def get(self, name: Hashable) -> Any:
        start, end = self._extents[name]
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(start)
            ((_, head, frames),) = Decoder().feed(file.read(end - start))
        return decode(head, frames, 0)[0]

    def put(self, name: Hashable, part: Any) -> None:
        """Write a part, which lasts once an index has been saved with it. Raises OSError."""
        extent = self._write(part)
        self._pad(max(extent[1], self._end()) + self._index_bytes() * 2)
        self._extents[name] = extent

    def save(self, index: Index, kept: Collection[Hashable]) -> None:
        """Only the parts that are `kept` stay. Raises OSError."""
        extents = {
            name: at for name, at in self._extents.items() if name in kept or name == FOUNDING
        }
        extent = self._write([index, extents])
        write_at(self._descriptor, 0, _HEADER.pack(*extent))
        self._extents = extents | {_INDEX: extent}
        with suppress(OSError):
            self._pad(size := self._end() + self._index_bytes() * 2 + _SPARE_BYTES)
            os.ftruncate(self._descriptor, size)

    def _write(self, part: Any) -> Extent:
        pieces = encode([part])
        size, start = sum(map(len, pieces)), _HEADER.size
        for taken, after in sorted(self._extents.values()):
            if taken - start >= size:
                break
            start = after
        end = start
        for piece in pieces:
            end = write_at(self._descriptor, end, piece)
        return start, end

    def _end(self) -> int:
        return max((end for _, end in self._extents.values()), default=_HEADER.size)

    def _index_bytes(self) -> int:
        """The size of the index, with room to grow."""
        start, end = self._extents.get(_INDEX, (0, 0))
        return end - start + 1024

    def _pad(self, size: int) -> None:
        present = os.fstat(self._descriptor).st_size
        write_at(self._descriptor, present, bytes(max(size - present, 0)))
