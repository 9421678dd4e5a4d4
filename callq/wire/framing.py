"""Messages as a stream of bytes. Every transport uses this codec, which does no I/O itself.

A message is a header (its number, the length of its head, its count of frames), the length of each
frame, the head, and the frames. Large frames are never joined to anything: the encoder passes them
on as they are, and the decoder offers their final memory to be read into.
"""

import struct
from collections import deque
from collections.abc import Iterable
from itertools import islice

from callq.backend import Frame, Message
from callq.wire.buffers import allocate
from callq.wire.messages import LARGE

_HEADER = struct.Struct("<QQI")
_SIZE = _HEADER.size
_MOST_FRAMES = 1 << 26  # a higher count means that the peer is not callq
MOST_PIECES = 512  # the most buffers to pass to one system call


def encode_small(number: int, head: Frame) -> bytes:
    """A message with no frames, in one piece."""
    return _HEADER.pack(number, len(head), 0) + head


def encode(messages: Iterable[Message]) -> list[Frame]:
    """The pieces to send, in order. Small messages that follow each other become one piece."""
    pieces: list[Frame] = []
    small: list[Frame] = []
    for number, head, frames in messages:
        small.append(_HEADER.pack(number, len(head), len(frames)))
        if not frames and len(head) < LARGE:
            small.append(head)
            continue
        small.append(struct.pack(f"<{len(frames)}Q", *map(len, frames)))
        for part in (head, *frames):
            if len(part) >= LARGE:
                pieces += (b"".join(small), part) if small else (part,)
                small = []
            elif len(part):
                small.append(part)
    if small:
        pieces.append(b"".join(small))
    return pieces


def consume(pieces: deque[Frame], count: int) -> None:
    """Drop the first `count` bytes."""
    while count:
        piece = pieces.popleft()
        if count < len(piece):
            pieces.appendleft(memoryview(piece)[count:])
            return
        count -= len(piece)


def take(pieces: deque[Frame], most: int) -> bytes:
    """Remove and return up to `most` bytes, for a transport that needs them in small chunks."""
    parts, room = [], most
    for piece in pieces:
        parts.append(memoryview(piece)[:room])
        if not (room := room - len(parts[-1])):
            break
    consume(pieces, most - room)
    return b"".join(parts)


class Decoder:
    """Puts messages back together from bytes that may be cut anywhere.

    Give it bytes with `feed`. While `in_message` is true, a reader can save a copy by reading into
    `spaces` and calling `filled`.
    """

    def __init__(self) -> None:
        self._leftover = b""  # an incomplete header, or an incomplete small message
        self.number = 0  # the number of the message that is arriving
        self._parts: list[Frame] = []  # the head and frames of the message that is arriving
        self._unfilled: deque[Frame] = deque()

    @property
    def in_message(self) -> bool:
        return bool(self._unfilled)

    def feed(self, data: Frame) -> list[Message]:
        """Returns the messages that are now whole. Raises ValueError on bytes that are not ours."""
        if type(data) is bytes and len(data) >= _SIZE and not self._leftover and not self._unfilled:
            number, length, count = _HEADER.unpack_from(data)
            if _SIZE + length == len(data) and not count:  # the usual case, when tasks are few
                return [(number, data[_SIZE:], ())]
        messages: list[Message] = []
        if self._unfilled:
            data = self._fill(memoryview(data), messages)
        if self._leftover or type(data) is not bytes:
            data = self._leftover + data
        position, size = 0, len(data)
        while size - position >= _SIZE:
            number, length, count = _HEADER.unpack_from(data, position)
            start = position + _SIZE + 8 * count
            if not count and start + length <= size:
                position = start + length
                messages.append((number, data[start:position], ()))
            elif count > _MOST_FRAMES:
                raise ValueError("the other end does not speak this version of callq's protocol")
            elif start > size or (not count and length < LARGE):
                break
            else:
                lengths = struct.unpack_from(f"<{count}Q", data, position + _SIZE)
                self.number, self._parts = number, [allocate(n) for n in (length, *lengths)]
                self._unfilled.extend(filter(len, self._parts))
                position = size - len(self._fill(memoryview(data)[start:], messages))
        self._leftover = data[position:]
        return messages

    def adopt(self, piece: memoryview) -> list[Message]:
        """As `feed`, for a whole piece of `encode`'s in writable memory that we may keep."""
        if not self._unfilled or len(self._unfilled[0]) != len(piece) or len(piece) < LARGE:
            return self.feed(piece)
        self._parts = [piece if part is self._unfilled[0] else part for part in self._parts]
        return self.filled(len(piece))

    def spaces(self) -> list[Frame]:
        return list(islice(self._unfilled, MOST_PIECES))

    def filled(self, count: int) -> list[Message]:
        consume(self._unfilled, count)
        if self._unfilled:
            return []
        (head, *frames), self._parts = self._parts, []
        return [(self.number, head, frames)]

    def _fill(self, data: memoryview, messages: list[Message]) -> memoryview:
        """Copy in what belongs to the message that is arriving, and return the rest."""
        used = 0
        for space in self._unfilled:
            known = data[used : used + len(space)]
            memoryview(space)[: len(known)] = known
            if (used := used + len(known)) == len(data):
                break
        messages += self.filled(used)
        return data[used:]
