"""The files that a `file=True` target returns."""

import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from callq.pipeline.digest import checksum
from callq.pipeline.journal import Journal

# A file changed this recently could change again without its timestamps moving.
_SETTLED_NS = 2_000_000_000
_WORTH_REMEMBERING = 1 << 18


def paths_in(value: Any) -> list[str]:
    if isinstance(value, str | os.PathLike):
        return [os.fsdecode(value)]
    if isinstance(value, list | tuple | dict):
        elements = value.values() if isinstance(value, dict) else value
        return [path for element in elements for path in paths_in(element)]
    raise TypeError(
        f"a target with file=True returns a path, or a list or dict of paths, not {value!r:.80}"
    )


class Contents:
    """Digests files. A large one is read again only once the system says that it was touched."""

    def __init__(self, journal: Journal, store: Path) -> None:
        self._journal = journal
        self._store = os.path.realpath(store)

    def of_file(self, path: str) -> str | None:
        try:
            with open(path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if status.st_size < _WORTH_REMEMBERING:
                    return hashlib.sha256(file.read()).hexdigest()
                key = "file", os.path.abspath(path), ""
                signature = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
                if (known := self._journal.get(key)) and known[0] == signature:
                    return str(known[1])
                settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return None
        if settled:
            self._journal.put(key, [signature, digest])
        return digest

    def of_path(self, path: str) -> str | None:
        """The digest of a file, or of all in a folder. None if there is nothing to read."""
        if os.path.isdir(path):
            return checksum(sorted(self._listing(path)))
        return self.of_file(path) if os.path.isfile(path) else None

    def _listing(self, top: str) -> Iterator[tuple[str, str | None]]:
        seen = {self._store}  # Also ends a loop of links.
        for folder, folders, files in os.walk(top, followlinks=True):
            seen.add(os.path.realpath(folder))
            folders[:] = sorted(
                name
                for name in folders
                if name != "__pycache__" and os.path.realpath(Path(folder, name)) not in seen
            )
            yield os.path.relpath(folder, top), None
            for path in (os.path.join(folder, name) for name in files):
                yield os.path.relpath(path, top), self.of_path(path)
