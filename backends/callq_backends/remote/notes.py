"""What a relay and a supervisor tell each other, over any ordered stream of bytes.

A note is a message whose head is a JSON list that starts with its kind. Neither reads the frames.
The messages for or from a worker follow their note as they are, so a burst costs only one note.
Every version must keep this framing, "hello" and "end", or it could not refuse another.
A change to any other note needs a new `messages.PROTOCOL`.

from a supervisor                           from the relay
hello    about                              welcome  liveness, folder, path
joined   identity, pid                      launch   identity, worker, env, capture,
                                                     preload, generation + settings
messages identity, count                    messages identity, count
recalled identity, last                     recall   identity
printed  identity, stream + data            signal   identity + data
lost     identity, exitcode, last, reason   kill     identity, gently
beat                                        pause    identity, paused
draining                                    end      why, or null if all is well
"""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

from callq.backend import Frame, Message
from callq.wire import framing

# A note's fields, and either its frames or the messages that follow it.
Note: TypeAlias = tuple[list[Any], Sequence[Any]]

# The liveness limit is counted in beats, so a pause of the counting process costs only one beat.
BEATS = 5


def pack(*fields: Any, frames: Sequence[Frame] = ()) -> list[Frame]:
    return framing.encode([(0, json.dumps(fields).encode(), frames)])


def pack_messages(identity: int, messages: Sequence[Message]) -> list[Frame]:
    return framing.encode([(0, b'["messages",%d,%d]' % (identity, len(messages)), ()), *messages])


class Unpacker:
    def __init__(self) -> None:
        self._decoder = framing.Decoder()
        self._identity = self._due = 0  # the current burst's worker, and its messages still due

    def feed(self, data: Frame) -> Iterator[Note]:
        """The notes that these bytes complete. Messages do not wait for the rest of their burst."""
        arrived = iter(self._decoder.feed(data))
        while True:
            if messages := list(islice(arrived, self._due)):
                self._due -= len(messages)
                yield ["messages", self._identity], messages
            if (note := next(arrived, None)) is None:
                return
            match fields := json.loads(str(note[1], "ascii")):
                case ["messages", identity, count]:
                    self._identity, self._due = identity, count
                case _:
                    yield fields, note[2]
