"""The worker's side of the loky backend, and how both sides use a connection."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from callq.backend import Message
from callq.children import private
from callq.wire import framing
from callq.worker import process

_PIECE = 1 << 20  # a connection buffers each piece whole before handing it over


def send(connection: Any, message: Message) -> None:
    for piece in framing.encode([message]):
        for start in range(0, len(piece), _PIECE):
            connection.send_bytes(memoryview(piece)[start : start + _PIECE])


def receive(connection: Any, begun: Callable[[int], None] = lambda number: None) -> Message:
    decoder = framing.Decoder()
    whole = decoder.feed(connection.recv_bytes())
    begun(whole[0][0] if whole else decoder.number)
    while not whole:
        whole = decoder.feed(connection.recv_bytes())
    return whole[0]


def read_output(pipe: Any) -> bytes:
    """b"" at the end. A Windows pipe keeps each of the worker's writes as a message."""
    with suppress(EOFError, OSError):
        return (
            bytes(pipe.recv_bytes()) if sys.platform == "win32" else os.read(pipe.fileno(), _PIECE)
        )
    return b""


class ConnectionChannel:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._lock = threading.RLock()

    def receive(self) -> Message:
        return receive(self._connection, self._announce)

    def _announce(self, number: int) -> None:
        """An empty head says that a message has started, so that a crash blames the right one."""
        if number:
            self.send((number, b"", ()), False)

    def send(self, message: Message, final: bool) -> None:
        with self._lock:
            send(self._connection, message)


def main(line: Any, signals: Any, *output: Any) -> None:
    for stream, pipe in enumerate(output, 1):
        os.dup2(_descriptor(pipe), stream)
    if sys.platform != "win32":
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for name in os.listdir("/dev/fd"):  # loky leaves its own pipes open to every command
            with suppress(OSError):
                os.set_inheritable(int(name), int(name) <= 2)
    os.environ.pop("PYTHONSAFEPATH", None)
    multiprocessing.set_start_method(None, force=True)  # loky made itself the default
    channel = ConnectionChannel(private(line))
    process.serve(channel, signals.recv_bytes)


def _descriptor(pipe: Any) -> int:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.open_osfhandle(pipe.fileno(), os.O_WRONLY)
    return int(pipe.fileno())
