"""What the two ends of a TCP connection share.

A supervisor or a client sends PROBE, and is told the liveness limit, which ZeroMQ must know before
it dials. It then dials again and sends OPEN. After that both send chunks, or HANG_UP.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import zmq

from callq.backend import Frame
from callq.wire import framing
from callq_backends.remote.notes import BEATS
from callq_backends.zeromq import sockets

PROBE, OPEN, HANG_UP = b"knock", b"open", b""

# Each chunk is a sign of life, so it must cross even a slow link well within the liveness limit.
CHUNK_BYTES = 1 << 15
MOST_CHUNKS = 128  # the most that ZeroMQ holds for one peer, and that one call moves
# A ROUTER cannot say which peer has room again, so full ones are tried this often.
RETRY_SECONDS = 0.002
DONT_WAIT = int(zmq.DONTWAIT)


def make_socket(context: "zmq.Context[Any]", kind: int) -> Any:
    made = sockets.socket(context, kind)
    made.sndhwm = MOST_CHUNKS
    made.maxmsgsize = 2 * CHUNK_BYTES  # which also bounds what a stranger can make us hold
    return made


def keep_alive(sock: Any, liveness: float, timeout: float) -> None:
    """ZeroMQ's own thread sends and answers these heartbeats, whoever holds the GIL."""
    sock.heartbeat_ivl = int(liveness * 1000 / BEATS)
    sock.heartbeat_timeout = int(timeout * 1000)


class Monitor:
    """What happens to the connections of a socket."""

    def __init__(self, sock: Any, events: int) -> None:
        endpoint = f"inproc://monitor-{sock.underlying}-{id(self)}"
        sock.monitor(endpoint, events)
        self._watched = sock
        self.socket = sockets.socket(sock.context, zmq.PAIR)
        self.socket.connect(endpoint)

    def events(self) -> Iterator[tuple[int, int]]:
        """Yields each event with its value, which for a disconnection is the descriptor."""
        while sockets.has_input(self.socket):
            yield struct.unpack("=HI", self.socket.recv_multipart()[0])

    def close(self) -> None:
        self._watched.monitor(None, 0)  # first, or ZeroMQ's thread would block on its next event
        self.socket.close()


class Outbox:
    """Bytes that ZeroMQ has no room for yet. They are not copied until it has."""

    def __init__(self, send_chunk: Callable[[bytes], object]) -> None:
        self._send_chunk = send_chunk
        self.unsent: deque[Frame] = deque()

    def flush(self) -> bool:
        """Returns whether everything has gone."""
        for _ in range(MOST_CHUNKS):
            if not self.unsent:
                break
            chunk = framing.take(self.unsent, CHUNK_BYTES)
            try:
                self._send_chunk(chunk)
            except zmq.Again:
                self.unsent.appendleft(chunk)
                break
        return not self.unsent
