"""Workers beside the workers of a Dask cluster, reached through Dask's own connections."""

import asyncio
import threading
from functools import partial
from typing import TYPE_CHECKING, Any

from callq.backend import Backend, Frame, Launch
from callq.errors import CallqError, MissingExtra, Unsupported
from callq.plugins import hookimpl
from callq_backends import posix_only  # noqa: F401
from callq_backends.remote.placement import Peer
from callq_backends.remote.relay import Relay

if TYPE_CHECKING:
    from distributed import Client

    from callq_backends.remote.dask_client import Conduit


@hookimpl
def callq_backend(name: str) -> Backend:
    return DaskBackend()


class DaskBackend(Relay):
    """Uses the cluster of `client`, or of the current client. See docs/clusters.md."""

    def __init__(self, client: "Client | None" = None, *, liveness: float = 60.0) -> None:
        super().__init__(liveness)
        try:
            import distributed
        except ImportError as error:
            raise MissingExtra("the dask backend", "dask") from error
        try:
            self._client = distributed.get_client() if client is None else client
        except ValueError:
            raise CallqError("no Dask client is open: make a distributed.Client first") from None
        if not isinstance(self._client, distributed.Client):
            raise TypeError(f"client must be a distributed.Client, not {client!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A named pool's process connects a client of its own to the same scheduler."""
        self._require_client()
        scheduler: Any = self._client.scheduler
        if (address := scheduler.address).startswith("inproc"):
            raise Unsupported("a named queue cannot reach a Dask cluster inside this process")
        return _with_new_client, (address, self._client.security, self.liveness)

    def _require_client(self) -> None:
        if self._client.status != "running":
            raise CallqError(f"the Dask client is {self._client.status}, not running")

    def open(self) -> None:
        self._require_client()
        super().open()
        self._conduits: dict[str, Conduit] = {}
        # A loop of its own, since the client's may be the very thread that waits for a result.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._run_loop, name="callq-dask", daemon=True)
        self._thread.start()

    def _run_loop(self) -> None:
        with self._runner:
            self._loop.run_forever()

    def _place(self, worker: int) -> int:
        return worker

    def _start(self, token: str, launch: Launch) -> None:
        from callq_backends.remote.dask_client import Conduit

        request = {"token": token, "pool_size": launch.pool_size, "liveness": self.liveness}
        on_data = partial(self._later, self._on_data, token)
        on_end = partial(self._later, self._on_end, token)
        self._conduits[token] = Conduit(self._client, request, on_data, on_end)
        self._loop.call_soon_threadsafe(self._conduits[token].start)

    def _on_data(self, token: str, data: bytes) -> None:
        if token in self._conduits:  # else the supervisor was given up, and the data is stale
            self._received(token, data)

    def _on_end(self, token: str, why: str) -> None:
        self._failed(token, why)
        self._closed(token)

    def _transmit(self, link: Any, pieces: list[Frame]) -> None:
        if conduit := self._conduits.get(link):
            self._loop.call_soon_threadsafe(conduit.send, pieces)

    def _release(self, peer: Peer) -> None:
        if conduit := self._conduits.pop(peer.token or str(peer.link), None):
            self._loop.call_soon_threadsafe(conduit.stop)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()


def _with_new_client(address: str, security: Any, liveness: float) -> DaskBackend:
    import distributed

    client = distributed.Client(address, security=security)  # type: ignore[no-untyped-call]
    return DaskBackend(client, liveness=liveness)
