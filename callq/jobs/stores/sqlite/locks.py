"""This process's locks on `PATH-lock`, the file beside a store.

Byte 0 is the store's lock. It is held for every transaction, open and close, and so for every
checkpoint: before SQLite 3.51.3, a checkpoint that races a write from another connection can lose
commits. Byte 1 is held by the processes that wait for byte 0. Each other byte is a token, held by
the process that keeps it alive.

A wait for such a lock cannot be given a timeout, so waiters keep trying instead, and a busy holder
makes way for them now and then.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from callq.jobs.errors import StoreLocked
from callq.jobs.rules import NO_TOKEN
from callq.jobs.stores.sqlite.byte_locks import ByteLocks

RETRY = 0.001
# A holder that writes nothing for this long is taken to be suspended. One that the kernel shows to
# be running, or waiting for its disk, gets longer.
STALL = 0.75
_STALL_IF_BUSY = 10

_STORE, _WAITING = 0, 1
_YIELD_INTERVAL = 0.02  # How often a busy process makes way, and a waiter checks on the holder.


class LockFile:
    """The lock file's descriptor and the tokens locked in it. Not thread-safe."""

    def __init__(self, path: str) -> None:
        self.kept: set[str] = set()
        self._path = path
        self._bytes: ByteLocks | None = None
        self._next_yield_at = 0.0
        # While waiting: the holder and the files' times as last seen, and when they last changed.
        self._blocked: tuple[object, float] | None = None

    def try_acquire(self) -> bool:
        """Try to take the store's lock. Raises StoreLocked if its holder has stalled."""
        now = time.monotonic()
        if now > self._next_yield_at:
            self._next_yield_at = now + _YIELD_INTERVAL
            if self._blocked:
                self._refuse_if_stalled(*self._blocked)
            elif self._is_held_elsewhere(_WAITING):
                time.sleep(2 * RETRY)
        if not self._open().try_lock(_STORE, exclusive=True):
            if not self._blocked:
                self._blocked = None, now
                self._open().try_lock(_WAITING, exclusive=False)
            return False
        if self._blocked:
            self._blocked, self._next_yield_at = None, now + _YIELD_INTERVAL
            self._open().unlock(_WAITING)
        return True

    def release(self) -> None:
        if self._bytes is not None:
            self._bytes.unlock(_STORE)

    def keep_alive(self, token: str) -> None:
        if token not in self.kept:
            self._open().share(int(token, 16))
            self.kept.add(token)

    def drop(self, token: str) -> None:
        if token in self.kept:
            self.kept.remove(token)
            self._open().unlock(int(token, 16))

    def is_kept_alive(self, token: str) -> bool:
        """Whether any process keeps `token` alive."""
        return token in self.kept or (token != NO_TOKEN and self._is_held_elsewhere(int(token, 16)))

    def close_unless_keeping(self) -> None:
        if self._bytes is not None and not self.kept:
            locks, self._bytes = self._bytes, None
            os.close(locks.descriptor)

    def _refuse_if_stalled(self, last_seen: object, since: float) -> None:
        holder = self._open().holder(_STORE)
        seen = holder, _last_written(self._path), _last_written(f"{self._path}-wal")
        if holder is None or seen != last_seen:
            self._blocked = seen, time.monotonic()
        elif _has_stalled(holder, time.monotonic() - since):
            self._open().unlock(_WAITING)
            who = f"process {holder}" if holder > 0 else "another process"
            raise StoreLocked(
                f"{who} holds the lock of {self._path} and is not working. If it is suspended, "
                "as by Ctrl-Z or a debugger, let it go on or end it"
            )

    def _is_held_elsewhere(self, offset: int) -> bool:
        return self._open().holder(offset) is not None

    def _open(self) -> ByteLocks:
        if self._bytes is None:
            if os.path.isdir(self._path):
                raise IsADirectoryError("it is a folder; name a file in it")
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self._bytes = ByteLocks(os.open(f"{self._path}-lock", os.O_RDWR | os.O_CREAT, 0o666))
        return self._bytes


def _has_stalled(pid: int, silence: float) -> bool:
    if STALL < silence < _STALL_IF_BUSY:
        with suppress(OSError):  # Only Linux has /proc.
            threads = Path(f"/proc/{pid}/task").glob("*/stat")
            states = {stat.read_bytes().rpartition(b")")[2].split()[0] for stat in threads}
            return states.isdisjoint([b"R", b"D"])
    return silence > STALL


def _last_written(path: str) -> int | None:
    with suppress(FileNotFoundError):
        return os.stat(path).st_mtime_ns
    return None
