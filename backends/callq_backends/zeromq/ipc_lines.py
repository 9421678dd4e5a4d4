"""The sockets of the local zmq backend."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import zmq

from callq.backend import Message
from callq.wire import framing
from callq.wire.messages import LARGE
from callq_backends.zeromq import frames

# A worker dials twice, so that any of its threads can wait for a receipt.
ADDRESS = struct.Struct("<BQ")
ORDERS, REPLIES = 1, 2
# This message, in front of another, asks for a receipt.
RECEIPT: Message = 0, b"", ()


def send(line: Any, messages: Sequence[Message]) -> None:
    """As the rest of one ZeroMQ message. Large frames are not copied."""
    *pieces, last = framing.encode(messages) or [b""]
    for piece in pieces:
        frames.send(line, piece, frames.MORE, False)
    frames.send(line, last, 0, len(last) < LARGE)


def receive(line: Any, decoder: framing.Decoder) -> list[Message]:
    messages = decoder.feed(line.recv())
    while frames.has_more(line):
        messages += decoder.adopt(line.recv(copy=False).buffer)
    return messages


class Router:
    """The pool's end."""

    def __init__(self, endpoint: str) -> None:
        self._context = zmq.Context()
        self._socket = frames.socket(self._context, zmq.ROUTER)
        self._socket.router_mandatory = True
        self._socket.bind(endpoint)
        self._decoder = framing.Decoder()
        self.descriptor = self._socket.getsockopt(zmq.FD)
        self.has_input = partial(frames.has_input, self._socket)
        self.close = self._context.destroy

    def send(self, identity: int, messages: Sequence[Message]) -> bool:
        """Returns whether the worker could be reached."""
        try:
            frames.send(self._socket, ADDRESS.pack(ORDERS, identity), frames.MORE)
            send(self._socket, messages)
        except zmq.ZMQError:
            return False
        return True

    def receive(self) -> tuple[int, list[Message], bool]:
        """Who spoke, what it said, and whether that is in its ring. Its greeting says nothing."""
        address = self._socket.recv()
        messages = receive(self._socket, self._decoder)
        if wants_receipt := len(messages) > 1:
            with suppress(zmq.ZMQError):  # it has died, and `poll` will say so
                self._socket.send_multipart([address, b""])
        return ADDRESS.unpack(address)[1], messages[-1:], not wants_receipt
