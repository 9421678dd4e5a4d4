"""The versions of the code and the settings that a pool has used.

A worker reports the user's modules to its pool as it finds them, so that a mix of versions is
noticed. In a named pool, each client and worker reports all its modules, and a worker also the
files and variables that its imports and set-ups have read (`worker/reads.py`). A process may join
only if all of those are unchanged, so a process that starts after a deploy never gets old code or
old settings.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from callq.shipping.importable import is_own
from callq.shipping.objects.fingerprints import digest

VARIABLE = "CALLQ_SOURCES"
RECORD = os.environ.get(VARIABLE)  # in a worker of a named pool: the pool's folder

EVERY = "*"  # stands for the whole environment

_FILE, _VARIABLE = "<file>", "<variable>"  # in place of a module's name
_LONGEST_COMPARED = 1 << 22


class Source(NamedTuple):
    module: str
    path: str
    stamp: str


unreported: deque[Source] = deque()  # in a worker
on_noted: list[Callable[[], None]] = []  # what reports them, once the worker has a pool


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "missing"
    # An installer that makes hard links changes the ctime of files that stay the same.
    changed = status.st_ctime_ns if is_own(path) else 0
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {changed}"


def _contents(path: str) -> str:
    """A small file's digest, else its stamp. A deploy may rewrite a file without changing it."""
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LONGEST_COMPARED:
            with open(path, "rb") as file:
                return digest(file.read()).hex()
    return _stamp(path)


def _version(path: str) -> str:
    """The user's files are compared by contents. A library has too many to read them all."""
    return _contents(path) if is_own(path) else _stamp(path)


def settings(variables: Iterable[str], files: Iterable[str]) -> list[Source]:
    """Sources for variables and files.

    A variable's value is left out: clients compare their own.
    """
    kept = (path for path in files if not path.startswith(("/proc/", "/sys/", "/dev/")))
    found = [Source(_FILE, path, _contents(path)) for path in kept]
    return found + [Source(_VARIABLE, name, "") for name in variables]


def stamps(modules: Iterable[tuple[str, Any]]) -> list[Source]:
    """Sources for pairs of a module's name and file. A script goes by its path, not `__main__`."""
    found = []
    for name, file in modules:
        if isinstance(file, str) and name.partition(".")[0] not in sys.stdlib_module_names:
            path = os.path.abspath(file)
            found.append(Source(path if name.endswith("main__") else name, path, _version(path)))
    return found


def loaded(known: Iterable[Source] = ()) -> list[Source]:
    """This process's modules, other than those that are known."""
    names, found = {each.module for each in known}, []
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):  # past any `__getattribute__`, which may load a lazy module
            found.append((name, object.__getattribute__(module, "__dict__").get("__file__")))
    new = stamps(each for each in found if each[0] not in names)
    return [each for each in new if each.module not in names]


def note(found: Iterable[Source]) -> None:
    """Queues sources in a worker, and reports them to the pool at once."""
    unreported.extend(found)
    for report in on_noted:
        report()


def note_import(name: str, file: str | None) -> None:
    """Records a module that a worker has found.

    A library is reported with the next reply, since the channel may be importing it halfway through
    a send.
    """
    if not (file and is_own(file)):
        unreported.extend(stamps([(name, file)]) if RECORD else ())
    elif RECORD:
        note(stamps([(name, file)]))
    else:  # only a stamp, since a watched task would count reading the file as its own read
        note([Source(name, file, _stamp(file))])


def difference(
    recorded: Iterable[Source], own: Iterable[Source], differing: Collection[str]
) -> str | None:
    """The first recorded source that differs for a process which has loaded `own`, or None.

    `differing` are the variables whose values differ between that process and the pool's first
    client.
    """
    mine = {each.module: each.stamp for each in own}
    for module, path, stamp in recorded:
        if module == _VARIABLE:
            is_same = path not in differing
        elif module == _FILE:
            is_same = stamp == _contents(path)
        elif module == path and module not in mine:
            continue  # workers keep another client's script apart, so it may change or go
        else:
            is_same = stamp == (mine.get(module) or _version(path))
        if not is_same:
            return (
                f"${path}".replace(f"${EVERY}", "the environment") if module == _VARIABLE else path
            )
    return None
