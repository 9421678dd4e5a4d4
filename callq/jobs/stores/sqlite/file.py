"""This process's one connection to a SQLite file, which all its queues on that file share.

A fork must close the connection that it inherits before it opens its own. Otherwise SQLite believes
that it has the parent's locks, and can then write to a log that another process has deleted. So the
connection is closed before a fork that Python knows of, and after any other once it is noticed.
"""

import atexit
import errno
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NoReturn, TypeVar

from callq import forks
from callq.jobs.errors import StoreError, StoreFull, StoreLocked
from callq.jobs.stores.notices import Watchers
from callq.jobs.stores.sqlite import schema
from callq.jobs.stores.sqlite.locks import RETRY, LockFile
from callq.jobs.stores.sqlite.space import DiskSpace

T = TypeVar("T")

# A quota or a limit on file size shows as a failed write rather than as SQLITE_FULL.
_NO_ROOM = {"SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE"}
_NO_ROOM_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}

_files: dict[str, "SqliteFile"] = {}
_forking = threading.RLock()


class SqliteFile:
    def __init__(self, path: str) -> None:
        self.watchers = Watchers()
        self._path = path
        self._mutex = threading.RLock()  # Guards every attribute below.
        self._in_use = False
        self._forked_in_use = False
        self._users: set[object] = set()
        self._locks = LockFile(path)
        self._space = DiskSpace(path)
        self._connection: sqlite3.Connection | None = None
        self._data_version: int | None = None

    @classmethod
    def attach(cls, path: str, user: object) -> "SqliteFile":
        forks.notice()
        with _forking:
            file = _files.setdefault(path, cls(path))
        if file._forked_in_use:
            raise StoreError(
                f"cannot use {path}: this process was forked in the middle of a call to it. "
                "Under uWSGI, set lazy-apps, or leave no thread using the queue in the master"
            )
        with file._mutex:
            file._users.add(user)
            file._disconnect()  # The file may have been replaced or upgraded since it was opened.
        return file

    def detach(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            with self._mutex:
                if not self._users:
                    self._locks.kept.clear()
                    self._disconnect()

    def exclusively(self, action: Callable[[], T]) -> T:
        """Run `action` under the store's lock. Raises StoreLocked if its holder has stalled."""
        while True:
            with self._mutex:
                if self._in_use:
                    raise StoreError(
                        "a signal handler used the queue in the middle of another call"
                    )
                try:
                    self._in_use = True
                    if self._locks.try_acquire():
                        return action()
                except (sqlite3.Error, OSError) as error:
                    self._raise_explained(error)
                finally:
                    self._in_use = False
                    self._locks.release()
            # The mutex is free here, since other threads have their own timeouts.
            time.sleep(RETRY)

    def keep_alive(self, token: str) -> None:
        with self._mutex:
            try:
                self._locks.keep_alive(token)
            except OSError as error:
                self._raise_explained(error)

    def drop(self, token: str) -> None:
        forks.notice()  # A fork calls this when it frees a subscription that it inherited.
        with self._mutex:
            self._locks.drop(token)

    # The next four are for use inside `exclusively`.

    def is_kept_alive(self, token: str) -> bool:
        return self._locks.is_kept_alive(token)

    def transact(self, action: Callable[[sqlite3.Connection], T], adds_data: bool) -> T:
        try:
            connection = self._connect()
            changes = connection.total_changes
            try:
                connection.execute("BEGIN IMMEDIATE")
                reply = action(connection)
                if has_written := connection.total_changes != changes:
                    self._space.allocate(connection, adds_data)
                connection.execute("COMMIT")
            except BaseException:
                connection.rollback()
                raise
        except (sqlite3.Error, OSError) as error:
            self._raise_explained(error)
        if has_written:
            with suppress(sqlite3.Error):  # The commit stands, and the next one tries again.
                self._space.shrink(connection)
        return reply

    def make_room(self, adds_data: bool) -> Iterator[None]:
        """Free disk space in steps, and yield after each so that a transaction can try again."""
        self._try_step(self._space.reuse_log)
        yield
        if not adds_data:
            self._space.release_reserve()
            yield
        # Without the reserve, the log's space is all that is left for draining.
        if not adds_data or self._space.has_reserve():
            self._try_step(self._space.truncate_log)
            yield
        if self._space.has_reserve():  # A large write that failed has filled the disk with log.
            self._try_step(self._space.truncate_log)

    def has_changed_elsewhere(self) -> bool:
        """Whether another process may have written since this was last asked."""
        version = self._connect().execute("PRAGMA data_version").fetchone()[0]
        earlier, self._data_version = self._data_version, version
        return bool(version != earlier)

    def _try_step(self, step: Callable[[sqlite3.Connection], None]) -> None:
        if self._connection:
            with suppress(sqlite3.Error):  # The transaction's next try reports the error.
                step(self._connection)

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection, self._data_version = schema.connect(self._path), None
            self._space.restore_reserve()
        return self._connection

    def _disconnect(self) -> None:
        if self._in_use:  # A signal handler has interrupted a call that is using it.
            return
        if connection := self._connection:
            self._connection = None
            with suppress(StoreError):
                self.exclusively(lambda: self._close(connection))
            # If a suspended process has the lock, closing without it is still safe: it checkpoints
            # only if SQLite's own locks show that no other connection is open.
            connection.close()
        self._space.close()
        self._locks.close_unless_keeping()

    def _disown(self) -> None:
        """In a fork: the users, tokens and connection are the parent's, and a lock may be held."""
        self._mutex, self.watchers = threading.RLock(), Watchers()
        self._users.clear()
        self._locks.kept.clear()
        self._forked_in_use = self._in_use  # If so, SQLite is stuck in the middle of a call.
        if self._connection and not self._in_use:
            _close_inherited(self._connection, self._path)
            self._connection = None
            self._space.close()

    def _close(self, connection: sqlite3.Connection) -> None:
        connection.close()
        self._space.restore_reserve()  # Claim the log's space before another program does.

    def _raise_explained(self, error: sqlite3.Error | OSError) -> NoReturn:
        if isinstance(error, StoreError):  # Some are OSErrors too.
            raise error
        name = getattr(error, "sqlite_errorname", "")
        if name in _NO_ROOM or getattr(error, "errno", None) in _NO_ROOM_ERRNOS:
            raise StoreFull(
                f"cannot write to {self._path}: the disk is full or over its quota ({error}). "
                "Jobs that were added before are intact"
            ) from error
        if name.startswith("SQLITE_BUSY"):
            raise StoreLocked(f"a program other than callq is writing to {self._path}") from error
        raise StoreError(f"cannot use {self._path} as a job store: {error}") from error


def _close_inherited(connection: sqlite3.Connection, path: str) -> None:
    """The last connection to close deletes the log by name, and that may be a newer log by now.

    So a read-only connection, which deletes nothing, is made the last.
    """
    with ExitStack() as stack:
        with suppress(sqlite3.Error):  # SQLite leaves the log alone if the file has been removed.
            reader = sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True, timeout=0)
            stack.enter_context(closing(reader)).execute("PRAGMA user_version")
        connection.close()


def _before_fork() -> None:
    forks.notice()
    _forking.acquire()
    for file in _files.values():
        file._mutex.acquire()
    for file in _files.values():
        file._disconnect()


def _after_fork_in_parent() -> None:
    for file in _files.values():
        file._mutex.release()
    _forking.release()


def _disown_all() -> None:
    global _forking
    _forking = threading.RLock()
    for file in _files.values():
        file._disown()


forks.on_fork(_disown_all)
atexit.register(forks.notice)  # Python would otherwise close an inherited connection as it exits.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent)
