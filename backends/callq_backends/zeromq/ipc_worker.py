"""The worker's side of the local zmq backend."""

import os
from functools import partial

import zmq

from callq.backend import Message
from callq.wire.framing import Decoder
from callq_backends.processes import child_main
from callq_backends.processes.tokens import Gate
from callq_backends.zeromq import frames, ipc_lines
from callq_backends.zeromq.ipc_lines import ADDRESS, ORDERS, RECEIPT, REPLIES
from callq_backends.zeromq.ipc_ring import ReplyRing


class ZmqChannel:
    def __init__(self, tokens: int, endpoint: str, identity: int, ring: ReplyRing) -> None:
        self.context, self._ring = zmq.Context(), ring
        self._orders = self._dial(endpoint, ADDRESS.pack(ORDERS, identity))
        self._replies = self._dial(endpoint, ADDRESS.pack(REPLIES, identity))
        self.receive = Gate(tokens, partial(ipc_lines.receive, self._orders, Decoder())).receive
        ipc_lines.send(self._orders, [])  # the queue can only send to a peer that it has heard

    def _dial(self, endpoint: str, address: bytes) -> "zmq.Socket[bytes]":
        line: zmq.Socket[bytes] = frames.socket(self.context, zmq.DEALER)
        line.routing_id = address
        line.reconnect_ivl = 1  # the pool may not be listening yet
        line.connect(endpoint)
        return line

    def send(self, message: Message, final: bool) -> None:
        receipt = not (final and self._ring.record(message))
        ipc_lines.send(self._replies, [RECEIPT, message] if receipt else [message])
        if receipt:
            self._replies.recv()


def main(tokens: str, signals: str, endpoint: str, identity: str, ring: str) -> None:
    channel = ZmqChannel(int(tokens), endpoint, int(identity), ReplyRing(int(ring)))
    os.close(int(ring))
    child_main.serve(channel, tokens, signals)
    channel.context.destroy()
