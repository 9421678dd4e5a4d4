"""Which code and settings a named pool has used, and as they then were.

Each client and worker appends the modules that it loads to the pool's record, and a worker also the
files and variables that it has read for good (`worker/reads.py`). A process may join only if every
one of those is unchanged, so one that starts after a deploy never gets old code or old settings.
"""

import os
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from callq.shipping.importable import is_own
from callq.shipping.objects.changes import digest

VARIABLE = "CALLQ_SOURCES"
RECORD = os.environ.get(VARIABLE)  # in a worker of a named pool

EVERY = "*"  # stands for the whole environment

_FILE, _VARIABLE = "<file>", "<variable>"  # in place of a module's name
_LONGEST_COMPARED = 1 << 22
_END = b"\0\n"  # of an entry


class Source(NamedTuple):
    module: str
    path: str
    stamp: str


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "missing"
    # An installer that makes hard links changes the ctime of files that stay the same.
    changed = status.st_ctime_ns if is_own(path) else 0
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {changed}"


def _contents(path: str) -> str:
    """A deploy may write a settings file anew, with nothing changed."""
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LONGEST_COMPARED:
            with open(path, "rb") as file:
                return digest(file.read()).hex()
    return _stamp(path)


def settings(variables: Iterable[str], files: Iterable[str]) -> list[Source]:
    """Only a variable's name is kept. It is for clients to compare their values."""
    kept = (path for path in files if not path.startswith(("/proc/", "/sys/", "/dev/")))
    found = [Source(_FILE, path, _contents(path)) for path in kept]
    return found + [Source(_VARIABLE, name, "") for name in variables]


def stamps(modules: Iterable[tuple[str, Any]]) -> list[Source]:
    """For modules' names and files. Every script has the same name, so its path stands in."""
    found = []
    for name, file in modules:
        if isinstance(file, str) and name.partition(".")[0] not in sys.stdlib_module_names:
            path = os.path.abspath(file)
            found.append(Source(path if name.endswith("main__") else name, path, _stamp(path)))
    return found


def loaded(known: Iterable[Source] = ()) -> list[Source]:
    """This process's modules, other than those that are known."""
    names, found = {each.module for each in known}, []
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):  # past any `__getattribute__`, which may load a lazy module
            found.append((name, object.__getattribute__(module, "__dict__").get("__file__")))
    new = stamps(each for each in found if each[0] not in names)
    return [each for each in new if each.module not in names]


def _entries(sources: Iterable[Source]) -> list[bytes]:
    return [os.fsencode("\0".join(each)) + _END for each in sources]


class _Reader:
    """Follows a record as others add to it."""

    def __init__(self, record: str) -> None:
        self._record, self._position, self._entries = record, 0, set[bytes]()

    def entries(self) -> set[bytes]:
        with open(self._record, "rb") as file:
            start = file.seek(self._position)
            *whole, partial = (data := file.read()).split(_END)
        self._entries.update(each + _END for each in whole)
        self._position = start + len(data) - len(partial)
        return self._entries


_reader = lru_cache(maxsize=4)(_Reader)


def begin(record: str, sources: Iterable[Source]) -> None:
    with open(record, "xb") as file:
        file.writelines(_entries(sources))


def append(record: str, sources: Iterable[Source]) -> None:
    """A record that cannot be kept whole is removed, so that nobody else joins its pool."""
    with suppress(OSError):
        known = _reader(record).entries()
        data = b"".join(each for each in _entries(sources) if each not in known)
        with open(os.open(record, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            if file.write(data) == len(data):
                return
    with suppress(OSError):
        os.unlink(record)


def difference(record: str, own: Iterable[Source], differing: Collection[str]) -> str | None:
    """The first thing that a process which has loaded `own` has, or would read, otherwise.

    `differing` are the variables for which it has other values than the pool's first client.
    """
    try:
        entries = _Reader(record).entries()
    except FileNotFoundError:
        return "its record"
    mine = {each.module: each.stamp for each in own}
    for module, path, stamp, _ in (os.fsdecode(entry).split("\0") for entry in entries):
        if module == _VARIABLE:
            is_same = path not in differing
        elif module == _FILE:
            is_same = stamp == _contents(path)
        elif module == path and module not in mine:
            continue  # workers keep another script apart from ours, so it may change or go
        else:  # the stamp has the inode, so it also tells another project's module of the same name
            is_same = stamp == (mine.get(module) or _stamp(path))
        if not is_same:
            return (
                f"${path}".replace(f"${EVERY}", "the environment") if module == _VARIABLE else path
            )
    return None
