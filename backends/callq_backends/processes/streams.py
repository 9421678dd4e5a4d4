"""Reading and writing messages on a descriptor."""

import errno
import os
from collections import deque
from collections.abc import Callable, Sequence
from io import FileIO
from itertools import islice
from typing import Any

from callq.backend import Frame, Message
from callq.wire import framing

_READ_SIZE = 1 << 15


class Writer:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._file = descriptor, FileIO(descriptor, "w", closefd=False)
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
        except OSError as error:
            _unless_too_large(error)
            count = self._file.write(unsent[0]) or 0
        framing.consume(unsent, count)


class Reader:
    def __init__(self, descriptor: int, receive: Callable[[int], bytes] | None = None) -> None:
        self._descriptor, self._decoder = descriptor, framing.Decoder()
        self._file = FileIO(descriptor, closefd=False)  # eventlet's `os.read` would wait
        self._receive = receive or self._file.read

    def read(self) -> list[Message]:
        """The messages that have come. Raises EOFError, or BlockingIOError instead of waiting."""
        if not self._decoder.in_message:
            if not (data := self._receive(_READ_SIZE)):
                raise BlockingIOError if data is None else EOFError
            if (messages := self._decoder.feed(data)) or not self._decoder.in_message:
                return messages
        spaces: list[Any] = self._decoder.spaces()
        try:
            count = os.readv(self._descriptor, spaces)
        except OSError as error:
            _unless_too_large(error)
            count = self._file.readinto(spaces[0])
        if count:
            return self._decoder.filled(count)
        raise BlockingIOError if count is None else EOFError


def _unless_too_large(error: OSError) -> None:
    """Raise, unless macOS refused 2 GiB of pieces. Python caps a call with one piece itself."""
    if error.errno != errno.EINVAL:
        raise error
