"""The folder that keeps values between builds. Nothing in it is believed without a checksum.

The journal's keys are a kind, a target and a branch:

    result    the value that the branch had last
    earlier   one that it had before, for when its inputs come back; kept until `prune`
    failure   its latest run, if that failed
    attempt   the target's latest build
    inputs    what a task was seen to read, under an id that all who read the same share
    import    the files that one of the user's modules read as a worker imported it
    file      a path's digest, with the signature for which it holds
"""

import logging
import os
import shutil
from collections.abc import Container, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from callq.pipeline.code.digest import checksum
from callq.pipeline.errors import StoreError
from callq.pipeline.store.files import Contents
from callq.pipeline.store.journal import AppendOnlyMap, Key, replace
from callq.pipeline.store.migration import migrate
from callq.pipeline.store.objects import Objects
from callq.pipeline.store.records import Attempt, FailedRun, Result

FORMAT = 2

log = logging.getLogger("callq.pipeline")


class Pruned(NamedTuple):
    """What `prune` removed."""

    objects: int
    bytes: int


class ResultStore:
    """The store as it was when opened. Reading takes no lock and writes nothing."""

    def __init__(self, folder: Path, writable: bool = False) -> None:
        _check_format(folder)
        self.folder = folder
        self._journal = AppendOnlyMap(folder / "journal", writable)
        if migrate(self._journal.entries) and writable:
            self._journal.keep(lambda key: True)
        self.contents = Contents(self._journal, folder)
        self.objects = Objects(folder / "objects", self.contents)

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
            store = cls(folder, writable=True)
            with closing(store._journal):
                yield store
        finally:
            shutil.rmtree(folder / "incoming", ignore_errors=True)
            lock.release()

    def open_inbox(self, build: str) -> str:
        """A new folder for workers' large values. One who sees it shares this process's files."""
        inbox = self.folder / "incoming" / build
        inbox.mkdir(parents=True)
        return str(inbox)

    def result(self, target: str, branch: str) -> Result | None:
        entry = self._journal.get(("result", target, branch))
        return Result._make(entry) if entry else None

    def earlier_results(self, target: str, branch: str, key: str) -> list[Result]:
        """Those made from this code and these arguments, whatever else they read."""
        return self._earlier.get((target, branch, key), [])

    def set_result(self, target: str, branch: str, result: Result, keep_earlier: bool) -> None:
        before = self.result(target, branch)
        is_rival = before and (before.key, before.inputs) != (result.key, result.inputs)
        if before and is_rival and keep_earlier and before.inputs:
            version = f"{branch} {before.key} {before.inputs}"
            self._journal.put(("earlier", target, version), list(before))
        self._journal.put(("result", target, branch), list(result))
        self._journal.put(("earlier", target, f"{branch} {result.key} {result.inputs}"), None)
        self._journal.put(("failure", target, branch), None)

    def failure(self, target: str, branch: str) -> FailedRun | None:
        entry = self._journal.get(("failure", target, branch))
        return FailedRun._make(entry) if entry else None

    def set_failure(self, target: str, branch: str, failure: FailedRun) -> None:
        self._journal.put(("failure", target, branch), list(failure))

    def attempt(self, target: str) -> Attempt | None:
        entry = self._journal.get(("attempt", target, ""))
        return Attempt._make(entry) if entry else None

    def set_attempt(self, target: str, attempt: Attempt) -> None:
        self._journal.put(("attempt", target, ""), list(attempt))

    def inputs(self, identity: str) -> list[Any] | None:
        entry: list[Any] | None = self._journal.get(("inputs", identity, ""))
        return entry

    def add_inputs(self, entry: list[Any]) -> str:
        identity = checksum(entry)
        if self.inputs(identity) is None:
            self._journal.put(("inputs", identity, ""), entry)
        return identity

    def imported_files(self, module: str) -> list[str]:
        return list(self._journal.get(("import", module, "")) or ())

    def set_imported_files(self, module: str, paths: list[str]) -> None:
        self._journal.put(("import", module, ""), paths or None)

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
            if kind in ("file", "inputs", "import"):
                return kind != "file" or os.path.exists(name)
            current = kind == "attempt" or name not in branches or branch in branches[name]
            return kind != "earlier" and current and (name in targets or name in others)

        self._journal.keep(is_wanted)
        results = [Result._make(entry) for entry in self._entries("result")]
        read = {result.inputs for result in results}
        self._journal.keep(lambda key: key[0] != "inputs" or key[1] in read)
        used = {result.object for result in results}
        used.update(FailedRun._make(entry).error for entry in self._entries("failure"))
        for value in (Attempt._make(entry).value for entry in self._entries("attempt")):
            used.update([value] if isinstance(value, str) else value or ())
        sizes = self.objects.sweep(used)
        return Pruned(len(sizes), sum(sizes))

    def _entries(self, kind: str) -> list[Any]:
        return [entry for key, entry in self._journal.entries.items() if key[0] == kind and entry]

    @cached_property
    def _earlier(self) -> dict[tuple[str, str, str], list[Result]]:
        index: dict[tuple[str, str, str], list[Result]] = {}
        for (kind, target, version), entry in self._journal.entries.items():
            if kind == "earlier" and entry:
                branch, key, _ = version.split()
                index.setdefault((target, branch, key), []).append(Result._make(entry))
        return index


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
