"""The worker's side of the zmq backend."""

import zmq

from callq.backend import Message
from callq_backends.processes import child_main
from callq_backends.processes.tokens import Gate
from callq_backends.zeromq import frames
from callq_backends.zeromq.frames import ADDRESS, ORDERS, REPORTS


class ZmqChannel:
    def __init__(self, tokens: int, endpoint: str, identity: int) -> None:
        self.context = zmq.Context()
        self._orders, self._reports = (frames.socket(self.context, zmq.DEALER) for _ in "or")
        for line, which in ((self._orders, ORDERS), (self._reports, REPORTS)):
            line.routing_id = ADDRESS.pack(which, identity)
            line.connect(endpoint)
        self.receive = Gate(tokens, lambda: [frames.receive(self._orders)]).receive
        frames.send(self._orders, (0, b"", ()))

    def send(self, message: Message, final: bool) -> None:
        line = self._orders if final else self._reports
        for tracker in frames.send(line, message, track=True):
            tracker.wait()
        if not final:
            line.recv()  # until then it may still be in this process, and a crash would lose it


def main(tokens: str, signals: str, lifeline: str, endpoint: str, identity: str) -> None:
    channel = ZmqChannel(int(tokens), endpoint, int(identity))
    child_main.serve(channel, tokens, signals, lifeline)
    channel.context.destroy()
