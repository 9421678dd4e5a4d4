"""How a store uses its disk, so that a full one can be drained and an emptied one shrinks.

Even deleting needs room, in SQLite's log. Three things provide it:

- The main file is grown before the commit that needs it, not at the checkpoint after. So a
  checkpoint never fails, and the log can always be used again from its start.
- `PATH-reserve` holds some room back. Whatever adds a user's data may grow the main file only while
  that is in place. Anything else may use it up.
- When a file is mostly empty, it is rebuilt at its new size.

Call everything here under the store's lock.
"""

import math
import os
import sqlite3
import sys
from contextlib import suppress

_STEP = 1 << 16
_MEGABYTE = 1_000_000
_LEAST_FREED = 2 * _MEGABYTE
# A rebuild copies what is left, in memory and under the lock.
_LARGEST_REBUILT = 64 * _MEGABYTE


class DiskSpace:
    def __init__(self, path: str) -> None:
        self._path = path
        self._reserve = f"{path}-reserve"
        self._descriptor: int | None = None
        self._page_size = 0
        self._last_needed = 0
        self._rebuild_below: float = _LARGEST_REBUILT

    def allocate(self, connection: sqlite3.Connection, adds_data: bool) -> None:
        """Before a commit, claim the room that it needs. Raises OSError if there is none."""
        if self._descriptor is None:
            self._page_size = _pragma(connection, "page_size")
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        needed = _pragma(connection, "page_count") * self._page_size
        allocated = os.fstat(self._descriptor).st_size
        if adds_data and needed > min(self._last_needed, allocated):
            self._fill_reserve(needed)
        if needed > allocated:  # SQLite ignores what lies past its last page.
            _extend(self._descriptor, math.ceil(needed / _STEP) * _STEP)
        self._last_needed = needed

    def shrink(self, connection: sqlite3.Connection) -> None:
        """After that commit, give room back if most of the file is free."""
        if self._last_needed < _LEAST_FREED:
            return
        free = _pragma(connection, "freelist_count") * self._page_size
        used = self._last_needed - free
        if free < _LEAST_FREED or used > min(free / 3, self._rebuild_below):
            return
        self.truncate_log(connection)
        self.release_reserve()  # The copy goes through the log.
        try:
            connection.execute("VACUUM")
            self._rebuild_below = _LARGEST_REBUILT
        except sqlite3.OperationalError:  # There is no room for it yet.
            self._rebuild_below = max(used / 2, _MEGABYTE / 4)
        finally:
            self.truncate_log(connection)
            self.restore_reserve()

    def reuse_log(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA wal_checkpoint(RESTART)")

    def truncate_log(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def has_reserve(self) -> bool:
        return _file_size(self._reserve) > 0

    def release_reserve(self) -> None:
        with suppress(FileNotFoundError):
            os.truncate(self._reserve, 0)

    def restore_reserve(self) -> None:
        with suppress(OSError):
            self._fill_reserve(os.path.getsize(self._path))

    def close(self) -> None:
        """Only after the connection: closing any descriptor of the file drops SQLite's locks."""
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)

    def _fill_reserve(self, store_size: int) -> None:
        # Deleting a payload logs a list of its pages, which is under a hundredth of its size.
        wanted = (1 + store_size // (100 * _MEGABYTE)) * _MEGABYTE
        if _file_size(self._reserve) != wanted:
            with open(self._reserve, "ab", buffering=0) as reserve:
                _extend(reserve.fileno(), wanted)
                reserve.truncate(wanted)


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


def _file_size(path: str) -> int:
    with suppress(FileNotFoundError):
        return os.path.getsize(path)
    return 0


def _extend(descriptor: int, size: int) -> None:
    """Append zeros, all or none. macOS has no posix_fallocate."""
    start = end = os.fstat(descriptor).st_size
    if sys.platform == "win32":  # There no write can pass the bytes that SQLite locks, at 1 GiB.
        from callq import _win32

        _win32.set_size(descriptor, max(start, size))
        return
    try:
        while end < size:
            end += os.write(descriptor, bytes(min(size - end, _MEGABYTE)))
    except OSError:
        os.ftruncate(descriptor, start)
        raise
