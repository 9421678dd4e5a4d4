"""This process's locks on `PATH-lock`, the file beside a store.

Byte 0 is the store's lock. It is held for every transaction, open and close, and so for every
checkpoint: before 3.51.3, a checkpoint that races a write from another connection can lose commits.
Byte 1 is held by those who wait for byte 0. Each other byte is a token, held by the process that
shows life for it.

These are POSIX record locks: they end with the process, forks do not inherit them, and closing any
descriptor of the file drops them all, which is why a process has only one. A wait for one cannot
be given a timeout, so waiters keep trying instead, and a busy holder makes way for them now and
then.
"""

import fcntl
import os
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

from callq.jobs.errors import StoreLocked
from callq.jobs.rules import NO_TOKEN

RETRY = 0.001
# A holder that writes nothing for this long is taken to be suspended. One that the kernel shows to
# be running, or waiting for its disk, gets longer.
STALL = 0.75
_STALL_IF_BUSY = 10

_STORE, _WAITING = 0, 1
_TURN = 0.02  # how often a busy process makes way, and a waiting one checks on the holder

# `struct flock`, as Linux and as the BSDs lay it out.
_FLOCK, _FIELDS = (
    (struct.Struct("hhqqi4x"), ["type", "whence", "start", "length", "pid"])
    if sys.platform == "linux"
    else (struct.Struct("qqihh"), ["start", "length", "pid", "type", "whence"])
)


class LockFile:
    """For one thread at a time."""

    def __init__(self, path: str) -> None:
        self.kept: set[str] = set()
        self._path = path
        self._descriptor: int | None = None
        self._turn_ends = 0.0
        self._blocked: tuple[object, float] | None = None  # what was last seen, and since when

    def try_acquire(self) -> bool:
        """Raises StoreLocked in place of False, once the holder has stalled."""
        now = time.monotonic()
        if now > self._turn_ends:
            self._turn_ends = now + _TURN
            if self._blocked:
                self._refuse_if_stalled(*self._blocked)
            elif self._is_held_elsewhere(_WAITING):
                time.sleep(2 * RETRY)
        if not self._try(fcntl.LOCK_EX, _STORE):
            if not self._blocked:
                self._blocked = None, now
                self._try(fcntl.LOCK_SH, _WAITING)
            return False
        if self._blocked:
            self._blocked, self._turn_ends = None, now + _TURN
            self._unlock(_WAITING)
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            self._unlock(_STORE)

    def keep(self, token: str) -> None:
        fcntl.lockf(self._open(), fcntl.LOCK_SH, 1, int(token, 16))
        self.kept.add(token)

    def drop(self, token: str) -> None:
        if token in self.kept:
            self.kept.remove(token)
            self._unlock(int(token, 16))

    def is_kept(self, token: str) -> bool:
        """Whether any process shows life for `token`."""
        return token in self.kept or (token != NO_TOKEN and self._is_held_elsewhere(int(token, 16)))

    def close_unless_keeping(self) -> None:
        if self._descriptor is not None and not self.kept:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)

    def _refuse_if_stalled(self, last_seen: object, since: float) -> None:
        holder = self._holder(_STORE)
        seen = holder, _last_written(self._path), _last_written(f"{self._path}-wal")
        if holder is None or seen != last_seen:
            self._blocked = seen, time.monotonic()
        elif _has_stalled(holder, time.monotonic() - since):
            self._unlock(_WAITING)
            # The kernel gives no pid for a process in another container.
            who = f"process {holder}" if holder > 0 else "another process"
            raise StoreLocked(
                f"{who} holds the lock of {self._path} and is not working. If it is suspended, "
                "as by Ctrl-Z or a debugger, let it go on or end it"
            )

    def _is_held_elsewhere(self, offset: int) -> bool:
        return self._holder(offset) is not None

    def _holder(self, offset: int) -> int | None:
        """The pid of another process that holds this byte."""
        asked = {"type": fcntl.F_WRLCK, "start": offset, "length": 1}
        query = _FLOCK.pack(*(asked.get(field, 0) for field in _FIELDS))
        reply = _FLOCK.unpack(fcntl.fcntl(self._open(), fcntl.F_GETLK, query))
        found: dict[str, int] = dict(zip(_FIELDS, reply, strict=True))
        return None if found["type"] == fcntl.F_UNLCK else found["pid"]

    def _try(self, command: int, offset: int) -> bool:
        descriptor = self._open()
        try:
            fcntl.lockf(descriptor, command | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, offset: int) -> None:
        fcntl.lockf(self._open(), fcntl.LOCK_UN, 1, offset)

    def _open(self) -> int:
        if self._descriptor is None:
            if os.path.isdir(self._path):
                raise IsADirectoryError("it is a folder; name a file in it")
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self._descriptor = os.open(f"{self._path}-lock", os.O_RDWR | os.O_CREAT, 0o666)
        return self._descriptor


def _has_stalled(pid: int, silence: float) -> bool:
    if STALL < silence < _STALL_IF_BUSY:
        with suppress(OSError):  # Only Linux tells.
            threads = Path(f"/proc/{pid}/task").glob("*/stat")
            states = {stat.read_bytes().rpartition(b")")[2].split()[0] for stat in threads}
            return states.isdisjoint([b"R", b"D"])
    return silence > STALL


def _last_written(path: str) -> int | None:
    with suppress(FileNotFoundError):
        return os.stat(path).st_mtime_ns
    return None
