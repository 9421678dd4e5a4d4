"""The caller's end of a link through a Dask scheduler."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from distributed import SpecCluster

from callq.backend import Frame
from callq.errors import CallqError, describe
from callq.wire import framing
from callq_backends.remote import dask_cluster
from callq_backends.remote.dask_comms import CHUNK_BYTES, Paced, cancel

_RETRY_SECONDS = 0.5


class Conduit:
    """Carries the bytes of one supervisor. Its methods run in the backend's event loop."""

    def __init__(
        self,
        client: Any,
        request: dict[str, Any],
        on_data: Callable[[bytes], None],
        on_end: Callable[[str], None],
    ) -> None:
        self._client, self._request = client, request
        self._on_data, self._on_end = on_data, on_end
        self._unsent: deque[Frame] = deque()
        self._has_unsent = asyncio.Event()

    def start(self) -> None:
        self._task = asyncio.ensure_future(self._run())

    def send(self, pieces: list[Frame]) -> None:
        self._unsent += pieces
        self._has_unsent.set()

    def stop(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        try:
            while (why := await self._try_to_place()) is None:
                await asyncio.sleep(_RETRY_SECONDS)
        except Exception as error:
            why = describe(error)
        self._on_end(why)

    async def _try_to_place(self) -> str | None:
        """Returns how the supervisor ended, or None if no Dask worker could take it yet."""
        client = self._client
        if client.scheduler is None:
            raise CallqError(f"the Dask client is {client.status}")
        address, security = client.scheduler.address, client.connection_args
        request = self._request | {"most": _most_workers(client.cluster)}
        comm = await dask_cluster.ask_scheduler(address, security, request)
        link = Paced(comm)
        writing = asyncio.ensure_future(self._write(link))
        try:
            while isinstance(data := await link.read(), bytes):
                self._on_data(data)
            return data
        finally:
            comm.abort()
            await cancel(writing)

    async def _write(self, link: Paced) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            while self._unsent:
                await link.write(framing.take(self._unsent, CHUNK_BYTES))


def _most_workers(cluster: Any) -> float | None:
    """The cluster's adaptive maximum: 0 if it does not adapt, None if it is scaled elsewhere."""
    adaptive = getattr(cluster, "_adaptive", None)
    if adaptive is not None and adaptive.periodic_callback is not None:
        return float(adaptive.maximum)
    return 0 if isinstance(cluster, SpecCluster) else None
