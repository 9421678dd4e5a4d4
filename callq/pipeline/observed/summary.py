"""Reduces a task's accesses, in order, to the paths that it depends on and those that it wrote."""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from callq.pipeline.observed import traits
from callq.pipeline.observed.access import ABSENT, Access, Signature, signature_of, target_of
from callq.pipeline.observed.listings import Listing
from callq.pipeline.observed.places import lineage

Aspect = Literal["contents", "names", "presence", "size", "time", "link", "program"]
"""The aspect of a path that a result depends on. Each of the `traits` is an aspect too."""

# SQLite and DuckDB keep recent commits in a log beside the database.
WRITE_AHEAD_LOGS = "-wal", ".wal"
_DATABASE_SCRATCH = "-shm", "-journal"
_APPENDS = "append", "read-append"
_PROBES = "probe", "size", "measure", "inspect", "run", "follow"


class Use(NamedTuple):
    aspect: Aspect | str
    access: Access
    """With the path as the task found it, or as it left it if it changed what it had read."""

    @property
    def key(self) -> tuple[str, ...]:
        return self.aspect, self.access.path, *self.access.patterns

    def has_changed(self) -> bool:
        """Whether the path has changed since. A file's signature stands in for its contents."""
        aspect, access = self
        if aspect == "program":
            return (shutil.which(access.path) or "",) != access.names
        if aspect == "link":
            return target_of(access.path) != access.names
        now = signature_of(access.path)
        return now[0] != access.signature[0] if aspect == "presence" else now != access.signature


class MetadataQueries(NamedTuple):
    """What a task's own code asks of paths, apart from their contents."""

    times: bool = False
    """Whether the code may take the time of any path, even a folder or a file that it reads."""
    traits: frozenset[str] = frozenset()
    sought: Collection[str] = ()
    """The paths whose existence the code tested."""


@dataclass
class Summary:
    uses: list[Use] = field(default_factory=list)
    written: set[str] = field(default_factory=set)
    """Paths that the task made, changed or removed. They count in none of its listings."""
    outputs: dict[str, Signature] = field(default_factory=dict)
    """The files that the task wrote and left behind, other than logs."""
    sockets: list[str] = field(default_factory=list)
    """The addresses and socket paths of the servers that the task connected to."""

    def include(self, uses: Iterable[Use]) -> None:
        """Depend on what was read earlier, too. The earliest look at a path is the one to keep."""
        self.uses = list({use.key: use for use in (*self.uses, *uses)}.values())


def summarise(
    accesses: Iterable[Access], queries: MetadataQueries, counts: Callable[[str], bool]
) -> Summary:
    """`counts` says if a path can be an input."""
    by_path: dict[str, list[Access]] = {}
    for access in accesses:
        by_path.setdefault(access.path, []).append(access)
    scratch = {path + suffix for path in by_path for suffix in _DATABASE_SCRATCH}
    by_path = {path: _settled(by_path[path]) for path in sorted(by_path) if counts(path)}
    summary = Summary(written={path for path, history in by_path.items() if _changes(history)})
    # A folder that the task moved into place, or made and removed, is the task's with all in it.
    own_folders = {path for path in summary.written if _is_own_folder(by_path[path])}
    # A library probes the folders that it lists or goes through, and not for their times.
    untimed = _entered(by_path)
    listed = {path for path in untimed if any(x.action == "list" for x in by_path.get(path, ()))}
    for path, history in by_path.items():
        actions = {each.action for each in history}
        is_own = bool(own_folders) and not own_folders.isdisjoint(lineage(path))
        # A file there that the task read, and that is gone, came through a link and is an input.
        is_own = is_own and not ("read" in actions and signature_of(path) == ABSENT)
        if not history or is_own or path in scratch:
            continue
        if "connect" in actions and "bind" not in actions and history[0].signature != ABSENT:
            summary.sockets.append(path)
        is_written = path in summary.written
        is_untimed = is_written or path in untimed
        # `ls -t` lists the folders that it compares. `mkdir -p` and `test -d` do not.
        is_entry = history[0].signature[0] == "folder" and os.path.dirname(path) in listed
        is_metadata_used = history[0].signature[0] == "file" or (is_entry and not is_untimed)
        looks = actions if is_metadata_used and actions.issubset(_PROBES) else set()
        summary.uses += _uses(history, queries, is_written, is_untimed, looks)
        if not is_written:
            summary.uses += _traits(history, queries, is_untimed, "inspect" in looks)
        is_output = is_written and actions.isdisjoint(_APPENDS)
        if is_output and (now := signature_of(path))[0] == "file":
            summary.outputs[path] = now
    return summary


def _settled(history: list[Access]) -> list[Access]:
    """Opening a file to append to it is a write only if something was added."""
    settled = []
    for each in history:
        is_append = each.action in _APPENDS
        if not is_append or each.signature == ABSENT or each.signature != signature_of(each.path):
            settled.append(each)
        elif each.action == "read-append":
            settled.append(each._replace(action="read"))
    return settled


def _changes(history: list[Access]) -> bool:
    return any(
        each.action in ("write", "bind", *_APPENDS)
        or (each.action == "mkdir" and each.signature == ABSENT)
        or (each.action == "update" and each.signature != signature_of(each.path))
        for each in history
    )


def _is_own_folder(history: list[Access]) -> bool:
    actions = {each.action for each in history}
    if "mkdir" in actions:
        return history[0].signature == ABSENT and signature_of(history[0].path) == ABSENT
    return "write" in actions and signature_of(history[0].path)[0] == "folder"


def _entered(by_path: dict[str, list[Access]]) -> set[str]:
    """The folders that the task listed, or below which it did more than probe."""
    used = (x for history in by_path.values() for x in history if x.action not in _PROBES)
    starts = {x.path if x.action == "list" else os.path.dirname(x.path) for x in used}
    return {folder for each in starts for folder in lineage(each)}


def _uses(
    history: list[Access],
    queries: MetadataQueries,
    is_written: bool,
    is_untimed: bool,
    looks: Set[str],
) -> Iterator[Use]:
    """`looks` are the actions on a path that was looked at and not read."""
    first = next((x for x in history if x.action not in (*_PROBES, "mkdir")), None)
    probes = [each for each in history if each.action in _PROBES]
    listings = [each for each in history if each.action == "list"]
    access = first or history[0]
    is_timed = queries.times and not is_untimed and history[0].signature[0] in ("file", "folder")
    if access.path.endswith(WRITE_AHEAD_LOGS) or (is_written and _builds_on(history, queries)):
        yield Use("contents", access._replace(signature=signature_of(access.path)))
    elif access.action in ("read", "update"):
        yield Use("contents", access)
    elif listings:
        patterns = sorted({pattern for each in listings for pattern in each.patterns})
        names = tuple(Listing(listings[0].names).matching(patterns))
        yield Use("names", listings[0]._replace(names=names, patterns=tuple(patterns)))
    elif len(probes) == len(history):
        is_file = access.signature[0] == "file"
        is_timed |= "inspect" in looks or (is_file and "measure" in looks)
        yield Use("time" if is_timed else "size" if "size" in looks else "presence", access)
    if first and probes and is_timed:
        yield Use("time", probes[0])  # A file's contents do not show its time.
    if not is_written:
        yield from [Use("link", each) for each in probes if each.action == "follow"][:1]


def _traits(
    history: list[Access], queries: MetadataQueries, is_untimed: bool, is_inspected: bool
) -> Iterator[Use]:
    if probes := [each for each in history if each.action in _PROBES]:
        asked = queries.traits.union(*(each.traits for each in probes))
        asked |= traits.SHOWN_BY_COMMANDS if is_inspected else set()
        asked -= traits.MOVED_BY_USE if is_untimed else set()
        yield from (Use(trait, probes[0]) for trait in sorted(asked))


def _builds_on(history: list[Access], queries: MetadataQueries) -> bool:
    """Whether another run would read what this one left. What a task writes first is its own."""
    actions = [each.action for each in history if each.action not in (*_PROBES, "mkdir")]
    if not actions or actions[0] in ("read", "update", "read-append"):
        return bool(actions)
    if actions[0] == "append":  # A log counts only if it is read, with what it held before.
        return next((x for x in actions if x != "append"), "") in ("read", "read-append", "update")
    # A file that is made only if it is missing, such as default settings or a download.
    was_missed = history[0].action in _PROBES and history[0].signature == ABSENT
    is_kept = "read" in actions and signature_of(history[0].path)[0] == "file"
    return history[0].path in queries.sought and was_missed and is_kept
