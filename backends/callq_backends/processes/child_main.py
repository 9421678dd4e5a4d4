"""The inside of a `WorkerProcess`."""

import os
from functools import partial

from callq.backend import Channel
from callq.wire.messages import SIGNAL
from callq.worker import process


def serve(channel: Channel, tokens: str, signals: str) -> None:
    for descriptor in (tokens, signals):
        os.set_inheritable(int(descriptor), False)
    process.serve(channel, partial(os.read, int(signals), SIGNAL.size))
