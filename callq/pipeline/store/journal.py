"""A small map on disk that a kill cannot harm: checksummed lines, of which the last one wins."""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from callq.pipeline import filesystem

Key = tuple[str, str, str]


class AppendOnlyMap:
    """Changes reach the disk only if it is `writable`, which takes the store's lock."""

    def __init__(self, path: Path, writable: bool) -> None:
        self._path = path
        self._writable = writable
        self._file: IO[bytes] | None = None
        self.entries: dict[Key, Any] = {}
        lines = []
        with suppress(FileNotFoundError):
            lines = path.read_bytes().split(b"\n")
        for line in lines:
            if line[9:] and line[:9] == _checksum(line[9:]):
                kind, name, branch, value = json.loads(line[9:])
                self.entries[kind, name, branch] = value
        if writable and len(lines) > 2 * len(self.entries) + 100:
            self.keep(lambda key: True)

    def get(self, key: Key) -> Any:
        return self.entries.get(key)

    def put(self, key: Key, value: Any) -> None:
        """Putting None removes an entry."""
        if self.get(key) == value:
            return
        self.entries[key] = value
        if self._writable:
            self._file = self._file or self._path.open("ab")
            self._file.write(_line(key, value))
            self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def keep(self, wanted: Callable[[Key], bool]) -> None:
        self.close()
        self.entries = {k: v for k, v in self.entries.items() if v is not None and wanted(k)}
        replace(self._path, b"".join(_line(key, value) for key, value in self.entries.items()))


def replace(path: Path, data: bytes) -> None:
    """Readers see all of the old file or all of the new. One writer at a time."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    filesystem.replace(partial, path)


def _checksum(text: bytes) -> bytes:
    return b"%08x " % zlib.crc32(text)


def _line(key: Key, value: Any) -> bytes:
    # The break comes first, to end any line that a killed writer left half done.
    text = json.dumps([*key, value]).encode()
    return b"\n" + _checksum(text) + text
