"""The sockets of the local zmq backend.

Workers send their replies to one ROUTER. Each takes its orders on a socket of its own, which can
therefore be lent to a caller's thread while the pool's thread goes on reading.
"""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import zmq

from callq.backend import Message
from callq.wire import framing
from callq.wire.messages import LARGE
from callq_backends.zeromq import sockets

IDENTITY = struct.Struct(">?Q")  # after a 1, because ZeroMQ keeps addresses that begin with 0
# This message, in front of another, asks for a receipt.
RECEIPT: Message = 0, b"", ()


def send(sock: Any, messages: Sequence[Message]) -> None:
    """As one ZeroMQ message. Large frames are not copied."""
    *pieces, last = framing.encode(messages) or [b""]
    for piece in pieces:
        sockets.send(sock, piece, sockets.MORE, False)
    sockets.send(sock, last, 0, len(last) < LARGE)


def receive(sock: Any, decoder: framing.Decoder) -> list[Message]:
    messages = decoder.feed(sock.recv())
    while decoder.in_message:
        messages += decoder.adopt(sock.recv(copy=False).buffer)
    return messages


class Router:
    """The pool's end."""

    def __init__(self, folder: str) -> None:
        self._context = zmq.Context()
        self._socket = sockets.socket(self._context, zmq.ROUTER)
        self.listen(folder)
        self._decoder = framing.Decoder()
        self._orders: dict[int, Any] = {}
        self.descriptor = self._socket.getsockopt(zmq.FD)
        self.has_input = partial(sockets.has_input, self._socket)
        self.close = self._context.destroy

    def listen(self, folder: str) -> None:
        """Listen in this folder, for new workers. Those that have connected stay connected."""
        self._socket.bind(f"ipc://{folder}/queue")
        self._folder = folder

    def connect(self, identity: int) -> Callable[[bytes], object]:
        """Returns a function that sends one piece to the worker, without running Python code."""
        sock = self._orders[identity] = sockets.socket(self._context, zmq.PUSH)
        sock.connect(f"ipc://{self._folder}/{identity}")
        return partial(sockets.send, sock)

    def disconnect(self, identity: int) -> None:
        if (sock := self._orders.pop(identity, None)) is not None:
            sock.close()

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        send(self._orders[identity], messages)

    def receive(self) -> tuple[int, list[Message], bool]:
        """The worker, its message (none for a greeting), and whether that is in its ring too."""
        address = self._socket.recv()
        messages = receive(self._socket, self._decoder)
        if wants_receipt := len(messages) > 1:
            with suppress(zmq.ZMQError):  # the worker has died, and `poll` will report that
                sockets.send(self._socket, address, sockets.MORE)
                sockets.send(self._socket, b"")
        return IDENTITY.unpack(address)[1], messages[-1:], not wants_receipt
