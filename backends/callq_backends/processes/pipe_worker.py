"""The worker's side of the subprocess backend."""

import os
from contextlib import nullcontext

from callq.backend import Message
from callq.wire import framing
from callq.wire.messages import LARGE
from callq_backends.processes.streams import Reader, Writer
from callq_backends.processes.tokens import Gate


class PipeChannel:
    def __init__(self, tokens: int, line: int) -> None:
        self.receive = Gate(tokens, Reader(line).read).receive
        self._line, self._writer = line, Writer(line)

    def send(self, message: Message, final: bool) -> None:
        number, head, frames = message
        if frames or len(head) >= LARGE:
            self._writer.write((message,))
            while self._writer.unsent:
                self._writer.flush()
            return
        piece = framing.encode_small(number, head)
        while (count := os.write(self._line, piece)) < len(piece):
            piece = piece[count:]


def connect(tokens: int, line: int) -> "nullcontext[PipeChannel]":
    return nullcontext(PipeChannel(tokens, line))
