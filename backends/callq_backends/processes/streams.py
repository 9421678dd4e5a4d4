"""Reading and writing messages on a descriptor."""

import os
from collections import deque
from collections.abc import Sequence
from itertools import islice

from callq.backend import Frame, Message
from callq.wire import framing

_READ_SIZE = 1 << 16


class Writer:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.unsent: deque[Frame] = deque()

    def write(self, messages: Sequence[Message]) -> None:
        """What one system call does not take stays in `unsent`."""
        waiting = bool(self.unsent)
        self.unsent += framing.encode(messages)
        if not waiting:
            self.flush()

    def flush(self) -> None:
        unsent = self.unsent
        try:
            count = os.writev(self._descriptor, list(islice(unsent, framing.MOST_PIECES)))
        except BlockingIOError:
            return
        framing.consume(unsent, count)


class Reader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._decoder = descriptor, framing.Decoder()

    def read(self) -> list[Message]:
        """One system call's worth. Raises EOFError, or BlockingIOError if there is nothing."""
        if not self._decoder.in_message:
            if data := os.read(self._descriptor, _READ_SIZE):
                return self._decoder.feed(data)
        elif count := os.readv(self._descriptor, self._decoder.spaces()):
            return self._decoder.filled(count)
        raise EOFError
