"""The queue's TCP socket. It passes on only bytes from peers that hold the key."""

import hmac
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import inf

import zmq
from zmq.utils import z85

from callq.backend import Frame
from callq.errors import CallqError
from callq_backends.remote import addresses
from callq_backends.remote.addresses import Address
from callq_backends.zeromq import sockets, tcp_sockets
from callq_backends.zeromq.keys import Key
from callq_backends.zeromq.tcp_sockets import DONT_WAIT, HANG_UP, OPEN, PROBE, RETRY_SECONDS

_MOST_PER_CALL = 256


class Router:
    """Not thread-safe."""

    has_unread = False  # input may wait unsignalled, since the descriptors are edge-triggered

    def __init__(self, address: Address, key: Key, liveness: float) -> None:
        self._liveness = liveness
        self._admitted = z85.decode(key.pair("worker")[0])
        self._outboxes: dict[bytes, tcp_sockets.Outbox] = {}
        self.backed_up: set[bytes] = set()  # peers with bytes that ZeroMQ has no room for
        self._peers: dict[int, bytes] = {}  # by descriptor, which is all that the monitor tells
        self._departed: list[bytes] = []
        self._context = zmq.Context()
        # Without this ZAP handler, CURVE would admit any client that knows the public key.
        self._authenticator = sockets.socket(self._context, zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._socket = tcp_sockets.make_socket(self._context, zmq.ROUTER)
        self._monitor = tcp_sockets.Monitor(self._socket, zmq.EVENT_DISCONNECTED)
        watched = self._authenticator, self._socket, self._monitor.socket
        self.descriptors: list[int] = [each.getsockopt(zmq.FD) for each in watched]
        try:
            self.bound = self._listen(address.bindable(), key)
        except (OSError, zmq.ZMQError) as error:
            self.close()
            raise CallqError(f"cannot listen on {address}: {error.strerror}") from None

    def _listen(self, address: Address, key: Key) -> Address:
        socket = self._socket
        socket.curve_server, socket.curve_secretkey = True, key.pair("queue")[1]
        socket.zap_domain, socket.zap_enforce_domain = b"callq", True
        socket.router_mandatory, socket.ipv6, socket.backlog = True, address.is_ipv6, 4096
        # Twice the limit, so that a relay gives up on a silent supervisor before ZeroMQ does.
        tcp_sockets.keep_alive(socket, self._liveness, 2 * self._liveness)
        socket.bind(str(address))
        return addresses.parse(socket.last_endpoint.decode())

    def longest_wait(self) -> float:
        return 0.0 if self.has_unread else RETRY_SECONDS if self.backed_up else inf

    def send(self, peer: bytes, pieces: list[Frame]) -> None:
        if outbox := self._outboxes.get(peer):
            outbox.unsent += pieces
            self._flush(peer)
            self.has_unread = self.has_unread or sockets.has_input(self._socket)

    def hang_up(self, peer: bytes) -> None:
        if self._outboxes.pop(peer, None):
            self.backed_up.discard(peer)
            self._answer(peer, HANG_UP)
            self.has_unread = True  # the send may have swallowed an edge

    def exchange(self) -> Iterator[tuple[bytes, bytes | None]]:
        """Send what waits, and yield each peer's chunks, then None when it has gone."""
        for peer in list(self.backed_up):
            self._flush(peer)
        while sockets.has_input(self._authenticator):
            self._check_credentials()
        self._note_departures()
        for _ in range(_MOST_PER_CALL):
            self.has_unread = sockets.has_input(self._socket)
            if not self.has_unread:
                break
            if (peer := self._socket.recv()) not in self._outboxes:
                self._on_new_peer(peer)
            else:
                yield peer, self._socket.recv()
        while self._departed and not self.has_unread:  # a peer's last chunks come before its None
            yield self._departed.pop(), None

    def _check_credentials(self) -> None:
        version, request, _, _, _, mechanism, *credentials = self._authenticator.recv_multipart()
        known = mechanism == b"CURVE" and hmac.compare_digest(credentials[0], self._admitted)
        self._authenticator.send_multipart(
            [version, request, b"200" if known else b"400", b"", b"", b""]
        )

    def _note_departures(self) -> None:
        for _, descriptor in self._monitor.events():
            if peer := self._peers.pop(descriptor, None):
                self._departed.append(peer)

    def _on_new_peer(self, peer: bytes) -> None:
        first, *_ = self._socket.recv_multipart(copy=False)
        if first.bytes == PROBE:
            self._answer(peer, repr(self._liveness).encode())
        elif first.bytes == OPEN:
            self._note_departures()  # an earlier peer may have had this descriptor
            self._peers[first.get(zmq.SRCFD)] = peer
            self._outboxes[peer] = tcp_sockets.Outbox(partial(self._send_chunk, peer))
        else:
            self._answer(peer, HANG_UP)  # this peer was given up for lost, and its data is stale

    def _flush(self, peer: bytes) -> None:
        outbox = self._outboxes[peer]
        try:
            outbox.flush()
        except zmq.ZMQError:  # the peer has gone
            outbox.unsent.clear()
            self._departed.append(peer)
            self.has_unread = True
        if outbox.unsent:
            self.backed_up.add(peer)
        else:
            self.backed_up.discard(peer)

    def _answer(self, peer: bytes, data: bytes) -> None:
        with suppress(zmq.ZMQError):
            self._send_chunk(peer, data)

    def _send_chunk(self, peer: bytes, chunk: bytes) -> None:
        self._socket.send(peer, sockets.MORE | DONT_WAIT)
        self._socket.send(chunk, DONT_WAIT)

    def close(self) -> None:
        self._monitor.close()
        self._socket.close()
        self._authenticator.close()
        self._context.term()
