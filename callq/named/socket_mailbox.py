"""The mailbox of a pool whose clients are at the other ends of sockets."""

import os
import socket
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from callq.errors import CallqError
from callq.named import sockets
from callq.named.endpoint import Endpoint
from callq.named.messages import Hello, Pulse
from callq.named.peer import Peer, in_thread
from callq.named.shared_pool import SharedPool
from callq.pool import ThreadMailbox
from callq.wire.notices import Notice

# While the pool is this many requests behind, it sends clients a `Pulse` this often.
_BEHIND, _PULSE_SECONDS = 100, 0.25


class SocketMailbox(ThreadMailbox):
    is_shared = True

    def __init__(self, pool: SharedPool) -> None:
        super().__init__(pool)
        self._shared = pool
        self._peers: dict[int, Peer] = {}
        self._pulse_at = 0.0

    @abstractmethod
    def _admits(self, hello: Hello) -> bool:
        """Whether to accept this client. Called in the thread of its socket."""

    def _greet(self, endpoint: Endpoint) -> None:
        """Exchange whatever comes before the first pickle. Raising hangs up."""

    def accept(
        self, listener: socket.socket, path: Path, listen: Callable[[], socket.socket | None]
    ) -> None:
        """Accept clients in the background. Calls `listen` if the socket's file is deleted."""
        in_thread(self._accept, listener)
        in_thread(self._restore_socket, path, listen)

    def _restore_socket(self, path: Path, listen: Callable[[], socket.socket | None]) -> None:
        was_missing = False  # look twice, so that a removal of the whole folder can finish
        while True:
            time.sleep(sockets.RESTORE_SECONDS / 4)
            is_missing = not os.path.lexists(path)
            with suppress(CallqError, OSError, RuntimeError):
                if was_missing and is_missing and (listener := listen()):
                    in_thread(self._accept, listener)
            was_missing = is_missing

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                self.serve(listener.accept()[0])
            except (OSError, RuntimeError):  # no descriptor or thread is free, or the client left
                time.sleep(0.1)

    def serve(self, end: socket.socket) -> None:
        in_thread(self._serve, end, next(self._shared.ids))

    def _serve(self, end: socket.socket, client: int) -> None:
        with end, suppress(CallqError, EOFError, OSError):
            self._greet(endpoint := Endpoint(end, client))
            peer = self._peers[client] = Peer(endpoint, self, self._admits)
            try:
                peer.read()
            finally:
                del self._peers[client]
                peer.close()

    def _deliver(self, notices: Iterable[Notice]) -> None:
        by_client: dict[int, list[Any]] = {}
        for notice in notices:
            by_client.setdefault(notice.client, []).append(notice)
        if len(self._requests) > _BEHIND and (now := time.monotonic()) > self._pulse_at:
            self._pulse_at = now + _PULSE_SECONDS
            for client in self._shared.clients:
                by_client.setdefault(client, [Pulse(client)])
        for client, own in by_client.items():
            if (peer := self._peers.get(client)) is not None:
                peer.send(own)
            else:
                super()._deliver(own)  # the client may be in this process
