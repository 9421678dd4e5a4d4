"""A TCP connection to a queue, from a supervisor or from a client."""

import itertools
import selectors
import socket
import time
from collections.abc import Callable
from typing import Any

import zmq

from callq.backend import Frame
from callq.errors import CallqError
from callq_backends.remote.addresses import Address
from callq_backends.remote.log_once import LogOnce
from callq_backends.remote.notes import BEATS
from callq_backends.zeromq import sockets, tcp_sockets
from callq_backends.zeromq.keys import Key
from callq_backends.zeromq.tcp_sockets import DONT_WAIT, HANG_UP, MOST_CHUNKS, OPEN, PROBE

_ANSWER_SECONDS = 10.0
_LONGEST_PAUSE = 2.0
# A queue that closes in the middle of a handshake looks like a wrong key, but only once.
_MOST_REJECTIONS = 2
_ZEROMQ_GREETING = b"\xff"
_A_WEEK_IN_MS = 7 * 86_400_000


class Dealer:
    """One connection, never made again: the queue may have given its tasks to others."""

    def __init__(
        self, context: "zmq.Context[Any]", address: Address, key: Key, liveness: float | None = None
    ) -> None:
        sock = self._socket = tcp_sockets.make_socket(context, zmq.DEALER)
        sock.curve_serverkey = key.pair("queue")[0]
        sock.curve_publickey, sock.curve_secretkey = key.pair("worker")
        sock.ipv6 = address.is_ipv6
        sock.reconnect_ivl = _A_WEEK_IN_MS  # "never" would drop the queue's last messages
        if liveness is not None:
            tcp_sockets.keep_alive(sock, liveness, liveness - liveness / BEATS)
            # A heartbeat that finds no room in the socket is never missed, so the kernel helps.
            sock.tcp_maxrt = int(2000 * liveness)
        self._monitor = tcp_sockets.Monitor(
            sock, zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        )
        self.descriptors = [sock.getsockopt(zmq.FD), self._monitor.socket.getsockopt(zmq.FD)]
        self._outbox = tcp_sockets.Outbox(lambda chunk: sock.send(chunk, DONT_WAIT))
        self._is_closed = False
        sock.connect(str(address))
        sock.send(PROBE if liveness is None else OPEN)

    def send(self, pieces: list[Frame]) -> None:
        self._outbox.unsent += pieces

    def flush(self) -> bool:
        return self._outbox.flush()

    def receive(self) -> list[bytes]:
        self._is_closed |= any(list(self._monitor.events()))
        chunks: list[bytes] = []
        while len(chunks) < MOST_CHUNKS and sockets.has_input(self._socket):
            if (chunk := self._socket.recv()) == HANG_UP:
                self._is_closed = True
            else:
                chunks.append(chunk)
        if self._is_closed and not chunks:
            raise EOFError
        return chunks

    def wait(self, seconds: float) -> list[bytes]:
        """Wait for chunks, without `zmq.select`, which under gevent would stop every greenlet."""
        until = time.monotonic() + seconds
        with selectors.DefaultSelector() as selector:
            for descriptor in self.descriptors:
                selector.register(descriptor, selectors.EVENT_READ)
            while not (chunks := self.receive()) and (left := until - time.monotonic()) > 0:
                selector.select(left)
        return chunks

    def close(self) -> None:
        self._monitor.close()
        self._socket.close()


def dial(
    context: "zmq.Context[Any]",
    address: Address,
    key: Key,
    patient: bool,
    pause: Callable[[float], None] = time.sleep,
) -> Dealer:
    """Connect to a queue. If `patient`, wait for as long as nothing listens there.

    `pause` waits between two attempts, and may raise to end them.
    """
    rejections, warnings = 0, LogOnce()
    for attempt in itertools.count(1):
        try:
            found = _find(address)
            if answer := _ask_liveness(context, found, key):
                break
        except OSError as error:
            if not patient:
                raise CallqError(f"cannot reach the queue at {address}: {error}") from error
            rejections = 0
            if not isinstance(error, ConnectionRefusedError):  # which only means "not yet"
                warnings.add(f"still waiting for the queue at {address}: {error}")
                warnings.log()
        except EOFError:
            if (rejections := rejections + 1) > _MOST_REJECTIONS:
                raise CallqError(
                    f"authentication with the queue at {address} failed: wrong key. "
                    "Both ends need copies of the same key file"
                ) from None
        pause(min(0.05 * (rejections or attempt), _LONGEST_PAUSE))
    return Dealer(context, found, key, float(answer[0]))


def _find(address: Address) -> Address:
    """Resolve the host, and check with a plain socket that ZeroMQ listens there.

    ZeroMQ itself cannot tell a wrong key from a tunnel with no queue behind it yet.
    """
    with socket.create_connection(address, _ANSWER_SECONDS) as probe:
        found = address._replace(host=probe.getpeername()[0])
        if probe.recv(1) != _ZEROMQ_GREETING:
            raise ConnectionError("what answers there is not a callq queue")
    return found


def _ask_liveness(context: "zmq.Context[Any]", address: Address, key: Key) -> list[bytes]:
    """Raises EOFError if the key is refused. Returns no answer if the queue is too busy."""
    dealer = Dealer(context, address, key)
    try:
        return dealer.wait(_ANSWER_SECONDS)
    finally:
        dealer.close()
