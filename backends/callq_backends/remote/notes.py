"""What a relay and a supervisor tell each other, over any ordered stream of bytes.

A note is a JSON list that starts with its kind, followed by frames that neither of them reads.
Every version must keep this framing, "hello" and "end", or it could not refuse another.
A change to any other note needs a new `messages.PROTOCOL`.

from a supervisor                           from the relay
hello    about                              welcome  liveness, folder, path
joined   identity, pid                      launch   identity, worker, env, capture
message  identity, number + head, frames    message  identity, number + head, frames
printed  identity, stream + data            signal   identity + data
lost     identity, exitcode, last, reason   kill     identity, gently
beat                                        end      why, or null if all is well
draining
"""

import json
import struct
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from callq.backend import Frame, Message
from callq.wire import messages
from callq.wire.buffers import allocate

Note: TypeAlias = tuple[list[Any], list[memoryview]]

# The liveness limit is counted in beats, so that a pause of the one who counts costs only one.
BEATS = 5

_COUNT = struct.Struct("<I")


def versions() -> dict[str, str]:
    """What must match. A function pickled by another minor version loads, and then crashes."""
    python = f"{sys.version_info[0]}.{sys.version_info[1]} ({sys.implementation.name})"
    return {"callq protocol": str(messages.PROTOCOL), "Python": python}


def mismatch(host: str, theirs: dict[str, str]) -> str | None:
    for what, ours in versions().items():
        if (other := theirs.get(what)) != ours:
            return f"the queue runs {what} {ours}, but the worker on {host} runs {what} {other}"
    return None


def pack(*fields: Any, frames: Sequence[Frame] = ()) -> list[Frame]:
    text = json.dumps(fields).encode()
    lengths = struct.pack(f"<I{len(frames) + 1}Q", len(frames) + 1, len(text), *map(len, frames))
    return [lengths + text, *filter(len, frames)]


def pack_message(identity: int, message: Message) -> list[Frame]:
    number, head, frames = message
    return pack("message", identity, number, frames=[head, *frames])


def take_chunk(unsent: deque[Frame], most: int) -> bytes:
    pieces = []
    while unsent and most:
        piece = unsent.popleft()
        if len(piece) > most:
            unsent.appendleft(memoryview(piece)[most:])
            piece = memoryview(piece)[:most]
        pieces.append(piece)
        most -= len(piece)
    return b"".join(pieces)


class Assembler:
    """Puts notes back together, with each frame in writable memory of its own."""

    def __init__(self) -> None:
        self._notes: list[Note] = []
        self._spaces = _parse(self._notes)
        self._space = next(self._spaces)

    def feed(self, data: Frame) -> list[Note]:
        unread, space = memoryview(data), self._space
        while unread:
            size = min(len(unread), len(space))
            space[:size] = unread[:size]
            unread, space = unread[size:], space[size:]
            while not space:
                space = next(self._spaces)
        self._space = space
        notes = self._notes.copy()
        self._notes.clear()
        return notes


def _parse(notes: list[Note]) -> Iterator[memoryview]:
    """Yields the memory that the next bytes belong in."""
    start = allocate(_COUNT.size)
    while True:
        yield start
        (count,) = _COUNT.unpack(start)
        yield (lengths := allocate(8 * count))
        parts = [allocate(length) for length in struct.unpack(f"<{count}Q", lengths)]
        yield from parts
        notes.append((json.loads(str(parts[0], "ascii")), parts[1:]))
        del parts  # or a large result would be held until the next note
