"""The store, as the server's handlers see it.

Operations run on one thread, in order of arrival. A backlog on that thread neither costs a live
consumer its job nor gives a dead one more time:

- A renewal is noted and answered at once, and written before the next operation.
- Each operation judges leases as of its own arrival.

Leases are extended only after an outage, when the server was down or suspended.
"""

import asyncio
import dataclasses
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Self, TypeVar

from callq.jobs.errors import StoreError, StoreFull, StoreLocked
from callq.jobs.operations import ExtendLeases, ListQueues, Operation, Renew, Reply
from callq.jobs.rules import FOREVER
from callq.jobs.server.long_polling import NoticeBoard
from callq.jobs.stores import Receipt, StoreAddress, open_store

T = TypeVar("T")

# Seconds to wait for the store on behalf of zaku's client, which never retries.
_STORE_TIMEOUT = 10
_TICK = 0.1
_SHORTEST_OUTAGE = 1.0


class Gateway:
    def __init__(self, address: StoreAddress) -> None:
        self.address = address
        # `run` waits for a SQLite file's lock on the event loop, so no other request is held up.
        patience = 0 if address.kind == "sqlite" else _STORE_TIMEOUT
        self._store = open_store(dataclasses.replace(address, patience=patience))
        self.notices = NoticeBoard(self._store)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="callq-store")
        self._active_at = time.monotonic()
        # Outages and renewals that are not yet written. The event loop adds them, and the store's
        # thread removes them. The time before the server started counts as an outage.
        self._outages: deque[float] = deque([FOREVER])
        self._renewals: dict[tuple[str, str], float] = {}  # Arrival times, by queue and token.

    async def __aenter__(self) -> Self:
        try:
            await self.run(ListQueues())
        except BaseException:
            self._close()
            raise
        self._tasks = [
            asyncio.create_task(each()) for each in (self._detect_outages, self._maintain)
        ]
        return self

    async def __aexit__(self, *details: object) -> None:
        for task in self._tasks:
            task.cancel()
        self.notices.close()
        self._close()

    async def run(
        self,
        operation: Operation[Reply],
        receipt: Receipt | None = None,
        wait_for_lock: bool = True,
    ) -> Reply:
        """Run an operation on the store's thread.

        If a suspended process holds the store's lock, it raises StoreLocked: at once, or with
        `wait_for_lock` after `_STORE_TIMEOUT`.
        """
        arrival = self._mark_active()
        while True:
            try:
                return await self._on_thread(lambda: self._run(operation, receipt, arrival))
            except StoreLocked:
                if not wait_for_lock or time.monotonic() - arrival > _STORE_TIMEOUT:
                    raise
            await asyncio.sleep(_TICK)

    def run_later(self, operation: Operation[None]) -> None:
        """Run an operation without waiting, to clean up after a handler that may be cancelled."""
        self._thread.submit(self._run, operation, None, self._mark_active())

    def renew(self, renewal: Renew) -> None:
        received_at = self._mark_active()
        self._renewals.update({(renewal.queue, token): received_at for token in renewal.tokens})

    def _mark_active(self) -> float:
        """Return the time. A long gap since the last call is recorded as an outage."""
        now = time.monotonic()
        if now - self._active_at > _SHORTEST_OUTAGE:
            self._outages.append(now - self._active_at)
        self._active_at = now
        return now

    async def _detect_outages(self) -> None:
        while True:
            await asyncio.sleep(_SHORTEST_OUTAGE / 4)
            self._mark_active()

    async def _maintain(self) -> None:
        """Write renewals and poll for changes, for processes that use the store directly."""
        while True:
            await asyncio.sleep(_TICK)
            self.notices.drop_unused()
            with suppress(StoreError):  # The next request reports the error.
                if self._outages or self._renewals:
                    await self._on_thread(lambda: self._write_leases(time.monotonic()))
                if self._store.is_polled and self.notices.is_watching:
                    await self._on_thread(self._store.notice_other_processes)

    async def _on_thread(self, action: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(action))

    def _run(self, operation: Operation[Reply], receipt: Receipt | None, arrival: float) -> Reply:
        with suppress(StoreFull):  # This operation may be the one that makes room.
            self._write_leases(arrival)
        return self._store.run(operation, receipt, arrival)

    def _write_leases(self, asked_at: float) -> None:
        while self._outages:
            self._store.run(ExtendLeases(self._outages[0]), asked_at=asked_at)
            self._outages.popleft()
        batches: dict[tuple[str, float], list[str]] = {}
        for (queue, token), received_at in self._renewals.copy().items():
            batches.setdefault((queue, received_at), []).append(token)
        for (queue, received_at), tokens in batches.items():
            # The entries are removed first, so that a renewal that arrives during the write stays.
            # They are put back if the write fails.
            latest = {(queue, token): self._renewals.pop((queue, token)) for token in tokens}
            try:
                age = time.monotonic() - max(received_at, *latest.values())
                self._store.run(Renew(queue, tokens, age), asked_at=asked_at)
            except StoreError:
                for key, moment in latest.items():
                    self._renewals.setdefault(key, moment)
                raise

    def _close(self) -> None:
        self._store.stop_waiting()
        self._thread.shutdown()
        self._store.close()
