"""What a relay and a supervisor tell each other, over any ordered stream of bytes.

A note is a message whose head is a JSON list that starts with its kind. Neither reads the frames.
Every version must keep this framing, "hello" and "end", or it could not refuse another.
A change to any other note needs a new `messages.PROTOCOL`.

from a supervisor                           from the relay
hello    about                              welcome  liveness, folder, path
joined   identity, pid                      launch   identity, worker, env, capture,
                                                     preload, generation + settings
message  identity, number + head, frames    message  identity, number + head, frames
printed  identity, stream + data            signal   identity + data
lost     identity, exitcode, last, reason   kill     identity, gently
beat                                        pause    identity, paused
draining                                    end      why, or null if all is well
"""

import json
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from callq.backend import Frame, Message
from callq.wire import framing, messages

Note: TypeAlias = tuple[list[Any], Sequence[Frame]]

# The liveness limit is counted in beats, so that a pause of the one who counts costs only one.
BEATS = 5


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
    return framing.encode([(0, json.dumps(fields).encode(), frames)])


def pack_message(identity: int, message: Message) -> list[Frame]:
    number, head, frames = message
    return pack("message", identity, number, frames=[head, *frames])


def unpack(decoder: framing.Decoder, data: Frame) -> list[Note]:
    """The notes that these bytes complete."""
    return [(json.loads(str(head, "ascii")), frames) for _, head, frames in decoder.feed(data)]
