"""Takes the import system's work out of a trace.

To find a module, Python lists the folders on its path. If that counted, any new file in the project
would rerun every target that imports something. In the worker the hooks say which listings were
Python's. In a Python that the task started, they are known by the calls before and after them.
"""

import os
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatch

from callq.pipeline.observed.access import Access, Action, TraceEvent
from callq.pipeline.observed.hooks import Notes
from callq.pipeline.observed.places import is_code, is_installed


def task_accesses(
    events: list[TraceEvent], notes: Notes, foreseen: Callable[[], list[Access]]
) -> Iterator[Access]:
    """`foreseen` gives every access of the code's native readers, or none if some are unknown."""
    imports = _imports([each for each in events if not each.is_worker])
    read = {each.access.path for each in events if each.access and each.access.action == "read"}
    for event in events:
        if (access := event.access) is None:
            continue
        is_command = bool(notes.commands) and not event.is_worker
        if access.traits:  # No import tests a permission, and such a test takes nothing else.
            yield access
        elif is_command and access.action == "measure":
            # Whether `make`, `du` or `ls -t` took a size or a time does not show.
            yield access._replace(action="read" if id(event) in imports else "inspect")
        elif is_code(access.path) and access.action in ("read", "probe", "measure"):
            # The fingerprint covers what the worker and its pools import, but not a command.
            if is_command:
                yield access
        elif access.action == "measure" and event.is_worker:
            yield access._replace(action=_purpose(access.path, notes))
        elif access.action != "list":
            yield access
        elif not event.is_worker:
            yield from () if id(event) in imports else [access]
        elif by_python := notes.listed.get(access.path):
            if patterns := by_python.pop(0):
                yield access._replace(patterns=patterns)
        else:
            yield access._replace(patterns=_patterns(access, foreseen(), read) or access.patterns)


def _purpose(path: str, notes: Notes) -> Action:
    """What a `stat` in the worker was for. Native code may have taken anything from it."""
    if purposes := notes.stats.get(path):
        return purposes.pop()
    # To tell whether an entry is a folder, Python has to follow it if it is a link.
    return "probe" if os.path.dirname(path) in notes.walked and os.path.islink(path) else "measure"


def _imports(events: list[TraceEvent]) -> set[int]:
    """The ids of imports' events: listings of `sys.path`, and probes of sources with a `.pyc`."""
    threads: dict[int, list[tuple[int, Access]]] = {}
    for event in events:
        if event.access and event.access.action != "follow":
            threads.setdefault(event.thread, []).append((id(event), event.access))
    found = set()
    for history in threads.values():
        accesses = [access for _, access in history]
        for index, (identity, access) in enumerate(history):
            before, after = accesses[max(index - 3, 0) : index], accesses[index + 1 : index + 2]
            is_cached = access.path.endswith(".py") and any(x.path.endswith(".pyc") for x in after)
            if is_cached or (access.action == "list" and _is_search(access, before, after)):
                found.add(identity)
    return found


def _is_search(listing: Access, before: list[Access], after: list[Access]) -> bool:
    """A finder checks a folder's time, opens and lists it, and goes on to a module or a folder."""
    if listing.folder or [each.path for each in before[-2:]] != [listing.path] * 2:
        return False
    others = [each for each in after if each.path != listing.path]
    if listing.path in sys.path:  # If it is the last on the path, only what came before can tell.
        others += (each for each in before if each.path != listing.path and not is_code(each.path))
    elif not any(name.endswith((".py", "/")) for name in listing.names):
        return False
    return any(
        (each.action != "read" or "-info" in each.path)  # Or it reads a package's description.
        and (is_code(each.path) or is_installed(each.path) or each.path in sys.path)
        for each in others
    )


def _patterns(listing: Access, foreseen: list[Access], read: set[str]) -> tuple[str, ...]:
    """The glob patterns behind a native listing, if they explain every file read from it."""
    listings = (x for x in foreseen if x.action == "list" and x.path == listing.path)
    patterns = sorted({pattern for each in listings for pattern in each.patterns})
    unforeseen = read - {each.path for each in foreseen}
    is_whole = all(
        os.path.join(listing.path, name) not in unforeseen
        or any(fnmatch(name, x) for x in patterns)
        for name in listing.names
    )
    return tuple(patterns) if is_whole else ()
