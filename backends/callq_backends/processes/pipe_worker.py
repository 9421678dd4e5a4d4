"""The worker's side of the subprocess backend."""

import os
from contextlib import nullcontext

from callq.backend import Message
from callq.wire import framing
from callq.wire.messages import LARGE
from callq_backends.processes.streams import Reader
from callq_backends.processes.tokens import Gate


class PipeChannel:
    def __init__(self, tokens: int, line: int) -> None:
        self.receive = Gate(tokens, Reader(line).read).receive
        self._line = line

    def send(self, message: Message, final: bool) -> None:
        number, head, frames = message
        if frames or len(head) >= LARGE:
            pieces = framing.encode((message,))
        else:
            pieces = [framing.encode_small(number, head)]
        for piece in pieces:
            while (count := os.write(self._line, piece)) < len(piece):
                piece = memoryview(piece)[count:]


def connect(tokens: int, line: int) -> "nullcontext[PipeChannel]":
    return nullcontext(PipeChannel(tokens, line))
