"""A small map on disk that a kill cannot harm: checksummed lines, of which the last one wins."""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from callq.pipeline import filesystem

Key = tuple[str, str, str]


class AppendOnlyMap:
    """Changes reach the disk only if `writable`. The caller must then hold the store's lock."""

    def __init__(self, path: Path, writable: bool) -> None:
        self._path = path
        self._writable = writable
        self._file: IO[bytes] | None = None
        lines = []
        with suppress(FileNotFoundError):
            lines = path.read_bytes().split(b"\n")
        self.entries: dict[Key, Any] = dict(decode(lines))
        self.lines = len(lines)
        """The number of lines in the file, superseded ones included."""

    def get(self, key: Key) -> Any:
        return self.entries.get(key)

    def put(self, key: Key, value: Any) -> None:
        """Putting None removes an entry."""
        if self.get(key) == value:
            return
        self.entries[key] = value
        if self._writable:
            self._file = self._file or self._path.open("ab")
            # The break comes first, to end any line that a killed writer left half done.
            self._file.write(b"\n" + encode(key, value))
            self.lines += 1
            self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def rewrite(self, entries: dict[Key, Any]) -> None:
        self.close()
        self.entries, self.lines = entries, len(entries)
        replace(self._path, b"".join(b"\n" + encode(*each) for each in entries.items()))


def replace(path: Path, data: bytes) -> None:
    """Readers see all of the old file or all of the new. One writer at a time."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    filesystem.replace(partial, path)


def encode(key: Key, value: Any) -> bytes:
    text = json.dumps([*key, value]).encode()
    return _checksum(text) + text


def decode(lines: Iterable[bytes]) -> Iterator[tuple[Key, Any]]:
    """The entries of the lines whose checksums are right."""
    for line in lines:
        if line[9:] and line[:9] == _checksum(line[9:]):
            kind, name, branch, value = json.loads(line[9:])
            yield (kind, name, branch), value


def _checksum(text: bytes) -> bytes:
    return b"%08x " % zlib.crc32(text)
