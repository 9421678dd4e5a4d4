"""Which files of code a named pool has used, and as they then were.

Each client and worker appends the modules that it loads to the pool's record. A process may join
only if every one of those is unchanged, so one that starts after a deploy never gets old code.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from callq.shipping.modules import is_own

VARIABLE = "CALLQ_SOURCES"
RECORD = os.environ.get(VARIABLE)  # in a worker of a named pool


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


def append(record: str, sources: Iterable[Source]) -> None:
    if not (text := "".join("\0".join(each) + "\0" for each in sources)):
        return
    with suppress(FileNotFoundError):  # the pool is ending
        descriptor = os.open(record, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with open(descriptor, "wb", buffering=0) as file:
            file.write(os.fsencode(text))


def read(record: str) -> set[Source]:
    with open(record, "rb") as file:
        fields = iter(os.fsdecode(file.read()).split("\0"))
    return set(map(Source, fields, fields, fields))


def agree(recorded: Iterable[Source], own: Iterable[Source]) -> bool:
    """Whether a process that has loaded `own` has, or would import, just what was recorded."""
    mine = {each.module: each for each in own}
    for module, path, stamp in recorded:
        # The stamp has the inode, so it also tells another project's module of the same name.
        if stamp != (mine[module].stamp if module in mine else _stamp(path)):
            return False
    return True
