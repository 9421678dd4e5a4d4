"""Takes the import system's work out of a trace.

To find a module, Python lists the folders on its path. If that counted, any new file in the project
would rerun every target that imports something. In the worker the hooks say which listings were
Python's. In a Python that the task started, they are known by the calls before and after them.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatch
from glob import has_magic
from typing import TYPE_CHECKING

from callq.pipeline.observed.access import Access, absolute
from callq.pipeline.observed.hooks import Notes
from callq.pipeline.observed.places import is_code, is_installed

if TYPE_CHECKING:
    from callq.pipeline.observed.listener import Event


def task_accesses(events: list["Event"], notes: Notes, strings: list[str]) -> Iterator[Access]:
    """`strings` are the code's, which may hold the pattern behind a native listing."""
    by_python = Counter(notes.listed)
    imports = _imports([each for each in events if not each.is_worker])
    for event in events:
        if (access := event.access) is None:
            continue
        if is_code(access.path) and access.action in ("read", "probe"):
            # The fingerprint covers what the worker and its pools import, but not a command.
            is_used = access.action == "read" or id(event) in imports
            if is_used and notes.commands and not event.is_worker:
                yield access._replace(action="read")
        elif access.action != "list":
            yield access
        elif not event.is_worker:
            yield from () if id(event) in imports else [access]
        elif by_python[access.path]:
            by_python[access.path] -= 1
        else:
            yield access._replace(patterns=_patterns(access, strings) or access.patterns)


def _imports(events: list["Event"]) -> set[int]:
    """The ids of a search path's listings, and of the probes of sources whose bytecode was read."""
    threads: dict[int, list[tuple[int, Access]]] = {}
    for event in events:
        if event.access:
            threads.setdefault(event.thread, []).append((id(event), event.access))
    found = set()
    for history in threads.values():
        for index, (identity, access) in enumerate(history[:-1]):
            following = history[index + 1][1]
            if access.path.endswith(".py") and following.path.endswith(".pyc"):
                found.add(identity)
            elif access.action == "list" and index > 1 and not access.folder:
                # A finder checks the folder's time, opens it, lists it, and goes on searching.
                was_checked = (
                    history[index - 2][1].path == history[index - 1][1].path == access.path
                )
                if was_checked and _is_searching(following, access):
                    found.add(identity)
    return found


def _is_searching(following: Access, listing: Access) -> bool:
    path = following.path
    is_next_folder = path != listing.path and (is_installed(path) or path in sys.path)
    has_code = any(name.endswith((".py", "/")) for name in listing.names)
    is_candidate = has_code or listing.path in sys.path
    is_lookup = following.action == "probe" or "-info" in path  # A package's description.
    return is_lookup and is_candidate and (is_code(path) or is_next_folder)


def _patterns(listing: Access, strings: list[str]) -> tuple[str, ...]:
    """The patterns, bare or quoted, that the code has for this very folder."""
    words = (word for text in strings for word in text.replace('"', "'").split("'"))
    patterns = (
        absolute(word, os.getcwd()) for word in words if has_magic(word) and "\0" not in word
    )
    names = [os.path.basename(x) for x in patterns if os.path.dirname(x) == listing.path]
    is_plausible = any(fnmatch(name, pattern) for name in listing.names for pattern in names)
    return tuple(names) if is_plausible else ()
