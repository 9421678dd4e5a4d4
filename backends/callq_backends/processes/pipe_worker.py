"""The worker's side of the subprocess backend."""

import os

from callq.backend import Message
from callq_backends.processes import child_main
from callq_backends.processes.streams import Reader, Writer
from callq_backends.processes.tokens import Gate


class PipeChannel:
    def __init__(self, tokens: int, line: int) -> None:
        self.receive = Gate(tokens, Reader(line).read).receive
        self._writer = Writer(line)

    def send(self, message: Message, final: bool) -> None:
        self._writer.write([message])
        while self._writer.unsent:
            self._writer.flush()


def main(tokens: str, signals: str, line: str) -> None:
    os.set_inheritable(int(line), False)
    child_main.serve(PipeChannel(int(tokens), int(line)), tokens, signals)
