"""The worker's side of the subprocess backend."""

import _socket  # `socket` is slower to import, and gevent replaces it
import os
from collections.abc import Iterator
from contextlib import contextmanager

from callq.backend import Message
from callq.wire import framing
from callq.wire.messages import LARGE
from callq_backends.processes.streams import Reader, Writer
from callq_backends.processes.tokens import Gate


class PipeChannel:
    def __init__(self, tokens: int, end: _socket.socket) -> None:
        self._socket, self._descriptor = end, end.fileno()
        # A pipeline's tracer stops a large `read`, but not `recv`.
        self.receive = Gate(tokens, Reader(self._descriptor, end.recv).read).receive
        self._writer = Writer(self._descriptor)

    def send(self, message: Message, final: bool) -> None:
        number, head, frames = message
        if frames or len(head) >= LARGE:
            self._writer.write((message,))
            while self._writer.unsent:
                self._writer.flush()
            return
        piece = framing.encode_small(number, head)
        try:  # A pipeline's tracer stops every call that may wait, so try without waiting.
            sent = self._socket.send(piece, _socket.MSG_DONTWAIT)
        except OSError:  # The socket is full, or the worker is exiting and has detached it.
            sent = 0
        while sent < len(piece):
            sent += os.write(self._descriptor, piece[sent:])


@contextmanager
def connect(tokens: int, descriptor: int) -> Iterator[PipeChannel]:
    end = _socket.socket(fileno=descriptor)
    end.setblocking(True)  # a fork of the caller may have a default timeout
    try:
        yield PipeChannel(tokens, end)
    finally:
        end.detach()  # the descriptor stays open until the process exits
