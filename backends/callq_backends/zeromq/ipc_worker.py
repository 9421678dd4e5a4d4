"""The worker's side of the local zmq backend."""

import os

import zmq

from callq.backend import Message
from callq_backends.processes import child_main
from callq_backends.processes.tokens import Gate
from callq_backends.zeromq import frames, ipc_lines
from callq_backends.zeromq.ipc_lines import ADDRESS, ORDERS, REPLIES, Journal


class ZmqChannel:
    def __init__(self, tokens: int, endpoint: str, identity: int, journal: Journal) -> None:
        self.context, self._journal = zmq.Context(), journal
        self._orders = self._dial(endpoint, ADDRESS.pack(ORDERS, identity))
        self._replies = self._dial(endpoint, ADDRESS.pack(REPLIES, identity))
        self.receive = Gate(tokens, lambda: ipc_lines.receive(self._orders)[1]).receive
        ipc_lines.send(self._orders, [])  # the queue can only send to a peer that it has heard

    def _dial(self, endpoint: str, address: bytes) -> "zmq.Socket[bytes]":
        line: zmq.Socket[bytes] = frames.socket(self.context, zmq.DEALER)
        line.routing_id = address
        line.connect(endpoint)
        return line

    def send(self, message: Message, final: bool) -> None:
        receipt = not (final and self._journal.record(message))
        ipc_lines.send(self._replies, [message], receipt)
        if receipt:
            self._replies.recv()


def main(
    tokens: str, signals: str, lifeline: str, endpoint: str, identity: str, journal: str
) -> None:
    channel = ZmqChannel(int(tokens), endpoint, int(identity), Journal(int(journal)))
    os.close(int(journal))
    child_main.serve(channel, tokens, signals, lifeline)
    channel.context.destroy()
