"""The process of a named pool: it accepts clients, and ends once it has been without any."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from callq.errors import CallqError
from callq.named.folders import Folder
from callq.named.holdings import LINGER_SECONDS
from callq.named.messages import Hello
from callq.named.peer import in_thread
from callq.named.record import Record
from callq.named.recorded_pool import RecordedPool
from callq.named.socket_mailbox import SocketMailbox
from callq.named.state import State
from callq.pool import Pool
from callq.wire import requests
from callq.wire.notices import Logged

_EXIT_SECONDS = 2.0  # how long workers get to exit by themselves
_TOUCH_SECONDS = 3600.0


class Server(SocketMailbox):
    def __init__(self, folder: Folder) -> None:
        record = Record(folder.record)
        super().__init__(RecordedPool(State(folder.state), record))
        self.ended = threading.Event()
        self._folder, self._lineage, self._owner = folder, record.lineage, self._shared.owner
        self._is_left = self._is_stopping = False  # no client holds the lease; SIGTERM has come
        self._woken = threading.Event()  # a client has joined, or a signal has come

    def open(self) -> None:
        """After a restart of the app, its last pool still has the backend's port for a while."""
        until = time.monotonic() + LINGER_SECONDS + 2 * _EXIT_SECONDS
        while not self._shared.backend.local and time.monotonic() < until:
            with suppress(CallqError):
                return super().open()
            time.sleep(0.1)
        return super().open()

    def _admits(self, hello: Hello) -> bool:
        if self._is_left and hello.lineage not in (None, self._lineage):
            return False
        if hello.settings is not None:
            self._is_left = False
            self._woken.set()
        return True

    def listen_again(self) -> socket.socket | None:
        """Restore a deleted socket. Else, without /proc, a newcomer would start a second pool."""
        is_wanted = not self._is_left and self._folder.is_same(self._folder.path)
        return self._folder.listen() if is_wanted else None

    def stop(self) -> None:
        """systemd signals every process of a service, while the clients still finish their work."""
        self._is_stopping = True
        self.post(requests.Stopping(self._owner))
        self._woken.set()

    def end_once_unused(self) -> None:
        try:
            while not self._end_if_left():
                pass
        finally:
            self.post(requests.Close(self._owner))
            if not self.ended.wait(_EXIT_SECONDS):
                self.post(requests.Terminate(self._owner, gently=False))

    def _end_if_left(self) -> bool:
        with self._folder.once_unused():  # until every client and fork has dropped its lease
            self._woken.clear()
            self._is_left = True
        if not self._is_stopping and self._woken.wait(LINGER_SECONDS):
            return False
        return self._folder.end_if_unused()

    def _close(self, pool: Pool, error: BaseException | None = None) -> None:
        """After an error, clients take the end of this process for its death, and start another."""
        try:
            pool.close()
        finally:
            self.ended.set()


class _Forwarder(logging.Handler):
    """Sends a backend's log records to the oldest client, since nobody reads this stderr."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._post: Any = server.post

    def emit(self, record: logging.LogRecord) -> None:
        self._post(Logged(0, 0, record.levelno, self.format(record)))


def _keep_fresh(folder: Path) -> None:
    """Touch the files: cleaners go by age, and only on Linux can a deleted file be found."""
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
    if folder.has_ended:  # the client that started this process has left
        return
    server, listener = Server(folder), folder.listen()

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        server.stop()

    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the starter ignored it, exit codes are lost
    logging.getLogger("callq").handlers += logging.StreamHandler(), _Forwarder(server)
    try:
        server.open()
    except CallqError as error:  # such as a port that is taken. Clients quote this stderr
        sys.exit(str(error))
    signal.signal(signal.SIGTERM, stop)
    server.start()
    server.accept(listener, folder.path / "socket", server.listen_again)
    in_thread(server.end_once_unused)
    in_thread(_keep_fresh, folder.path)
    server.ended.wait()
