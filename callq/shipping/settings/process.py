"""The state of the caller's process as a queue is made. Calls carry what differs from that."""

import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple


class ProcessState(NamedTuple):
    folder: str | None  # None if it has been deleted
    identity: tuple[int, int] | None  # the folder's device and inode
    variables: dict[str, str]
    argv: list[str]
    recursion_limit: int
    umask: int | None

    @classmethod
    def now(cls) -> "ProcessState":
        where = current_folder(), current_identity()
        return cls(*where, current_variables(), *current_interpreter(), _umask())

    def unchanged(self) -> tuple[Any, ...]:
        """The state in the form that a call gives it, when nothing has changed."""
        return self.folder, self.identity, {}, [], self.argv, self.recursion_limit


def _umask() -> int | None:
    """None except on Linux. Elsewhere, reading the umask means changing it for all threads."""
    with suppress(OSError, IndexError), open("/proc/self/status", "rb") as status:
        return int(status.read().split(b"\nUmask:")[1].split()[0], 8)
    return None


def current_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def current_interpreter() -> tuple[list[str], int]:
    return [str(argument) for argument in sys.argv], sys.getrecursionlimit()


def current_identity() -> tuple[int, int] | None:
    try:
        status = os.stat(".")
    except OSError:
        return None
    return status.st_dev, status.st_ino


def current_variables() -> dict[str, str]:
    while True:
        with suppress(KeyError):  # another thread has just deleted one
            return dict(os.environ)


# As they were at `import callq`, which loads this module. A pipeline's workers import a script with
# these, since the script may go on to change them.
FIRST_FOLDER, FIRST_ARGV = current_folder() or "", list(sys.argv)
