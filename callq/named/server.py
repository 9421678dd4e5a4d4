"""The process of a named pool.

A thread for each client reads its requests and posts them, just as a caller's thread would. The
pool's thread writes the notices, and leaves what does not fit to another, so that a client who has
stopped reading delays nobody else.
"""

import select
import signal
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from callq.errors import CallqError
from callq.named import folders, state
from callq.named.messages import Hello, Line, encode
from callq.named.shared import LINGER_SECONDS, SharedPool
from callq.plugins import make_backend
from callq.pool import Pool, ThreadMailbox
from callq.wire import requests
from callq.wire.notices import Notice
from callq.wire.requests import Submit

_HIGH_WATER = 1 << 22  # bytes that wait for a client, above which its tasks' reports are paused
_LAST_SECONDS = 2.0  # that workers get to exit by themselves


def _spawn(target: Any, *args: Any) -> None:
    threading.Thread(target=target, args=args, name="callq-socket", daemon=True).start()


class Server(ThreadMailbox):
    def __init__(self, pool: SharedPool) -> None:
        super().__init__(pool)
        self.peers: dict[int, Peer] = {}
        self.last_departure = 0.0
        self.ended = threading.Event()
        self._ids = pool.ids

    def accept(self, listener: socket.socket) -> None:
        while True:
            try:
                end, _ = listener.accept()
            except OSError:  # no descriptor is free, or the client has already gone
                time.sleep(0.1)
            else:
                _spawn(self._serve, end, next(self._ids))

    def _serve(self, end: socket.socket, client: int) -> None:
        with end, suppress(CallqError, EOFError, OSError):
            peer = self.peers[client] = Peer(Line(end, client), self)
            try:
                peer.read()
            finally:
                del self.peers[client]
                self.post(requests.Leave(client))
                self.post(requests.Congested(client, False))
                self.last_departure = time.monotonic() if peer.has_joined else self.last_departure
                peer.close()

    def _deliver(self, notices: Iterable[Notice]) -> None:
        by_client = defaultdict(list)
        for notice in notices:
            by_client[notice.client].append(notice)
        for client, own in by_client.items():
            if (peer := self.peers.get(client)) is not None:
                peer.send(own)

    def _close(self, pool: Pool, error: BaseException | None = None) -> None:
        """After an error, clients take the end of this process for its death, and start another."""
        try:
            pool.close()
        finally:
            self.ended.set()


class Peer:
    """One client's connection."""

    def __init__(self, line: Line, server: Server) -> None:
        self._line, self._server = line, server
        self.has_joined = False
        self._lock = threading.Lock()
        self._backlog = 0  # about how many bytes are unsent
        self._reasons: set[str] = set()  # why it counts as congested

    def read(self) -> None:
        server = self._server
        submit = server.submit
        while True:
            for request in self._line.read():
                if type(request) is Submit:
                    submit(request)
                elif type(request) is requests.Congested:
                    with self._lock:
                        self._set_congested("its streams", request.congested)
                else:
                    if type(request) is Hello:
                        self.has_joined = request.settings is not None
                    elif type(request) in (requests.Close, requests.Leave):
                        submit = server.post  # so that the scheduler can refuse what comes too late
                    server.post(request)

    def send(self, notices: list[Notice]) -> None:
        pieces, line = encode(notices), self._line
        with self._lock:
            is_waiting = bool(line.unsent)
            line.unsent += pieces
            if not is_waiting and not self._flush():
                return
            self._backlog += sum(map(len, pieces))
            self._set_congested("its socket", self._backlog > _HIGH_WATER)
        if not is_waiting:
            _spawn(self._drain)

    def _flush(self) -> bool:
        """Returns whether anything is left."""
        try:
            self._line.flush()
        except OSError:  # it has gone, as its reader will find
            self._line.unsent.clear()
        return bool(self._line.unsent)

    def _drain(self) -> None:
        while True:
            with suppress(ValueError):  # it has been closed
                (writable := select.poll()).register(self._line.socket, select.POLLOUT)
                writable.poll(1000)
            with self._lock:
                if not self._flush():
                    self._backlog = 0
                    self._set_congested("its socket", False)
                    return

    def _set_congested(self, reason: str, is_so: bool) -> None:
        before = bool(self._reasons)
        (self._reasons.add if is_so else self._reasons.discard)(reason)
        if bool(self._reasons) != before:
            self._server.post(requests.Congested(self._line.client, not before))

    def close(self) -> None:
        with self._lock:
            self._line.socket.close()


def _end_once_unused(
    server: Server, folder: folders.Folder, owner: int, hurry: threading.Event
) -> None:
    lease = folders.Lock(folder.path)
    while True:
        lease.take()  # once every client, and every fork of one, has let go
        lease.release()
        hurry.wait(LINGER_SECONDS)
        while (
            left := server.last_departure + LINGER_SECONDS - time.monotonic()
        ) > 0 and not hurry.wait(left):
            pass
        with folders.turn(folder.path.parent):
            if not folder.is_in_use():
                folder.remove()
                break
    server.post(requests.Close(owner))
    if not server.ended.wait(_LAST_SECONDS):
        server.post(requests.Terminate(owner, gently=False))


def main(path: str, descriptor: str) -> None:
    folder, listener = folders.Folder(Path(path)), socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    listener.settimeout(None)
    plan, *start = state.read(folder.path / "plan")[0]
    pool = SharedPool(make_backend(plan.backend), state.State(folder.path), plan, *start)
    server, hurry = Server(pool), threading.Event()

    def leave(*_: object) -> None:
        """systemd signals every process of a service, while the clients still finish their work."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        hurry.set()

    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGTERM, leave)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the starter ignored it, exit codes are lost
    server.open()
    server.start()
    _spawn(server.accept, listener)
    _spawn(_end_once_unused, server, folder, pool.owner, hurry)
    server.ended.wait()
