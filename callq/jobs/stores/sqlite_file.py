"""This process's one connection to a SQLite file, and its locks on the file beside it.

Byte 0 of `PATH-lock` is held for every transaction, open and close, and so for every checkpoint:
before 3.51.3, a checkpoint that races a write from another connection can lose commits.
Each other byte is a token, held by the process that shows life for it. These are POSIX record
locks: they end with the process, forks do not inherit them, and closing any descriptor of the
file drops them all, which is why a process has only one.
"""

import errno
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from callq.jobs.errors import StoreError, StoreFull
from callq.jobs.operations import NO_TOKEN
from callq.jobs.stores import sqlite_schema

T = TypeVar("T")

# A quota or a limit on file size shows as a failed write rather than as SQLITE_FULL.
_NO_ROOM = {"SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", errno.ENOSPC, errno.EDQUOT}

_files: dict[str, "SqliteFile"] = {}
_forking = threading.RLock()


class SqliteFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self._mutex = threading.RLock()
        self._users: set[object] = set()
        self._kept: set[str] = set()
        self._connection: sqlite3.Connection | None = None
        self._descriptor: int | None = None

    @classmethod
    def attach(cls, path: str, user: object) -> "SqliteFile":
        with _forking:
            file = _files.setdefault(path, cls(path))
        with file._mutex:
            file._users.add(user)
            file._disconnect()  # The file may have been replaced or upgraded since it was opened.
        return file

    def detach(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            with self._mutex:
                if not self._users:
                    self._kept.clear()
                    self._disconnect()

    def transact(self, action: Callable[[sqlite3.Connection], T]) -> T:
        with self._mutex:
            if self._connection and self._connection.in_transaction:
                raise StoreError("a signal handler used the queue in the middle of another call")
            try:
                return self._exclusively(lambda: self._commit(action))
            except (sqlite3.Error, OSError) as error:
                raise self._explain(error) from error

    def keep(self, token: str) -> None:
        with self._mutex:
            self._lock_byte(fcntl.LOCK_SH, int(token, 16))
            self._kept.add(token)

    def drop(self, token: str) -> None:
        with self._mutex:
            if token in self._kept:
                self._kept.remove(token)
                self._lock_byte(fcntl.LOCK_UN, int(token, 16))

    def is_kept(self, token: str) -> bool:
        """Whether any process shows life for `token`. Call it inside a transaction."""
        if token in self._kept or token == NO_TOKEN:  # A process never conflicts with itself.
            return token != NO_TOKEN
        try:
            self._lock_byte(fcntl.LOCK_EX | fcntl.LOCK_NB, int(token, 16))
        except (BlockingIOError, PermissionError):
            return True
        self._lock_byte(fcntl.LOCK_UN, int(token, 16))
        return False

    def _commit(self, action: Callable[[sqlite3.Connection], T]) -> T:
        connection = self._connection = self._connection or sqlite_schema.connect(self._path)
        try:
            connection.execute("BEGIN IMMEDIATE")
            reply = action(connection)
            connection.execute("COMMIT")
        except BaseException:
            connection.rollback()
            raise
        return reply

    def _exclusively(self, action: Callable[[], T]) -> T:
        try:
            self._lock_byte(fcntl.LOCK_EX, 0)
            return action()
        finally:
            if self._descriptor is not None:
                self._lock_byte(fcntl.LOCK_UN, 0)

    def _lock_byte(self, command: int, offset: int) -> None:
        if self._descriptor is None:
            if os.path.isdir(self._path):
                raise IsADirectoryError("it is a folder; name a file in it")
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self._descriptor = os.open(f"{self._path}-lock", os.O_RDWR | os.O_CREAT, 0o666)
        while True:
            try:
                fcntl.lockf(self._descriptor, command, 1, offset)
                return
            except OSError as error:
                # The kernel knows no threads, so two processes on two files can look deadlocked.
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(0.001)

    def _disconnect(self) -> None:
        if connection := self._connection:
            self._connection = None
            self._exclusively(connection.close)
        if self._descriptor is not None and not self._kept:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)

    def _explain(self, error: sqlite3.Error | OSError) -> StoreError:
        code = error.errno if isinstance(error, OSError) else getattr(error, "sqlite_errorname", "")
        if code in _NO_ROOM:
            return StoreFull(
                f"cannot write to {self._path}: the disk is full or over its quota ({error}). "
                "Jobs that were added before are intact"
            )
        return StoreError(f"cannot use {self._path} as a job store: {error}")


def _before_fork() -> None:
    # A child that inherits a connection believes that it has the parent's locks, even on a
    # connection of its own, and can then write to a log that another process has deleted.
    _forking.acquire()
    for file in _files.values():
        file._mutex.acquire()
    for file in _files.values():
        file._disconnect()


def _after_fork() -> None:
    for file in _files.values():
        file._mutex.release()
    _forking.release()


def _after_fork_in_child() -> None:
    for file in _files.values():
        file._kept.clear()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
