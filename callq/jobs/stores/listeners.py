"""The threads that bring a remote store's notices to this process's watchers.

Each watched subject of a queue has one thread, which waits on a connection of its own. The thread
outlasts its last watcher by a while, since another watcher usually follows soon.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing

from callq.jobs.errors import StoreError, StoreUnavailable
from callq.jobs.stores.connection import StoreConnection
from callq.jobs.stores.notices import Subject, Watcher, Watchers

_LINGER = 10
_RETRY = 0.25


class Listeners:
    def __init__(self, connect: Callable[[], StoreConnection]) -> None:
        self._connect = connect
        self._watchers = Watchers()
        self._lock = threading.RLock()
        self._running: dict[tuple[str, Subject], tuple[threading.Thread, StoreConnection]] = {}
        self._closed = threading.Event()
        self._has_warned = False

    def add(self, watcher: Watcher) -> None:
        key = watcher.queue, watcher.subject
        with self._lock:
            self._watchers.add(watcher)
            if key not in self._running and not self._closed.is_set():
                connection = self._connect()
                thread = threading.Thread(
                    target=self._listen, args=(connection, *key), name="callq-notices", daemon=True
                )
                thread.start()
                self._running[key] = thread, connection

    def discard(self, watcher: Watcher) -> None:
        self._watchers.discard(watcher)

    def close(self) -> None:
        """End the threads, and wake every watcher."""
        with self._lock:
            self._closed.set()
            running, self._running = self._running, {}
        deadline = time.monotonic() + 1  # A thread that is still connecting ends by itself.
        for key, (thread, connection) in running.items():
            self._watchers.notify(*key, None)
            # The garbage collector may call `close` on a listener's thread.
            is_own = thread is threading.current_thread()
            while not is_own and thread.is_alive() and time.monotonic() < deadline:
                connection.abort()
                thread.join(0.01)

    def _listen(self, connection: StoreConnection, queue: str, subject: Subject) -> None:
        cursor, watched_at = "", time.monotonic()
        with closing(connection):
            while not self._closed.is_set():
                cursor = self._forward_notices(connection, queue, subject, cursor)
                with self._lock:
                    if self._watchers.of(queue, subject):
                        watched_at = time.monotonic()
                    elif time.monotonic() - watched_at > _LINGER:
                        self._running.pop((queue, subject), None)
                        return

    def _forward_notices(
        self, connection: StoreConnection, queue: str, subject: Subject, cursor: str
    ) -> str:
        pause = min((watcher.pause for watcher in self._watchers.of(queue, subject)), default=0)
        try:
            cursor, names = connection.listen(queue, subject, cursor)
        except StoreError as error:
            # The watchers are woken to ask the store, so each meets the outage with its own
            # timeout.
            connection.close()
            self._warn_once(error)
            cursor, names, pause = "", None, _RETRY
        if names != []:
            self._watchers.notify(queue, subject, names)
            self._closed.wait(pause)
        return cursor

    def _warn_once(self, error: StoreError) -> None:
        if not (isinstance(error, StoreUnavailable) or self._has_warned):
            self._has_warned = True
            logging.getLogger("callq").warning("Polling, since notices are refused: %s", error)
