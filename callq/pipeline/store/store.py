"""The folder that keeps values between builds. Nothing in it is believed without a checksum."""

import hashlib
import logging
import os
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from callq.pipeline.errors import NotBuilt, StoreError
from callq.pipeline.store.files import Contents
from callq.pipeline.store.journal import AppendOnlyMap, Key, replace

FORMAT = 1
_OBJECT = re.compile(r"[0-9a-f]{64}(\.partial)?")

log = logging.getLogger("callq.pipeline")


class Result(NamedTuple):
    """The latest value of a target or of one branch."""

    key: str
    """The digest of the code and inputs that it was made from."""
    object: str
    digest: str
    needs: list[str]
    files: dict[str, str]


class Attempt(NamedTuple):
    """The latest build of a target, kept to explain what has changed since."""

    pipeline: str
    finished: bool
    branches: list[str]
    parts: dict[str, str]
    inputs: dict[str, str]


class Pruned(NamedTuple):
    """What `prune` removed."""

    objects: int
    bytes: int


class ResultStore:
    """The store as it was when opened. Reading takes no lock and writes nothing."""

    def __init__(self, folder: Path, writable: bool = False) -> None:
        _check_format(folder)
        self.folder = folder
        self._objects = str(folder / "objects")
        self._journal = AppendOnlyMap(folder / "journal", writable)
        self._sound: set[str] = set()
        self.contents = Contents(self._journal, folder)

    @classmethod
    @contextmanager
    def locked(cls, folder: Path) -> Iterator["ResultStore"]:
        from filelock import FileLock, Timeout

        _check_format(folder)
        lock = FileLock(folder / "lock")
        try:
            (folder / "objects").mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            log.warning("waiting for another build to finish with %s", folder)
            lock.acquire()
        except OSError as error:
            raise StoreError(f"cannot write to the store {folder}: {error}") from error
        try:
            if _check_format(folder) != FORMAT:
                replace(folder / "format", b"%d\n" % FORMAT)
            yield cls(folder, writable=True)
        finally:
            lock.release()

    def result(self, target: str, branch: str) -> Result | None:
        entry = self._journal.get(("result", target, branch))
        return Result(*entry) if entry else None

    def set_result(self, target: str, branch: str, result: Result | None) -> None:
        self._journal.put(("result", target, branch), result and list(result))

    def attempt(self, target: str) -> Attempt | None:
        entry = self._journal.get(("attempt", target, ""))
        return Attempt(*entry) if entry else None

    def set_attempt(self, target: str, attempt: Attempt) -> None:
        self._journal.put(("attempt", target, ""), list(attempt))

    def has(self, name: str) -> bool:
        if name not in self._sound and self.contents.of_file(f"{self._objects}/{name}") == name:
            self._sound.add(name)
        return name in self._sound

    def save(self, data: bytes) -> str:
        name = hashlib.sha256(data).hexdigest()
        if not self.has(name):
            replace(Path(self._objects, name), data)
        return name

    def load(self, name: str, target: str) -> bytes:
        path = Path(self._objects, name)
        try:
            data = path.read_bytes()
        except OSError as error:
            raise NotBuilt(f"the value of `{target}` is lost; `make` rebuilds it") from error
        if hashlib.sha256(data).hexdigest() != name:
            self._journal.put(("file", str(path), ""), None)
            raise NotBuilt(f"the value of `{target}` is damaged; `make` rebuilds it")
        return data

    def prune(self, targets: Container[str], pipeline: str) -> Pruned:
        """Drop the targets and branches that `pipeline` no longer has, then what nothing uses."""
        names = {name for kind, name, _ in self._journal.entries if kind == "attempt"}
        attempts = {name: attempt for name in names if (attempt := self.attempt(name))}
        branches = {name: set(last.branches) for name, last in attempts.items() if last.finished}
        others = {
            name
            for name, last in attempts.items()
            if last.pipeline != pipeline and (self.folder / last.pipeline).is_file()
        }

        def is_wanted(key: Key) -> bool:
            kind, name, branch = key
            if kind == "file":
                return os.path.exists(name)
            current = kind == "attempt" or name not in branches or branch in branches[name]
            return current and (name in targets or name in others)

        self._journal.keep(is_wanted)
        return self._sweep()

    def _sweep(self) -> Pruned:
        entries = self._journal.entries.items()
        used = {Result(*entry).object for key, entry in entries if key[0] == "result"}
        sizes = []
        for path in Path(self._objects).iterdir():
            if path.name not in used and _OBJECT.fullmatch(path.name):
                sizes.append(path.stat().st_size)
                path.unlink()
        return Pruned(len(sizes), sum(sizes))


def _check_format(folder: Path) -> int | None:
    """A lost or garbled version does no harm, as every entry carries its own checksum."""
    try:
        version = int((folder / "format").read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, ValueError):
        return None
    except OSError as error:
        raise StoreError(f"cannot read the store {folder}: {error}") from error
    if version > FORMAT:
        raise StoreError(
            f"the store {folder} has format {version}, which is newer than this callq's format "
            f"{FORMAT}: upgrade callq, or use another store"
        )
    return version
