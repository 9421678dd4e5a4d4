"""The store's notices, kept for clients that fetch them by long polling.

The server watches each subject of a queue once, however many clients do, and numbers the notices.
A client's cursor is the number that it has reached.
"""

import asyncio
import itertools
import secrets
import time
from collections import deque
from contextlib import suppress

from callq.jobs.rules import NOTICES_KEPT
from callq.jobs.stores import JobStore
from callq.jobs.stores.notices import Named, Subject, Watcher

_KEPT_UNUSED = 60  # longer than any wait


class NoticeLog:
    """The latest notices of one subject of one queue."""

    def __init__(self, queue: str, subject: Subject) -> None:
        loop = asyncio.get_running_loop()

        def notify(named: Named) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._add, named)

        self.watcher = Watcher(queue, subject, notify)
        self.used_at = time.monotonic()
        self._id = secrets.token_hex(8)  # A cursor from before a restart must not match.
        self._count = 0
        self._names: deque[str] = deque(maxlen=NOTICES_KEPT)
        self._changed = asyncio.Event()

    @property
    def cursor(self) -> str:
        return f"{self._id}-{self._count}"

    async def wait(self, cursor: str, timeout: float) -> tuple[str, Named]:
        """Returns the next cursor and what was named after `cursor`, waiting if nothing was."""
        self.used_at = time.monotonic()
        if cursor == self.cursor:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._changed.wait()
        return self.cursor, self._since(cursor)

    def _since(self, cursor: str) -> Named:
        log, _, count = cursor.partition("-")
        missed = self._count - int(count) if log == self._id and count.isdecimal() else -1
        if not 0 <= missed <= len(self._names):
            return None
        names = list(itertools.islice(reversed(self._names), missed))[::-1]
        return names if all(names) else None

    def _add(self, named: Named) -> None:
        self._names.extend(names := named or [""])
        self._count += len(names)
        self._changed.set()
        self._changed = asyncio.Event()


class NoticeBoard:
    """Owns the logs, and the server's watchers on its store."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._logs: dict[tuple[str, Subject], NoticeLog] = {}

    @property
    def is_watching(self) -> bool:
        return bool(self._logs)

    def log(self, queue: str, subject: Subject) -> NoticeLog:
        if (log := self._logs.get((queue, subject))) is None:
            log = self._logs[queue, subject] = NoticeLog(queue, subject)
            self._store.watch(log.watcher)
        return log

    def drop_unused(self) -> None:
        used_by = time.monotonic() - _KEPT_UNUSED
        for key in [key for key, log in self._logs.items() if log.used_at < used_by]:
            self._store.unwatch(self._logs.pop(key).watcher)

    def close(self) -> None:
        while self._logs:
            self._store.unwatch(self._logs.popitem()[1].watcher)
