"""A pool's record: the code and settings that it has used, and who may take it over.

The first client begins the file, and after that only the pool's process adds to it. A newcomer
reads it, to find out whether this is its pool.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from io import FileIO

from callq.shipping.sources import Source

_END = b"\0\n"  # of an entry
_LINEAGE, _VALUE = "<lineage>", "<value>"  # in place of a module's name


class Record:
    def __init__(self, file: FileIO) -> None:
        self._descriptor = file.fileno()
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        *whole, partial = data.split(_END)
        self._size = len(data) - len(partial)
        entries = [Source(*os.fsdecode(entry).split("\0")) for entry in whole]
        self.lineage = next((each.stamp for each in entries if each.module == _LINEAGE), "")
        # Digests of the first client's environment, which the pool's process inherits.
        self.variables = {each.path: each.stamp for each in entries if each.module == _VALUE}
        self.sources = {each for each in entries if each.module not in (_LINEAGE, _VALUE)}
        self.unsaved: list[Source] = []  # sources that the disk had no room for

    def begin(self, lineage: str, variables: Mapping[str, str], sources: Iterable[Source]) -> None:
        """Raises OSError."""
        values = [Source(_VALUE, name, value) for name, value in variables.items()]
        self._write([Source(_LINEAGE, "", lineage), *values, *sources])

    def add(self, sources: Iterable[Source]) -> None:
        new = set(sources) - self.sources
        self.sources |= new
        self.unsaved += new
        with suppress(OSError):
            self._write(self.unsaved)
            self.unsaved = []

    def _write(self, entries: list[Source]) -> None:
        """After a failed write, the next starts at the same offset and overwrites what was left."""
        data = b"".join(os.fsencode("\0".join(each)) + _END for each in entries)
        self._size = write_at(self._descriptor, self._size, data)


def write_at(descriptor: int, offset: int, data: bytes | bytearray | memoryview) -> int:
    """Write all of `data`, and return the offset after it."""
    left = memoryview(data)
    while left:
        count = os.pwrite(descriptor, left[: 1 << 30], offset)
        left, offset = left[count:], offset + count
    return offset
