"""Two things that POSIX does for a store and its inputs, and that Windows needs help with."""

import os
import sys
import time
from contextlib import suppress

_READERS_SECONDS = 10


def changed_ns(path: str, status: os.stat_result) -> int:
    """When it last changed. A copy over it can set its mtime back, but not this."""
    if sys.platform == "win32":  # There `st_ctime` is when the file was made.
        from callq import _win32

        with suppress(OSError):
            return _win32.change_time_ns(path) or status.st_mtime_ns
        return status.st_mtime_ns
    return status.st_ctime_ns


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
