"""The process of `callq pool`: taking its address, accepting clients, and draining."""

import errno
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from callq.errors import CallqError
from callq.named import addresses, sockets
from callq.named.addresses import Address
from callq.named.endpoint import Endpoint
from callq.named.messages import Hello
from callq.named.peer import in_thread
from callq.named.served_pool import ServedPool
from callq.named.socket_mailbox import SocketMailbox
from callq.pool import Pool
from callq.wire import requests
from callq.wire.buffers import SharedMemory
from callq.wire.notices import Closed
from callq.wire.requests import Request, Share

_WORTH_MAPPING = 1 << 20
_READING_SECONDS = 10.0  # for clients to take their last results
_ON_THE_WAY_SECONDS = 0.25  # for the tasks that were submitted just before the pool was signalled


class Service(SocketMailbox):
    def __init__(self, pool: ServedPool) -> None:
        super().__init__(pool)
        self.pool = pool
        self.is_stopping = False
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._refusals: set[str] = set()

    def connect(self, client: int, receiver: Any) -> None:
        """The one client in this process is the file's queue."""
        super().connect(client, receiver)
        self.pool.owner = client

    def post(self, request: Request, is_urgent: bool = True) -> None:
        """Put a large `share` in shared memory here: a client cannot tell if workers are local."""
        if type(request) is Share and isinstance(frames := request.frames, list):
            is_large = sum(map(len, frames)) >= _WORTH_MAPPING
            if is_large and self.pool.backend.local and SharedMemory.has_room():
                request = request._replace(frames=SharedMemory(frames))
        super().post(request, is_urgent)

    def _greet(self, endpoint: Endpoint) -> None:
        if (why := addresses.answer(endpoint)) is None:
            return
        if why not in self._refusals:  # a client tries again and again
            self._refusals.add(why)
            logging.getLogger("callq").warning("refused a connection: %s", why)
        raise CallqError(why)

    def _admits(self, hello: Hello) -> bool:
        return not self.is_stopping

    def on_sigterm(self, *_: object) -> None:
        """Ask for a drain. A second SIGTERM ends the process at once."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.is_stopping = True

    def drain(self) -> None:
        """Returns once the tasks that were accepted have ended, and their results have gone."""
        self.is_stopping, owner = True, self.pool.owner
        self.post(requests.Stopping(owner))  # systemd signals the workers too, who must serve on
        time.sleep(_ON_THE_WAY_SECONDS)
        self.post(requests.Close(owner))
        if not self._ended.wait(min(self.pool.grace, threading.TIMEOUT_MAX)):
            self.post(requests.Close(owner, failed=True))
        self._ended.wait()
        until = time.monotonic() + _READING_SECONDS
        while self._peers and time.monotonic() < until:  # a client hangs up once it has read all
            time.sleep(0.01)
        if self._error is not None:
            raise CallqError(f"the pool stopped on an internal error: {self._error!r}")

    def _close(self, pool: Pool, error: BaseException | None = None) -> None:
        try:
            super()._close(pool, error)
        finally:
            self._deliver([Closed(client, pool.crashes) for client in self._peers.copy()])
            self._error = error
            self._ended.set()


@contextmanager
def reserve(address: Address, liveness: float) -> Iterator[tuple[str, Callable[[Service], None]]]:
    """Yields the bound address, and a function that starts accepting. Until then, clients wait."""
    if address.key_file is not None:
        tunnel = addresses.tcp().TunnelServer(*address, liveness)
        yield tunnel.address, lambda service: in_thread(tunnel.accept, service.serve)
        return
    try:
        file = _SocketFile(Path(address.where))
    except OSError as error:
        raise CallqError(f"cannot listen on {address}: {error.strerror}") from None
    try:
        yield address.where, file.accept
    finally:
        file.remove()


class _SocketFile:
    def __init__(self, path: Path) -> None:
        self._path, self._is_wanted = path, True
        try:
            self._listener = self._listen()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            self._remove_stale()
            self._listener = self._listen()

    def _listen(self) -> socket.socket:
        listener = sockets.listen(self._path)
        self._status = self._path.stat()
        return listener

    def _remove_stale(self) -> None:
        """A pool that was killed leaves its file behind."""
        if not self._path.is_socket():
            raise OSError(errno.EEXIST, "something other than a socket is there")
        try:
            sockets.connect(self._path).close()
        except ConnectionRefusedError:
            self._path.unlink()
        else:
            raise OSError(errno.EADDRINUSE, "Address already in use, by a program that is running")

    def accept(self, service: Service) -> None:
        service.pool.has_local_clients = True
        service.accept(
            self._listener, self._path, lambda: self._listen() if self._is_wanted else None
        )

    def remove(self) -> None:
        self._is_wanted = False
        with suppress(OSError):
            if os.path.samestat(self._path.stat(), self._status):
                self._path.unlink()
