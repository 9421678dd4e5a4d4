"""What a result may take from a path, apart from its contents, size and time.

No trait counts unless the code asks for it, since most differ in a copy of the project. A system
call shows which permission it tests, but not which fields of a `stat` get used, so the names in the
task's code have to tell.
"""

import os
import stat
from collections.abc import Callable

# For each trait: the names in code that ask for it, and how to read it.
_TRAITS: dict[str, tuple[str, Callable[[str], object]]] = {
    "read permission": ("", lambda path: os.access(path, os.R_OK)),
    "write permission": ("", lambda path: os.access(path, os.W_OK)),
    "execute permission": ("", lambda path: os.access(path, os.X_OK)),
    "mode": ("st_mode ST_MODE copymode copystat", lambda path: stat.filemode(_of(path, "mode")[0])),
    "owner": ("st_uid st_gid ST_UID ST_GID owner group", lambda path: _of(path, "uid", "gid")),
    "type": ("islink is_symlink S_ISLNK lexists", os.path.islink),
    "extended attributes": ("getxattr listxattr", lambda path: _extended_attributes(path)),
    # The time of the last change of status moves with the count of links and of blocks too.
    "inode": (
        "st_ino inode samefile samestat st_nlink st_blocks st_ctime st_ctime_ns getctime",
        lambda path: _of(path, "ino", "ctime_ns"),
    ),
    "access time": ("st_atime st_atime_ns getatime", lambda path: _of(path, "atime_ns")),
}
_ASKED_BY = {name: trait for trait, (names, _) in _TRAITS.items() for name in names.split()}

ASKS_TIME = frozenset(
    {"getmtime", "st_mtime", "st_mtime_ns", "ST_MTIME", "st_birthtime"}
    | {"cmp", "cmpfiles", "dircmp"}
)
"""With one of these, the time counts even for a folder, or for a file that is read as well."""
ALL = frozenset(_TRAITS)
SHOWN_BY_COMMANDS = frozenset({"mode", "owner"})
"""What a command such as `ls -l` may take from a path that it does not read."""
MOVED_BY_USE = frozenset({"inode", "access time"})
"""The traits of a folder that change with whatever is done in it."""


def named_in(names: set[str]) -> frozenset[str]:
    return frozenset(_ASKED_BY[name] for name in _ASKED_BY.keys() & names)


def tested_by(mode: int) -> tuple[str, ...]:
    """What `os.access` tests when it is given this mode."""
    bits = {"read": os.R_OK, "write": os.W_OK, "execute": os.X_OK}
    return tuple(f"{name} permission" for name, bit in bits.items() if mode & bit)


def current(trait: str, path: str) -> str:
    try:
        return str(_TRAITS[trait][1](path))
    except OSError:
        return "unreadable"


def _of(path: str, *fields: str) -> list[int]:
    status = os.stat(path)
    return [getattr(status, f"st_{field}") for field in fields]


def _extended_attributes(path: str) -> list[tuple[str, bytes]]:
    names = os.listxattr(path) if hasattr(os, "listxattr") else []  # Only Linux has them.
    return [(name, os.getxattr(path, name)) for name in sorted(names)]
