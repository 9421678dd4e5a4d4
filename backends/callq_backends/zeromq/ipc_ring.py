"""Keeping a worker's last replies through its crash.

ZeroMQ sends in the background, so what a worker has just sent dies with it. A small reply is
therefore also written to a ring, which the pool reads after a crash. For anything else the worker
waits for a receipt.
"""

import mmap
import struct
from collections.abc import Iterator
from typing import BinaryIO, Self

from callq.backend import Message

_ENTRY = struct.Struct("<QQH")  # a serial, the message's number, and the length of its head
_SLOT = 4096  # room for an embedding
_SLOTS = 320  # more than a worker is ever sent ahead


class ReplyRing:
    """A ring of a worker's latest small replies, in a file that both ends map."""

    SIZE = _SLOT * _SLOTS
    count = 0  # entries written (in the worker), or received as messages (in the pool)

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, self.SIZE)

    @classmethod
    def create(cls, file: BinaryIO) -> Self:
        # Not sparse: a full disk must show now, and not as SIGBUS in the worker.
        unwritten = cls.SIZE
        while unwritten:
            unwritten -= file.write(bytes(unwritten))
        return cls(file.fileno())

    def record(self, message: Message) -> bool:
        """Returns False if the message does not fit."""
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

    def undelivered(self) -> Iterator[Message]:
        while True:
            self.count += 1
            start = self.count % _SLOTS * _SLOT
            serial, number, length = _ENTRY.unpack_from(self._memory, start)
            if serial != self.count:
                return
            yield number, self._memory[start + _ENTRY.size : start + _ENTRY.size + length], ()

    def close(self) -> None:
        self._memory.close()
