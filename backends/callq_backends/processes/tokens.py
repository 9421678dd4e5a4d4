"""Start tokens, which make sending revocable.

A token is a message's number, in a pipe that both ends can read. A worker starts a message only
once it has taken that token, so whatever the queue drains from the pipe will never start.
"""

import fcntl
import os
import select
import struct
import sys
import termios
from collections import deque
from collections.abc import Callable, Sequence
from io import FileIO
from time import perf_counter

from callq.backend import Message

TOKEN = struct.Struct("<Q")

_SHORT_WAIT = 150e-6  # seconds


class Tokens:
    """The queue's end."""

    def __init__(self) -> None:
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self.reading, self.writing = FileIO(reading), FileIO(writing, "w")

    def grant(self, messages: Sequence[Message]) -> None:
        # A window of tokens is smaller than PIPE_BUF, so it is written whole and never blocks.
        self.writing.write(b"".join([TOKEN.pack(message[0]) for message in messages if message[0]]))

    def untaken(self) -> int:
        size = fcntl.ioctl(self.reading, termios.FIONREAD, bytes(4))
        return int.from_bytes(size, sys.byteorder) // TOKEN.size

    def take_one(self) -> None:
        """Make the next message count as started."""
        self.reading.read(TOKEN.size)

    def revoke(self) -> int | None:
        """Returns the highest number that may have started, or None if all may have."""
        drained = self.reading.read(1 << 16)
        return int(TOKEN.unpack_from(drained)[0]) - 1 if drained else None


class Gate:
    """The worker's end. `read` waits for more of the messages that were sent."""

    def __init__(self, descriptor: int, read: Callable[[], Sequence[Message]]) -> None:
        self._pipe, self._read = FileIO(descriptor, closefd=False), read
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self._messages: deque[Message] = deque()
        self._token, self._last_wait = 0, 0.0

    def receive(self) -> Message:
        messages, token = self._messages, self._token
        while not token:
            if not messages:
                self._wait()
            if data := self._pipe.read(TOKEN.size):
                token = TOKEN.unpack(data)[0]
            elif data is not None:
                raise EOFError
            elif messages:
                self._poll.poll()
        while True:
            while not messages:
                messages += self._read()
            message = messages.popleft()
            if message[0] == token or not message[0]:
                self._token = token - message[0]
                return message

    def _wait(self) -> None:
        """Wait for a token. While orders follow replies closely, spin briefly before sleeping.

        That happens when each call needs the last one's result, as in a solver or a simulator's
        steps. A worker that slept there would be woken on another core each time, with cold caches.
        """
        began = perf_counter()
        while self._last_wait < _SHORT_WAIT and perf_counter() - began < _SHORT_WAIT:
            if self._poll.poll(0):
                break
            os.sched_yield()
        else:
            self._poll.poll()
        self._last_wait = perf_counter() - began
