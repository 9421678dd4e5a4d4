"""When a path last changed, and replacing a file, in ways that hold on Windows too."""

import os
import sys
import time
from contextlib import suppress

_READERS_SECONDS = 10
_SETTLED_NS = 50_000_000
_SETTLED_IN_WHOLE_SECONDS_NS = 2_000_000_000


def changed_ns(path: str, status: os.stat_result) -> int:
    """When the path last changed. Copying over a file can set its mtime back, but not this time."""
    if sys.platform == "win32":  # There `st_ctime` is when the file was made.
        from callq import _win32

        with suppress(OSError):
            return _win32.change_time_ns(path) or status.st_mtime_ns
        return status.st_mtime_ns
    return status.st_ctime_ns


def is_settled(changed: int, now: int) -> bool:
    """A path that has only just changed could change again without its timestamps moving."""
    return now - changed > (_SETTLED_NS if changed % 10**9 else _SETTLED_IN_WHOLE_SECONDS_NS)


def last_changed_ns(path: str) -> int:
    """0 if there is no such file."""
    try:
        return changed_ns(path, os.stat(path))
    except OSError:
        return 0


def replace(source: str | os.PathLike[str], destination: str | os.PathLike[str]) -> None:
    """Windows refuses while anyone has either file open, as a reader or a virus scanner may."""
    deadline = time.monotonic() + _READERS_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(0.01)
    return os.replace(source, destination)
