"""The worker's side of the subprocess backend."""

import os
from contextlib import nullcontext

from callq.backend import Message
from callq.wire import framing
from callq.wire.messages import LARGE
from callq_backends.processes.streams import Reader, Writer
from callq_backends.processes.tokens import Gate


class PipeChannel:
    def __init__(self, tokens: int, descriptor: int) -> None:
        self.receive = Gate(tokens, Reader(descriptor).read).receive
        self._descriptor, self._writer = descriptor, Writer(descriptor)

    def send(self, message: Message, final: bool) -> None:
        number, head, frames = message
        if frames or len(head) >= LARGE:
            self._writer.write((message,))
            while self._writer.unsent:
                self._writer.flush()
            return
        piece = framing.encode_small(number, head)
        while (count := os.write(self._descriptor, piece)) < len(piece):
            piece = piece[count:]


def connect(tokens: int, descriptor: int) -> "nullcontext[PipeChannel]":
    return nullcontext(PipeChannel(tokens, descriptor))
