"""The folder that keeps values between builds. Everything in it has a checksum.

The journal's keys are a kind, a target and a branch:

    result    the value that the branch had last
    earlier   a value that it had before, for when its inputs come back; kept until `prune`
    failure   its latest run, if that failed
    attempt   the target's latest build
    inputs    what a task was seen to read, under an id that tasks with the same reads share
    import    the files that one of the user's modules read as a worker imported it
    queue     what a queue's function gave, by the digest of its code
    lent      a name under which `make` has been lent a queue
    file      a path's digest, with the signature for which it holds

What the latest builds do not use moves to the archive, once that is most of the journal.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from callq.pipeline.errors import StoreError
from callq.pipeline.store.archive import Archive
from callq.pipeline.store.entries import (
    NO_BRANCHES,
    OUTLINE,
    Attempt,
    FailedRun,
    LastValue,
    QueueRecord,
    Result,
    timing_of,
)
from callq.pipeline.store.files import Contents
from callq.pipeline.store.journal import AppendOnlyMap, Key, replace
from callq.pipeline.store.migration import migrate
from callq.pipeline.store.objects import Objects

FORMAT = 3
_SPARE_LINES = 100
_RESULTS = "result", "earlier"

PruneAction = Literal["keep", "trim", "drop"]
"""What `prune` does with a target. Trimming leaves what its latest build uses."""

log = logging.getLogger("callq.pipeline")


class Pruned(NamedTuple):
    """What `prune` removed, or would remove."""

    objects: int
    bytes: int


class ResultStore:
    """The store as it was when opened. Reading takes no lock and writes nothing."""

    def __init__(self, folder: Path, writable: bool = False) -> None:
        _check_format(folder)
        self.folder = folder
        try:
            self._journal = AppendOnlyMap(folder / "journal", writable)
        except OSError as error:
            raise StoreError(f"cannot read the store {folder}: {error}") from error
        if migrate(self._journal.entries) and writable:
            self._journal.rewrite(self._journal.entries)
        self._archive = Archive(folder / "archive")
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
                lines = store._journal.lines
                yield store
                if store._journal.lines > lines:
                    store._compact()
        finally:
            shutil.rmtree(folder / "incoming", ignore_errors=True)
            lock.release()

    def open_inbox(self, build: str) -> str:
        """A new folder for large values. A worker that can write to it shares our file system."""
        inbox = self.folder / "incoming" / build
        inbox.mkdir(parents=True)
        return str(inbox)

    def result(self, target: str, branch: str) -> Result | None:
        entry = self._get(("result", target, branch))
        return Result(*entry) if entry else None

    def earlier_result(self, target: str, branch: str, key: str, inputs: str) -> Result | None:
        entry = self._get(("earlier", target, f"{branch} {key} {inputs}"))
        return Result(*entry) if entry else None

    def earlier_inputs(self, target: str, branch: str, key: str) -> Iterator[str]:
        """The ids of the inputs of this key's earlier results: at least one for each `OUTLINE`."""
        start = after = f"{branch} {key} "
        yield from (version[len(start) :] for version in self._earlier.get((target, start), ()))
        while version := self._archive.first_branch("earlier", target, after, start + "~"):
            yield version[len(start) :]
            after = version[: len(start) + OUTLINE] + "~"

    def last_value(self, target: str) -> LastValue | None:
        """Uses only the journal, since even reading the archive takes a lock."""
        if (last := self.attempt(target)) is None:
            return None
        entry = self._journal.get(("result", target, NO_BRANCHES))
        # The build may have been killed before it updated the attempt.
        if entry and not isinstance(last.value, list):
            last = last._replace(value=Result(*entry).object, timing=timing_of([Result(*entry)]))
        return None if last.value is None else LastValue(last.pipeline, last.value, *last.timing)

    def last_values(self) -> dict[str, LastValue]:
        return {name: last for name in self._attempts() if (last := self.last_value(name))}

    def has_results(self, target: str) -> bool:
        """Whether the target has a whole value, or a value for any branch of its latest build."""
        last = self.attempt(target)
        results = (self.result(target, branch) for branch in (last.branches if last else ()))
        return any(results) or self.last_value(target) is not None

    def set_result(self, target: str, branch: str, result: Result, keep_earlier: bool) -> None:
        before = self.result(target, branch)
        is_different = before and (before.key, before.inputs) != (result.key, result.inputs)
        if before and is_different and keep_earlier and before.inputs:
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
        entry: list[Any] | None = self._get(("inputs", identity, ""))
        return entry

    def add_inputs(self, identity: str, entry: list[Any]) -> str:
        if self._journal.get(key := ("inputs", identity, "")) is None:
            self._journal.put(key, entry)
        return identity

    def queue(self, key: str) -> QueueRecord | None:
        entry = self._journal.get(("queue", key, ""))
        return QueueRecord._make(entry) if entry else None

    def set_queue(self, key: str, record: QueueRecord) -> None:
        self._journal.put(("queue", key, ""), list(record))

    def was_lent(self, queue: str) -> bool:
        return bool(self._journal.get(("lent", queue, "")))

    def set_lent(self, queue: str) -> None:
        self._journal.put(("lent", queue, ""), True)

    def imported_files(self, module: str) -> list[str]:
        return list(self._journal.get(("import", module, "")) or ())

    def set_imported_files(self, module: str, paths: list[str]) -> None:
        self._journal.put(("import", module, ""), paths or None)

    def prune(
        self,
        action_for: Callable[[str, Attempt], PruneAction],
        valid: Set[tuple[str, str, str]],
        dry_run: bool,
    ) -> Pruned:
        """Drop entries as `action_for` says of each target, then the objects that nothing uses.

        `valid` has the target, key and inputs of results to keep, whichever build they are from.
        """
        attempts = self._attempts()
        actions = {name: action_for(name, last) for name, last in attempts.items()}
        is_current = _in_use(attempts)

        def is_wanted(key: Key, entry: Any) -> bool:
            kind, name, _ = key
            if kind in ("file", "inputs", "import", "queue", "lent"):
                return kind != "file" or os.path.exists(name)
            if kind in _RESULTS and (name, (each := Result(*entry)).key, each.inputs) in valid:
                return True
            verdict = actions.get(name, "keep")
            return verdict == "keep" or (verdict == "trim" and is_current(key))

        entries = self._archive.everything() | self._journal.entries
        wanted = {k: v for k, v in entries.items() if v is not None and is_wanted(k, v)}
        kept = _without_unread(wanted)
        if not dry_run:
            self._journal.rewrite(kept)
            self._archive.delete()
            self._compact()
        sizes = self.objects.sweep(set(_objects_in(kept)), dry_run)
        return Pruned(len(sizes), sum(sizes))

    def _get(self, key: Key) -> Any:
        return self._journal.get(key) or self._archive.get(key)

    def _attempts(self) -> dict[str, Attempt]:
        entries = self._journal.entries.items()
        return {key[1]: Attempt._make(x) for key, x in entries if key[0] == "attempt" and x}

    def _compact(self) -> None:
        entries = {key: value for key, value in self._journal.entries.items() if value is not None}
        is_current = _in_use(self._attempts())
        kept = _without_unread(
            {k: v for k, v in entries.items() if k[0] not in _RESULTS or is_current(k)}
        )
        if self._journal.lines > 2 * len(kept) + _SPARE_LINES:
            rest = {key: value for key, value in entries.items() if key not in kept}
            self._journal.rewrite(kept if not rest or self._archive.add(rest) else entries)

    @cached_property
    def _earlier(self) -> dict[tuple[str, str], list[str]]:
        index: dict[tuple[str, str], list[str]] = {}
        for kind, target, version in self._journal.entries:
            if kind == "earlier":
                index.setdefault((target, version[: version.rindex(" ") + 1]), []).append(version)
        return index


def _in_use(attempts: Mapping[str, Attempt]) -> Callable[[Key], bool]:
    """A test of whether an entry is still in use. After an unfinished build, any may be."""
    branches = {name: {"", *last.branches} for name, last in attempts.items() if last.finished}
    return lambda key: key[0] != "earlier" and key[2] in branches.get(key[1], key[2:])


def _without_unread(entries: dict[Key, Any]) -> dict[Key, Any]:
    """Leaves out the `inputs` entries that no result in `entries` refers to."""
    results = (Result(*value) for key, value in entries.items() if key[0] in _RESULTS)
    read = {identity for each in results for identity in (each.inputs, each.imported)}
    return {key: value for key, value in entries.items() if key[0] != "inputs" or key[1] in read}


def _objects_in(entries: dict[Key, Any]) -> Iterator[str]:
    for (kind, _, _), entry in entries.items():
        if kind in _RESULTS:
            yield Result(*entry).object
        elif kind == "failure":
            yield FailedRun._make(entry).error
        elif kind == "attempt":
            value = Attempt._make(entry).value
            yield from [value] if isinstance(value, str) else value or ()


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
