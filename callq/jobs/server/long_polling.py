"""The store's notices, kept for clients that fetch them by long polling.

The server watches each subject of a queue once, however many clients do, and numbers the notices.
A client's cursor is the number that it has reached.
"""

import asyncio
import itertools
import secrets
import time
from collections import deque
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from callq.jobs.operations import NoJob
from callq.jobs.rules import FOREVER, NOTICES_KEPT
from callq.jobs.stores import JobStore
from callq.jobs.stores.notices import Names, Subject, Watcher

T = TypeVar("T")

_UNUSED_LOG_LIFETIME = 60  # Seconds; longer than any long poll.
_WAVE_SECONDS = 0.005


class NoticeLog:
    """The latest notices of one subject of one queue."""

    def __init__(self, queue: str, subject: Subject) -> None:
        loop = asyncio.get_running_loop()

        def notify(names: Names) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._add, names)

        self.watcher = Watcher(queue, subject, notify)
        self.used_at = time.monotonic()
        self._id = secrets.token_hex(8)  # A cursor from before a restart must not match.
        self._count = 0
        self._names: deque[str] = deque(maxlen=NOTICES_KEPT)
        self._changed = asyncio.Event()

    @property
    def cursor(self) -> str:
        return f"{self._id}-{self._count}"

    async def wait(self, cursor: str, timeout: float) -> tuple[str, Names]:
        """Return the next cursor and the names notified after `cursor`. Waits if there are none."""
        self.used_at = time.monotonic()
        if cursor == self.cursor:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._changed.wait()
        return self.cursor, self._since(cursor)

    def _since(self, cursor: str) -> Names:
        log, _, count = cursor.partition("-")
        missed = self._count - int(count) if log == self._id and count.isdecimal() else -1
        if not 0 <= missed <= len(self._names):
            return None
        names = list(itertools.islice(reversed(self._names), missed))[::-1]
        return names if all(names) else None

    def _add(self, names: Names) -> None:
        names = names or [""]
        self._names.extend(names)
        self._count += len(names)
        self._changed.set()
        self._changed = asyncio.Event()


class JobNoticeLog(NoticeLog):
    """Wakes only as many consumers as it takes to empty the queue.

    Consumers are woken in waves that double in size. Once a take finds the queue empty, the rest
    sleep on, and this log keeps the timer for the next delay or lease on their behalf.
    """

    def __init__(self, queue: str) -> None:
        super().__init__(queue, "jobs")
        self._woken = 0
        self._empty_at = ""
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, cursor: str, timeout: float) -> tuple[str, Names]:
        deadline = time.monotonic() + timeout
        while cursor.startswith(self._id):
            cursor, names = await super().wait(cursor, deadline - time.monotonic())
            if names == []:
                return cursor, names
            wave, self._woken = self._woken.bit_length(), self._woken + 1
            if wave:
                await asyncio.sleep(wave * _WAVE_SECONDS)
            if self._empty_at != (cursor := self.cursor):
                break
        self.used_at = time.monotonic()
        return self.cursor, None

    def found_empty(self, cursor: str, seconds: float) -> None:
        """A take that began at `cursor` found no job, and no delay or lease ends for `seconds`."""
        self._empty_at = cursor
        if self._timer:
            self._timer.cancel()
        if seconds < FOREVER:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._add, None)

    def _add(self, names: Names) -> None:
        self._woken = 0
        super()._add(names)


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
            log = JobNoticeLog(queue) if subject == "jobs" else NoticeLog(queue, subject)
            self._logs[queue, subject] = log
            self._store.watch(log.watcher)
        return log

    async def observe(self, queue: str, take: Awaitable[T]) -> T:
        """Await a take, and tell the queue's log if it finds nothing."""
        log = self._logs.get((queue, "jobs"))
        cursor, reply = log.cursor if log else "", await take
        if isinstance(log, JobNoticeLog) and isinstance(reply, NoJob):
            log.found_empty(cursor, min(reply))
        return reply

    def drop_unused(self) -> None:
        used_by = time.monotonic() - _UNUSED_LOG_LIFETIME
        for key in [key for key, log in self._logs.items() if log.used_at < used_by]:
            self._store.unwatch(self._logs.pop(key).watcher)

    def close(self) -> None:
        while self._logs:
            self._store.unwatch(self._logs.popitem()[1].watcher)
