"""Messages over a stream of bytes. Large frames are read straight into their final memory."""

import os
import struct
from collections import deque
from collections.abc import Sequence
from itertools import islice

from callq.backend import Frame, Message
from callq.wire.buffers import allocate

# The number, the length of the head and the count of frames; then their lengths, then the data.
_HEADER = struct.Struct("<QQI")
_READ_SIZE = 1 << 16
_MOST_PIECES = 512  # for one system call


def pieces(message: Message) -> list[Frame]:
    number, head, frames = message
    header = _HEADER.pack(number, len(head), len(frames))
    if not frames and len(head) < _READ_SIZE:
        return [header + head]
    lengths = struct.pack(f"<{len(frames)}Q", *map(len, frames))
    return [header + lengths, head, *(frame for frame in frames if len(frame))]


def _consume(unfinished: deque[Frame], count: int) -> None:
    while count:
        piece = unfinished.popleft()
        if count < len(piece):
            unfinished.appendleft(memoryview(piece)[count:])
            return
        count -= len(piece)


class Writer:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.unsent: deque[Frame] = deque()

    def write(self, messages: Sequence[Message]) -> None:
        """What one system call does not take stays in `unsent`."""
        waiting = bool(self.unsent)
        if len(messages) == 1:
            self.unsent += pieces(messages[0])
        else:
            self.unsent += [piece for message in messages for piece in pieces(message)]
        if not waiting:
            self.flush()

    def flush(self) -> None:
        unsent = self.unsent
        try:
            if len(unsent) == 1:
                count = os.write(self._descriptor, unsent[0])
            else:
                count = os.writev(self._descriptor, list(islice(unsent, _MOST_PIECES)))
        except BlockingIOError:
            return
        _consume(unsent, count)


class Reader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._leftover = b""
        self._partial: Message | None = None
        self._unfilled: deque[Frame] = deque()

    def read(self) -> list[Message]:
        """One system call's worth. Raises EOFError, or BlockingIOError if there is nothing."""
        if self._partial is not None:
            return self._fill()
        data = os.read(self._descriptor, _READ_SIZE)
        if not data:
            raise EOFError
        if self._leftover:
            data = self._leftover + data
        messages: list[Message] = []
        position, size = 0, len(data)
        while size - position >= _HEADER.size:
            number, length, count = _HEADER.unpack_from(data, position)
            start = position + _HEADER.size + 8 * count
            if not count and start + length <= size:
                position = start + length
                messages.append((number, data[start:position], ()))
            elif start > size or (not count and length < _READ_SIZE):
                break
            else:
                lengths = struct.unpack_from(f"<{count}Q", data, position + _HEADER.size)
                position = start + self._begin(number, [length, *lengths], memoryview(data)[start:])
                messages += self._completed()
        self._leftover = data[position:]
        return messages

    def _begin(self, number: int, lengths: list[int], data: memoryview) -> int:
        """Make room for a large message. Returns how much of `data` was part of it."""
        frames = [allocate(length) for length in lengths]
        self._partial = number, frames[0], frames[1:]
        used = 0
        for frame in frames:
            known = data[used : used + len(frame)]
            frame[: len(known)] = known
            used += len(known)
            if len(known) < len(frame):
                self._unfilled.append(frame[len(known) :])
        return used

    def _fill(self) -> list[Message]:
        count = os.readv(self._descriptor, list(islice(self._unfilled, _MOST_PIECES)))
        if not count:
            raise EOFError
        _consume(self._unfilled, count)
        return self._completed()

    def _completed(self) -> list[Message]:
        if self._unfilled or self._partial is None:
            return []
        message, self._partial = self._partial, None
        return [message]
