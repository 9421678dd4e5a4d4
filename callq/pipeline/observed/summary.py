"""Reduces a task's accesses, in order, to the paths that it depends on and those that it wrote."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from callq.pipeline.observed.access import ABSENT, Access, Signature, signature_of
from callq.pipeline.observed.places import lineage

Aspect = Literal["contents", "names", "presence", "size", "time"]
"""What about a path a result depends on."""

# SQLite and DuckDB keep recent commits in a log beside the database.
WRITE_AHEAD_LOGS = "-wal", ".wal"
_DATABASE_SCRATCH = "-shm", "-journal"


class Use(NamedTuple):
    aspect: Aspect
    access: Access
    """With the path as the task found it, or as it left it if it changed what it had read."""


@dataclass
class Summary:
    uses: list[Use] = field(default_factory=list)
    written: set[str] = field(default_factory=set)
    """Paths that the task made, changed or removed. They count in none of its listings."""
    outputs: dict[str, Signature] = field(default_factory=dict)
    """The files that it wrote and left behind, other than logs."""
    sockets: list[str] = field(default_factory=list)


def summarise(accesses: Iterable[Access], probed: Aspect, counts: Callable[[str], bool]) -> Summary:
    """`probed` is what the code may take from a `stat`. `counts` says if a path can be an input."""
    by_path: dict[str, list[Access]] = {}
    for access in accesses:
        by_path.setdefault(access.path, []).append(access)
    by_path = {path: _settled(by_path[path]) for path in sorted(by_path) if counts(path)}
    summary = Summary(written={path for path, history in by_path.items() if _changes(history)})
    # A folder that the task moved into place, or made and removed, is the task's with all in it.
    own_folders = {path for path in summary.written if _is_own_folder(by_path[path])}
    for path, history in by_path.items():
        actions = {each.action for each in history}
        is_own = bool(own_folders) and not own_folders.isdisjoint(lineage(path))
        # What it read there without having written it came through a link, and is not its own.
        is_own = is_own and not ("read" in actions and signature_of(path) == ABSENT)
        if not history or is_own or path.endswith(_DATABASE_SCRATCH):
            continue
        if "connect" in actions and "bind" not in actions and history[0].signature != ABSENT:
            summary.sockets.append(path)
        if use := _use(history, probed, path in summary.written):
            summary.uses.append(use)
        is_output = path in summary.written and "append" not in actions
        if is_output and (now := signature_of(path))[0] == "file":
            summary.outputs[path] = now
    return summary


def _settled(history: list[Access]) -> list[Access]:
    """Opening a file to append to it is a write only if something was added."""
    settled = []
    for each in history:
        if each.action not in ("append", "read-append"):
            settled.append(each)
        elif each.signature != signature_of(each.path) or each.signature == ABSENT:
            settled.append(each._replace(action="append"))
        elif each.action == "read-append":
            settled.append(each._replace(action="read"))
    return settled


def _changes(history: list[Access]) -> bool:
    return any(
        each.action in ("write", "append", "bind")
        or (each.action == "mkdir" and each.signature == ABSENT)
        or (each.action == "update" and each.signature != signature_of(each.path))
        for each in history
    )


def _is_own_folder(history: list[Access]) -> bool:
    actions = {each.action for each in history}
    if "mkdir" in actions:
        return history[0].signature == ABSENT and signature_of(history[0].path) == ABSENT
    return "write" in actions and signature_of(history[0].path)[0] == "folder"


def _use(history: list[Access], probed: Aspect, is_written: bool) -> Use | None:
    """The first access that does more than probe decides: what the task wrote first is its own."""
    first = next((x for x in history if x.action not in ("probe", "mkdir")), history[0])
    if first.path.endswith(WRITE_AHEAD_LOGS) or (is_written and first.action in ("read", "update")):
        return Use("contents", first._replace(signature=signature_of(first.path)))
    if first.action in ("read", "update"):
        return Use("contents", first)
    if listings := [each for each in history if each.action == "list"]:
        patterns = sorted({pattern for each in listings for pattern in each.patterns})
        return Use("names", listings[0]._replace(patterns=tuple(patterns)))
    if is_written or any(each.action != "probe" for each in history):
        return None
    return Use(probed if first.signature[0] == "file" else "presence", first)
