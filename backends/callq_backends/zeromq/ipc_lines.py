"""What the two ends of the local zmq backend agree on.

ZeroMQ sends in the background, so what a worker has just sent dies with it. A small reply is
therefore also written to a journal, which the queue reads after a crash. For anything else the
worker waits for a receipt.
"""

import marshal
import mmap
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from callq.backend import Message
from callq_backends.zeromq import frames

# A worker dials twice, so that any of its threads can wait for a receipt.
ADDRESS = struct.Struct("<BQ")
ORDERS, REPLIES = 1, 2

_ENTRY = struct.Struct("<QQH")  # its serial, the message's number, and the length of the head
_SLOT = 1024
_SLOTS = 512  # more than a worker is ever sent ahead


def send(line: Any, messages: Sequence[Message], receipt: bool = False) -> None:
    """As one ZeroMQ message. Large frames are not copied."""
    contents = [(number, head, len(large)) for number, head, large in messages]
    parts = [frame for message in messages for frame in message[2]]
    frames.send(line, marshal.dumps((receipt, contents), 2), frames.MORE if parts else 0)
    for position, frame in enumerate(parts, 1):
        frames.send(line, frame, frames.MORE if position < len(parts) else 0, False)


def receive(line: Any) -> tuple[bool, list[Message]]:
    """Whether the sender waits for a receipt, and the messages."""
    receipt, contents = marshal.loads(line.recv())
    return receipt, [
        (number, head, [line.recv(copy=False).buffer for _ in range(count)] if count else ())
        for number, head, count in contents
    ]


class Journal:
    """A ring of a worker's latest small replies, in a file that both ends map."""

    SIZE = _SLOT * _SLOTS
    count = 0  # of the entries written, or of those whose message has arrived

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, self.SIZE)

    def record(self, message: Message) -> bool:
        """False if it does not fit."""
        number, head, large = message
        if large or _ENTRY.size + len(head) > _SLOT:
            return False
        self.count += 1
        start = self.count % _SLOTS * _SLOT
        self._memory[start + _ENTRY.size : start + _ENTRY.size + len(head)] = head
        # The serial last, since it marks the entry as whole.
        _ENTRY.pack_into(self._memory, start, 0, number, len(head))
        struct.pack_into("<Q", self._memory, start, self.count)
        return True

    def unheard(self) -> Iterator[Message]:
        while True:
            self.count += 1
            start = self.count % _SLOTS * _SLOT
            serial, number, length = _ENTRY.unpack_from(self._memory, start)
            if serial != self.count:
                return
            yield number, self._memory[start + _ENTRY.size : start + _ENTRY.size + length], ()

    def close(self) -> None:
        self._memory.close()
