"""One use of a path, with what was there at that moment. The tracer imports this too."""

import os
import stat
import time
from functools import lru_cache
from typing import Literal, NamedTuple

from callq.pipeline.filesystem import changed_ns, is_settled

Action = Literal[
    "probe",  # Asks whether something is there.
    "size",  # A probe that takes the size too.
    "measure",  # A probe that may take the size and the time.
    "inspect",  # A command's probe, which may show the mode and the owner as well.
    "run",  # Starts a program by its path, and not by a name to look for.
    "follow",  # Asks where a link leads.
    "read",
    "list",
    "update",  # May change a file, but does not empty it.
    "write",
    "append",
    "read-append",
    "mkdir",
    "bind",
    "connect",
]

Signature = tuple[str, int, int, int, int, int, int, int]
"""A kind; the size, inode and times, of which one moves with any write; the mode and owners."""

ABSENT: Signature = ("absent", 0, 0, 0, 0, 0, 0, 0)

_stat, _readlink = os.stat, os.readlink  # As they are before `hooks` wraps them.


class Access(NamedTuple):
    action: Action
    path: str
    """Absolute. For a connection, an address or the path of a socket."""
    folder: str
    """The current folder, if the path was given relative to it."""
    signature: Signature
    names: tuple[str, ...] = ()
    """What a listing found, or where a link led."""
    patterns: tuple[str, ...] = ("*",)
    """The glob patterns that the code applied to a listing."""
    traits: tuple[str, ...] = ()
    """The permissions that a probe tested."""


class TraceEvent(NamedTuple):
    thread: int
    processes: tuple[int, ...]
    """The thread's process and the commands that started it. Empty for the worker."""
    access: Access | None
    """None if the call could not be read."""

    @property
    def is_worker(self) -> bool:
        return not self.processes


def signature_of(path: str) -> Signature:
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return ABSENT
    kind = {stat.S_IFREG: "file", stat.S_IFDIR: "folder"}.get(stat.S_IFMT(status.st_mode), "other")
    times, owners = (status.st_mtime_ns, changed_ns(path, status)), (status.st_uid, status.st_gid)
    return kind, status.st_size, status.st_ino, *times, status.st_mode, *owners


def names_in(folder: str) -> tuple[str, ...]:
    """A folder's names, sorted. A subfolder's name ends in a slash."""
    try:
        with os.scandir(folder) as entries:
            return tuple(sorted(each.name + "/" * each.is_dir() for each in entries))
    except OSError:
        return ()


def target_of(link: str) -> tuple[str, ...]:
    """Where a link leads, or nothing if the path is no link."""
    try:
        return (_readlink(link),)
    except (OSError, ValueError):
        return ()


def absolute(path: str, folder: str) -> str:
    """Links are kept, since they may be pointed elsewhere, except where `..` leads out of one."""
    head, parent, tail = os.path.join(folder, path, "").rpartition(f"{os.sep}..{os.sep}")
    return os.path.normpath(os.path.realpath(head + parent) + os.sep + tail if parent else tail)


def relative(path: str, folder: str) -> str:
    try:
        return os.path.relpath(path, folder)
    except ValueError:  # On another drive.
        return path


def accessed(action: Action, path: str, folder: str) -> Access:
    """`folder` is what a relative path starts from."""
    full = absolute(path, folder)
    signature, names = signature_of(full), target_of(full) if action == "follow" else ()
    if action == "list":
        is_known = is_settled(signature[4], time.time_ns())
        names = _names_while(full, signature) if is_known else names_in(full)
    return Access(action, full, "" if os.path.isabs(path) else folder, signature, names)


@lru_cache(maxsize=16)
def _names_while(folder: str, _signature: Signature) -> tuple[str, ...]:
    """Each of a target's branches may list the same large folder."""
    return names_in(folder)


def opened(path: str, folder: str, flags: int) -> Access:
    """The access that an `open` with these flags is about to make."""
    access = accessed("probe", path, folder)
    kind = access.signature[0]
    is_created = kind == "absent" and flags & os.O_CREAT
    is_opened = kind == "file" and not flags & (os.O_EXCL | getattr(os, "O_PATH", 0))
    if not (is_created or is_opened):
        return access
    if flags & os.O_APPEND:
        return access._replace(action="read-append" if flags & os.O_RDWR else "append")
    if is_created or flags & os.O_TRUNC:
        return access._replace(action="write")
    return access._replace(action="update" if flags & (os.O_RDWR | os.O_WRONLY) else "read")
