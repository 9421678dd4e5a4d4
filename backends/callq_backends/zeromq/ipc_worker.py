"""The worker's side of the local zmq backend."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import zmq

from callq.backend import Message
from callq.wire.framing import Decoder
from callq_backends.processes.tokens import Gate
from callq_backends.zeromq import ipc_sockets, sockets
from callq_backends.zeromq.ipc_ring import ReplyRing
from callq_backends.zeromq.ipc_sockets import IDENTITY, RECEIPT


class ZmqChannel:
    def __init__(self, tokens: int, folder: str, identity: int, ring: ReplyRing) -> None:
        self._context, self._ring = zmq.Context(), ring
        self._sending, self._is_closed = threading.RLock(), False
        orders = sockets.socket(self._context, zmq.PULL)
        orders.bind(f"ipc://{folder}/{identity}")
        self.receive = Gate(tokens, partial(ipc_sockets.receive, orders, Decoder())).receive
        self._replies = sockets.socket(self._context, zmq.DEALER)
        self._replies.routing_id = IDENTITY.pack(True, identity)
        self._replies.reconnect_ivl = 1  # the pool may not be listening yet
        self._replies.connect(f"ipc://{folder}/queue")
        ipc_sockets.send(self._replies, [])

    def send(self, message: Message, final: bool) -> None:
        with self._sending:
            if self._is_closed:
                return
            receipt = not (final and self._ring.record(message))
            ipc_sockets.send(self._replies, [RECEIPT, message] if receipt else [message])
            if receipt:
                self._replies.recv()

    def close(self) -> None:
        """Waits for any thread that is sending, such as the one that answers SIGTERM."""
        self._is_closed = True
        with self._sending:
            self._context.destroy()


@contextmanager
def connect(tokens: int, ring: int, folder: str, identity: str) -> Iterator[ZmqChannel]:
    channel = ZmqChannel(tokens, folder, int(identity), ReplyRing(ring))
    os.close(ring)
    yield channel
    channel.close()
