"""The process of a named pool: it accepts clients, and ends once it has been without any."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from callq.errors import CallqError
from callq.named.folders import Folder
from callq.named.holdings import LINGER_SECONDS
from callq.named.line import Line
from callq.named.messages import Hello, Pulse
from callq.named.peer import Peer, in_thread
from callq.named.record import Record
from callq.named.shared import SharedPool
from callq.named.state import State
from callq.pool import Pool, ThreadMailbox
from callq.wire import requests
from callq.wire.notices import Notice

_LAST_SECONDS = 2.0  # that workers get to exit by themselves
# While it is this many requests behind, it shows this often that it has not stalled.
_BEHIND, _PULSE_SECONDS = 100, 0.25
_TOUCH_SECONDS = 3600.0


class Server(ThreadMailbox):
    def __init__(self, folder: Folder) -> None:
        record = Record(folder.record)
        self._shared = SharedPool(State(folder.state), record)
        super().__init__(self._shared)
        self.ended = threading.Event()
        self._folder, self._lineage, self._owner = folder, record.lineage, self._shared.owner
        self._peers: dict[int, Peer] = {}
        self._is_left = self._is_stopping = False  # no client holds it; no more will come
        self._stirred = threading.Event()  # a client has joined, or a signal has come
        self._pulse_at = 0.0

    def accept(self, listener: socket.socket) -> None:
        while True:
            try:
                in_thread(self._serve, listener.accept()[0], next(self._shared.ids))
            except (OSError, RuntimeError):  # no descriptor or thread is free, or it has gone
                time.sleep(0.1)

    def _serve(self, end: socket.socket, client: int) -> None:
        with end, suppress(CallqError, EOFError, OSError):
            peer = self._peers[client] = Peer(Line(end, client), self, self._admits)
            try:
                peer.read()
            finally:
                del self._peers[client]
                peer.close()

    def _admits(self, hello: Hello) -> bool:
        if self._is_left and hello.lineage not in (None, self._lineage):
            return False
        if hello.settings is not None:
            self._is_left = False
            self._stirred.set()
        return True

    def _deliver(self, notices: Iterable[Notice]) -> None:
        by_client: dict[int, list[Notice | Pulse]] = {}
        for notice in notices:
            by_client.setdefault(notice.client, []).append(notice)
        if len(self._requests) > _BEHIND and (now := time.monotonic()) > self._pulse_at:
            self._pulse_at = now + _PULSE_SECONDS
            for client in self._shared.clients:
                by_client.setdefault(client, [Pulse(client)])
        for client, own in by_client.items():
            if (peer := self._peers.get(client)) is not None:
                peer.send(own)

    def stop(self) -> None:
        """systemd signals every process of a service, while the clients still finish their work."""
        self._is_stopping = True
        self.post(requests.Stopping(self._owner))
        self._stirred.set()

    def end_once_unused(self) -> None:
        try:
            while not self._end_if_left():
                pass
        finally:
            self.post(requests.Close(self._owner))
            if not self.ended.wait(_LAST_SECONDS):
                self.post(requests.Terminate(self._owner, gently=False))

    def _end_if_left(self) -> bool:
        with self._folder.once_unused():  # by every client, and every fork of one
            self._stirred.clear()
            self._is_left = True
        if not self._is_stopping and self._stirred.wait(LINGER_SECONDS):
            return False
        return self._folder.end_if_unused()

    def _close(self, pool: Pool, error: BaseException | None = None) -> None:
        """After an error, clients take the end of this process for its death, and start another."""
        try:
            pool.close()
        finally:
            self.ended.set()


def _keep_fresh(folder: Path) -> None:
    """Cleaners go by age, and only on Linux can a deleted file still be found."""
    while True:
        time.sleep(_TOUCH_SECONDS)
        with suppress(OSError):
            for path in (folder, *folder.iterdir()):
                os.utime(path)


def main(path: str, record: str, state: str) -> None:
    files = [FileIO(int(number), "r+") for number in (record, state)]
    for file in files:
        os.set_inheritable(file.fileno(), False)
    # Closing any descriptor of the log would drop this process's lock on it.
    folder = Folder(Path(path), files[0], files[1], FileIO(2, "w", closefd=False))
    if folder.has_ended:  # its starter has left meanwhile
        return
    server, listener = Server(folder), folder.listen()
    listener.settimeout(None)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        server.stop()

    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the starter ignored it, exit codes are lost
    server.open()
    signal.signal(signal.SIGTERM, stop)
    server.start()
    in_thread(server.accept, listener)
    in_thread(server.end_once_unused)
    in_thread(_keep_fresh, folder.path)
    server.ended.wait()
