"""The worker's side of the local zmq backend."""

import os
from functools import partial

import zmq

from callq.backend import Message
from callq.wire.framing import Decoder
from callq_backends.processes import child_main
from callq_backends.processes.tokens import Gate
from callq_backends.zeromq import frames, ipc_lines
from callq_backends.zeromq.ipc_lines import IDENTITY, RECEIPT
from callq_backends.zeromq.ipc_ring import ReplyRing


class ZmqChannel:
    def __init__(self, tokens: int, folder: str, identity: int, ring: ReplyRing) -> None:
        self.context, self._ring = zmq.Context(), ring
        orders = frames.socket(self.context, zmq.PULL)
        orders.bind(f"ipc://{folder}/{identity}")
        self.receive = Gate(tokens, partial(ipc_lines.receive, orders, Decoder())).receive
        self._replies = frames.socket(self.context, zmq.DEALER)
        self._replies.routing_id = IDENTITY.pack(True, identity)
        self._replies.reconnect_ivl = 1  # the pool may not be listening yet
        self._replies.connect(f"ipc://{folder}/queue")
        ipc_lines.send(self._replies, [])

    def send(self, message: Message, final: bool) -> None:
        receipt = not (final and self._ring.record(message))
        ipc_lines.send(self._replies, [RECEIPT, message] if receipt else [message])
        if receipt:
            self._replies.recv()


def main(tokens: str, signals: str, folder: str, identity: str, ring: str) -> None:
    channel = ZmqChannel(int(tokens), folder, int(identity), ReplyRing(int(ring)))
    os.close(int(ring))
    child_main.serve(channel, tokens, signals)
    channel.context.destroy()
