"""The store, as the server's handlers see it."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from callq.jobs.errors import StoreError
from callq.jobs.stores import Address, Receipt, open_store

_TICK = 0.1
_ABSENCE = 1.0


class Gateway:
    """Runs operations on one thread in order of arrival, so no take overtakes a renewal."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._store = open_store(address)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="callq-store")
        self._last_present = -math.inf
        self._published = asyncio.Event()

    async def __aenter__(self) -> Self:
        try:
            await self.call("queues")
        except BaseException:
            self._close()
            raise
        self._ticker = asyncio.create_task(self._tick())
        return self

    async def __aexit__(self, *details: object) -> None:
        self._ticker.cancel()
        self._close()

    async def call(self, operation: str, *arguments: Any, receipt: Receipt | None = None) -> Any:
        reply = await asyncio.wrap_future(
            self._thread.submit(self._run, operation, arguments, receipt)
        )
        if operation == "publish":
            self._published.set()
            self._published = asyncio.Event()
        return reply

    def call_later(self, operation: str, *arguments: Any) -> None:
        """For tidying up in a handler that may have been cancelled."""
        self._thread.submit(self._run, operation, arguments, None)

    def next_publication(self) -> asyncio.Event:
        """Set when a client of this server next publishes."""
        return self._published

    def _run(self, operation: str, arguments: tuple[Any, ...], receipt: Receipt | None) -> Any:
        self._make_up_for_absence()
        return self._store.call(operation, *arguments, receipt=receipt)

    def _make_up_for_absence(self) -> None:
        """While the server was down, suspended or stuck in a long request, nobody could renew."""
        # The wall clock, since leases use it and the monotonic one stops in a suspended machine.
        if time.time() - self._last_present > _ABSENCE:
            self._store.call("grant_leases")
        self._last_present = time.time()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            with suppress(StoreError):  # Requests report it.
                await asyncio.wrap_future(self._thread.submit(self._make_up_for_absence))

    def _close(self) -> None:
        self._store.stop_waiting()
        self._thread.shutdown()
        self._store.close()
