"""The files that a `file=True` target returns."""

import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from callq.pipeline.code.digest import checksum, is_atom
from callq.pipeline.store.journal import AppendOnlyMap

# A file changed this recently could change again without its timestamps moving.
_SETTLED_NS = 2_000_000_000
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


def mentioned(value: Any) -> Iterator[str]:
    """Every string and path in a value's containers and attributes."""
    pending, seen = [value], set()
    for each in pending:
        if isinstance(each, str | PurePath):
            yield str(each)
        elif not is_atom(each) and not callable(each) and id(each) not in seen:
            seen.add(id(each))
            if isinstance(each, list | tuple | set | frozenset | dict):
                pending += each
            attributes = each if isinstance(each, dict) else getattr(each, "__dict__", {})
            pending += attributes.values()


def passed_on(value: Any, declared: list[str]) -> list[str]:
    """The paths in `value` that are declared files, or lie in declared folders.

    A list of a folder's files stays equal when one is edited, but must not count as unchanged.
    """
    if not declared:
        return []
    roots = tuple(os.path.join(os.path.abspath(path), "") for path in declared)
    inside = (x for x in set(mentioned(value)) if (os.path.abspath(x) + os.sep).startswith(roots))
    return sorted(path for path in inside if os.path.isfile(path) or os.path.isdir(path))


class Contents:
    """Digests files. A large one is read again only once the system says that it was touched."""

    def __init__(self, journal: AppendOnlyMap, store: Path) -> None:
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
