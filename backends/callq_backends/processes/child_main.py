"""The inside of a `Child`."""

import os
from functools import partial

from callq.backend import Channel
from callq.wire.messages import SIGNAL
from callq.worker import process


def serve(channel: Channel, tokens: str, signals: str, lifeline: str) -> None:
    for descriptor in (tokens, signals, lifeline):
        os.set_inheritable(int(descriptor), False)
    process.serve(channel, partial(os.read, int(signals), SIGNAL.size), int(lifeline))
