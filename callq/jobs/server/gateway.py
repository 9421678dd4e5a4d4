"""The store, as the server's handlers see it.

Operations run on one thread, in order of arrival. However slow that is, it costs no living holder
its job and gives no dead one more time:

- A renewal is noted and answered at once, and written before the next operation.
- Each operation judges leases as of its own arrival.

Only when the server could not even listen, because it was down or suspended, are leases extended.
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
from callq.jobs.server.notices import NoticeBoard
from callq.jobs.stores import Receipt, StoreAddress, open_store

T = TypeVar("T")

_PATIENCE = 10  # for zaku's client, which never tries again
_TICK = 0.1
_ABSENCE = 1.0


class Gateway:
    def __init__(self, address: StoreAddress) -> None:
        self.address = address
        # A wait for a file's lock is made in `run`, where it holds up no other request.
        patience = 0 if address.kind == "sqlite" else _PATIENCE
        self._store = open_store(dataclasses.replace(address, patience=patience))
        self.notices = NoticeBoard(self._store)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="callq-store")
        self._present_at = time.monotonic()
        # Not yet written. The event loop adds to these, and the store's thread removes.
        self._outages: deque[float] = deque([FOREVER])
        self._renewals: dict[tuple[str, str], float] = {}  # when each queue's token was last heard

    async def __aenter__(self) -> Self:
        try:
            await self.run(ListQueues())
        except BaseException:
            self._close()
            raise
        self._tasks = [asyncio.create_task(each()) for each in (self._stay_present, self._tidy)]
        return self

    async def __aexit__(self, *details: object) -> None:
        for task in self._tasks:
            task.cancel()
        self.notices.close()
        self._close()

    async def run(
        self, operation: Operation[Reply], receipt: Receipt | None = None, patient: bool = True
    ) -> Reply:
        """Unless `patient`, a suspended holder of the store's lock raises StoreLocked at once."""
        arrival = self._note_presence()
        while True:
            try:
                return await self._on_thread(lambda: self._run(operation, receipt, arrival))
            except StoreLocked:
                if not patient or time.monotonic() - arrival > _PATIENCE:
                    raise
            await asyncio.sleep(_TICK)

    def run_later(self, operation: Operation[None]) -> None:
        """For tidying up in a handler that may have been cancelled."""
        self._thread.submit(self._run, operation, None, self._note_presence())

    def renew(self, renewal: Renew) -> None:
        heard = self._note_presence()
        self._renewals.update({(renewal.queue, token): heard for token in renewal.tokens})

    def _note_presence(self) -> float:
        now = time.monotonic()
        if now - self._present_at > _ABSENCE:
            self._outages.append(now - self._present_at)
        self._present_at = now
        return now

    async def _stay_present(self) -> None:
        while True:
            await asyncio.sleep(_ABSENCE / 4)
            self._note_presence()

    async def _tidy(self) -> None:
        """Keep up with the processes that use the store without this server."""
        while True:
            await asyncio.sleep(_TICK)
            self.notices.drop_unused()
            with suppress(StoreError):  # Requests report it.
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
        for (queue, token), heard in self._renewals.copy().items():
            batches.setdefault((queue, heard), []).append(token)
        for (queue, heard), tokens in batches.items():
            # Removed first, so that one heard meanwhile stays; and put back if the write fails.
            latest = {(queue, token): self._renewals.pop((queue, token)) for token in tokens}
            try:
                age = time.monotonic() - max(heard, *latest.values())
                self._store.run(Renew(queue, tokens, age), asked_at=asked_at)
            except StoreError:
                for key, moment in latest.items():
                    self._renewals.setdefault(key, moment)
                raise

    def _close(self) -> None:
        self._store.stop_waiting()
        self._thread.shutdown()
        self._store.close()
