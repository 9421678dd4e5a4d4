"""The worker's side of the loky backend, and how both sides move messages on a pipe."""

import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import FileIO
from typing import Any, Protocol

from callq.backend import Frame, Message
from callq.children import private
from callq.wire import framing
from callq.wire.messages import SIGNAL
from callq.worker import process

_READ_SIZE = 1 << 16
_WRITE_SIZE = 1 << 20  # Windows holds the whole of a write in the kernel's memory


class Readable(Protocol):
    """Both reads return None if they would block, and no bytes at the end of the file."""

    def read(self, size: int, /) -> bytes | None: ...

    def readinto(self, space: Any, /) -> int | None: ...

    def fileno(self) -> int: ...

    def close(self) -> None: ...


def write(write_some: Callable[[Frame], int], message: Message) -> None:
    for piece in framing.encode([message]):
        unsent = memoryview(piece)
        while unsent:
            unsent = unsent[write_some(unsent[:_WRITE_SIZE]) :]


def read(pipe: Readable, decoder: framing.Decoder) -> list[Message] | None:
    """The messages that one read makes whole, or None if nothing has come. Raises EOFError."""
    got: Any = pipe.readinto(decoder.spaces()[0]) if decoder.in_message else pipe.read(_READ_SIZE)
    if got is None:
        return None
    if not got:
        raise EOFError
    return decoder.filled(got) if decoder.in_message else decoder.feed(got)


class PipeChannel:
    def __init__(self, orders: FileIO, replies: FileIO) -> None:
        self._orders, self._replies = orders, replies
        self._decoder = framing.Decoder()
        self._whole: deque[Message] = deque()
        self._announced = 0
        self._lock = threading.RLock()

    def receive(self) -> Message:
        while not self._whole:
            if self._decoder.in_message:  # even receiving a large message can kill the worker
                self._announce(self._decoder.number)
            self._whole += read(self._orders, self._decoder) or ()
        self._announce(self._whole[0][0])
        return self._whole.popleft()

    def _announce(self, number: int) -> None:
        """An empty head says that a message has started, so that a crash blames the right one."""
        if number > self._announced:
            self._announced = number
            self.send((number, b"", ()), False)

    def send(self, message: Message, final: bool) -> None:
        with self._lock:
            write(self._replies.write, message)


def main(*inherited: int, handed_down: list[int]) -> None:
    """`handed_down` is an argument only so that loky leaves those descriptors open."""
    orders, signals, replies, *output = map(_descriptor, inherited)
    if not output and sys.stdout is None:  # under pythonw there is none to inherit
        output = [os.open(os.devnull, os.O_WRONLY) for _ in (1, 2)]
    for stream, descriptor in [(0, os.open(os.devnull, os.O_RDONLY)), *enumerate(output, 1)]:
        if descriptor != stream:
            os.dup2(descriptor, stream)
            os.close(descriptor)
    if sys.platform == "win32":
        from callq import _win32

        _win32.ignore_ctrl_c()
    else:
        os.setsid()
        for name in os.listdir("/dev/fd"):  # loky leaves its own pipes open to every command
            with suppress(OSError):
                os.set_inheritable(int(name), int(name) <= 2)
        os.set_blocking(orders, True)  # gevent makes sockets non-blocking
    os.environ.pop("PYTHONSAFEPATH", None)
    multiprocessing.set_start_method(None, force=True)  # loky made itself the default
    # The caller takes the closing of `replies` as this worker's exit, so the pipe stays open.
    ends = FileIO(orders, closefd=False), FileIO(replies, "w", closefd=False)
    process.serve(PipeChannel(*map(private, ends)), partial(os.read, signals, SIGNAL.size))


def _descriptor(inherited: int) -> int:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.open_osfhandle(inherited, os.O_NOINHERIT)
    return inherited
