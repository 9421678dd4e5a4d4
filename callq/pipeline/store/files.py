"""The digests of files and folders, and the paths that a `file=True` target returns."""

import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from callq.pipeline.code.digest import checksum
from callq.pipeline.filesystem import changed_ns, is_settled
from callq.pipeline.store.journal import AppendOnlyMap

_WORTH_REMEMBERING = 1 << 18


def paths_in(value: Any) -> list[str]:
    if isinstance(value, str | PurePath):
        return [str(value)]
    if isinstance(value, list | tuple | set | frozenset | dict):
        elements = value.values() if isinstance(value, dict) else value
        return [path for element in elements for path in paths_in(element)]
    raise TypeError(
        f"a target with file=True returns a path, or a list or dict of paths, not {value!r:.80}"
    )


class Contents:
    """Digests files. A file is read again only if its size, inode or times have changed."""

    def __init__(self, journal: AppendOnlyMap, store: Path) -> None:
        self._journal = journal
        self._store = os.path.realpath(store)

    def of_file(self, path: str) -> str | None:
        key = "file", os.path.abspath(path), ""
        try:
            now, status = time.time_ns(), os.stat(path)
            touched = changed_ns(path, status)
            signature = [status.st_size, status.st_ino, status.st_mtime_ns, touched]
            if (known := self._journal.get(key)) and known[0] == signature:
                return str(known[1])
            with open(path, "rb", buffering=0) as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return None
        if is_settled(touched, now):
            self._journal.put(key, [signature, digest])
        return digest

    def of_object(self, path: str) -> str | None:
        """Like `of_file`, but for a small object, reading it is cheaper than a journal entry."""
        try:
            with open(path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size < _WORTH_REMEMBERING:
                    return hashlib.sha256(file.read()).hexdigest()
        except OSError:
            return None
        return self.of_file(path)

    def forget(self, path: str) -> None:
        self._journal.put(("file", os.path.abspath(path), ""), None)

    def of_path(self, path: str) -> str | None:
        """The digest of a file, or of all in a folder. None if there is nothing to read."""
        if os.path.isdir(path):
            return checksum(sorted(self._listing(path)))
        return self.of_file(path) if os.path.isfile(path) else None

    def _listing(self, top: str) -> Iterator[tuple[str, str | None]]:
        seen = {self._store}  # Skips the store, and ends a loop of links.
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
