"""The process of a named pool: it accepts clients, and ends once it has been without any."""

import signal
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from callq.errors import CallqError
from callq.named import folders, state
from callq.named.holdings import LINGER_SECONDS
from callq.named.line import Line
from callq.named.peer import Peer, in_thread
from callq.named.shared import SharedPool
from callq.pool import Pool, ThreadMailbox
from callq.wire import requests
from callq.wire.notices import Notice

_LAST_SECONDS = 2.0  # that workers get to exit by themselves


class Server(ThreadMailbox):
    def __init__(self, folder: folders.Folder) -> None:
        (founding,) = state.read(folder.founding)
        super().__init__(pool := SharedPool(founding, state.State(folder.path)))
        self.ended = threading.Event()
        self.hurry = threading.Event()  # no client will follow those that are here
        self._folder, self._ids, self._owner = folder, pool.ids, pool.owner
        self._peers: dict[int, Peer] = {}
        self._last_departure = 0.0

    def accept(self, listener: socket.socket) -> None:
        while True:
            try:
                in_thread(self._serve, listener.accept()[0], next(self._ids))
            except (OSError, RuntimeError):  # no descriptor or thread is free, or it has gone
                time.sleep(0.1)

    def _serve(self, end: socket.socket, client: int) -> None:
        with end, suppress(CallqError, EOFError, OSError):
            peer = self._peers[client] = Peer(Line(end, client), self)
            try:
                peer.read()
            finally:
                del self._peers[client]
                peer.close()
                if peer.has_joined:
                    self._last_departure = time.monotonic()

    def _deliver(self, notices: Iterable[Notice]) -> None:
        by_client: dict[int, list[Notice]] = {}
        for notice in notices:
            by_client.setdefault(notice.client, []).append(notice)
        for client, own in by_client.items():
            if (peer := self._peers.get(client)) is not None:
                peer.send(own)

    def end_once_unused(self) -> None:
        try:
            self._await_disuse()
        finally:
            self.post(requests.Close(self._owner))
            if not self.ended.wait(_LAST_SECONDS):
                self.post(requests.Terminate(self._owner, gently=False))

    def _await_disuse(self) -> None:
        """Returns once the folder has been removed, so that nobody can find this pool any more."""
        folder = self._folder
        lease = folders.Lock(folder.path)
        while True:
            lease.take()  # once every client, and every fork of one, has let go
            lease.release()
            left = LINGER_SECONDS
            while left > 0 and not self.hurry.wait(left):
                left = self._last_departure + LINGER_SECONDS - time.monotonic()
            with folders.turn(folder.path.parent):
                if not folder.is_in_use():
                    folder.remove()
                    return

    def _close(self, pool: Pool, error: BaseException | None = None) -> None:
        """After an error, clients take the end of this process for its death, and start another."""
        try:
            pool.close()
        finally:
            self.ended.set()


def main(path: str, descriptor: str) -> None:
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    listener.settimeout(None)
    server = Server(folders.Folder(Path(path)))

    def leave(*_: object) -> None:
        """systemd signals every process of a service, while the clients still finish their work."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        server.post(requests.Stopping(0))
        server.hurry.set()

    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGTERM, leave)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the starter ignored it, exit codes are lost
    server.open()
    server.start()
    in_thread(server.accept, listener)
    in_thread(server.end_once_unused)
    server.ended.wait()
