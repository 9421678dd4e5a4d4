"""Carrying a client's socket to its pool over the workers' TCP transport.

    client ── socket pair ── TunnelClient ══ CurveZMQ ══ TunnelServer ── socket pair ── pool

So the client and the pool both see a local socket. Each end has a thread, which reads from a socket
pair only while ZeroMQ has room: a slow reader is felt as a full socket.
"""

import os
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from math import inf

import zmq

from callq import children
from callq.errors import CallqError
from callq.named.endpoint import Endpoint
from callq_backends.remote import addresses
from callq_backends.zeromq.dealer import Dealer, dial
from callq_backends.zeromq.keys import Key
from callq_backends.zeromq.router import Router
from callq_backends.zeromq.tcp_sockets import RETRY_SECONDS

_READ_SIZE = 1 << 20


class _Pair:
    """The tunnel's own end of a socket pair."""

    def __init__(self, selector: selectors.BaseSelector, peer: bytes = b"") -> None:
        with children.no_forks:
            self.other_end, end = map(children.private, socket.socketpair())
        end.setblocking(False)
        self._endpoint, self._selector, self._peer, self._mask = Endpoint(end), selector, peer, 0

    def write(self, chunks: list[bytes]) -> None:
        self._endpoint.unsent += chunks
        self._endpoint.flush()

    def read(self) -> bytes:
        """What has been written to the other end, if anything. Raises EOFError."""
        try:
            data = self._endpoint.socket.recv(_READ_SIZE)
        except BlockingIOError:
            return b""
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        return data

    @property
    def is_behind(self) -> bool:
        return bool(self._endpoint.unsent)

    def watch(self, has_room: bool) -> None:
        mask = selectors.EVENT_READ * has_room | selectors.EVENT_WRITE * self.is_behind
        if mask != self._mask:
            self._unwatch()
            if mask:
                self._mask = self._selector.register(self._endpoint.socket, mask, self._peer).events

    def _unwatch(self) -> None:
        if self._mask:
            self._selector.unregister(self._endpoint.socket)
            self._mask = 0

    def close(self) -> None:
        self._unwatch()
        self._endpoint.socket.close()


class TunnelClient:
    """One connection of a client. It lasts until `socket` is closed, or the pool is lost.

    Attributes: failure: Why the tunnel could not connect. Set before `socket` ends.
    """

    failure: CallqError | None = None

    def __init__(self, address: str, key: Key) -> None:
        self._address, self._key = addresses.parse(address), key
        if not self._address.can_be_dialled:
            raise CallqError("a client needs the pool's host and port; * and 0 are for --listen")
        with children.no_forks:
            self._selector = children.private(selectors.DefaultSelector())
        self._pair, self._pid = _Pair(self._selector), os.getpid()
        self.socket = self._pair.other_end
        self.thread = threading.Thread(target=self._run, name="callq-tunnel", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        with self._selector, closing(self._pair), zmq.Context() as context, suppress(EOFError):
            try:
                dealer = dial(context, self._address, self._key, False, self._pause)
            except CallqError as error:
                self.failure = error
                return
            with closing(dealer):
                self._forward(dealer)

    def _pause(self, seconds: float) -> None:
        threading.Event().wait(seconds)
        self._block_if_forked()
        if self.socket.fileno() < 0:  # the client has given up
            raise EOFError

    def _block_if_forked(self) -> None:
        """Under gevent this thread is copied into a fork, and must not use the parent's socket."""
        if os.getpid() != self._pid:
            threading.Event().wait()

    def _forward(self, dealer: Dealer) -> None:
        pair, selector, has_room = self._pair, self._selector, True
        for descriptor in dealer.descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        while True:
            if has_room and (data := pair.read()):
                dealer.send([data])
            has_room = dealer.flush()
            try:
                pair.write(chunks := dealer.receive())
            except EOFError:
                break
            pair.watch(has_room)
            try:
                selector.select(0 if chunks else None if has_room else RETRY_SECONDS)
            finally:
                self._block_if_forked()
        for descriptor in dealer.descriptors:
            selector.unregister(descriptor)
        while pair.is_behind:  # deliver the pool's last messages
            pair.watch(False)
            selector.select()
            pair.write([])


class TunnelServer:
    """The pool's end. Each client that proves that it holds the key gets a socket pair."""

    def __init__(self, address: str, key_file: str, liveness: float) -> None:
        self._router = Router(addresses.parse(address), Key.load(key_file), liveness)
        self.address = str(self._router.bound)
        self._selector = selectors.DefaultSelector()
        self._pairs: dict[bytes, _Pair] = {}
        self._held_back: set[bytes] = set()  # peers for which ZeroMQ had no room

    def accept(self, serve: Callable[[socket.socket], None]) -> None:
        """Never returns. The port is freed when the process ends."""
        router, selector = self._router, self._selector
        for descriptor in router.descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        while True:
            for peer, chunk in router.exchange():
                if chunk is None:
                    self._drop(peer)
                elif pair := self._pairs.get(peer) or self._open(peer, serve):
                    pair.write([chunk])
                    self._watch(peer)
            for peer in self._held_back - router.backed_up:
                self._watch(peer)
            timeout = router.longest_wait()
            for key, _ in selector.select(None if timeout == inf else timeout):
                if key.data is not None:
                    self._pass_on(key.data)

    def _open(self, peer: bytes, serve: Callable[[socket.socket], None]) -> _Pair | None:
        try:
            with ExitStack() as on_failure:
                pair = on_failure.enter_context(closing(_Pair(self._selector, peer)))
                serve(on_failure.enter_context(pair.other_end))
                on_failure.pop_all()
        except (OSError, RuntimeError):  # no descriptor or thread is free
            self._router.hang_up(peer)
            return None
        return self._pairs.setdefault(peer, pair)

    def _pass_on(self, peer: bytes) -> None:
        pair = self._pairs[peer]
        pair.write([])
        try:
            if peer not in self._held_back and (data := pair.read()):
                self._router.send(peer, [data])
        except EOFError:
            self._drop(peer)
        else:
            self._watch(peer)

    def _watch(self, peer: bytes) -> None:
        has_room = peer not in self._router.backed_up
        (self._held_back.discard if has_room else self._held_back.add)(peer)
        self._pairs[peer].watch(has_room)

    def _drop(self, peer: bytes) -> None:
        self._router.hang_up(peer)
        self._held_back.discard(peer)
        if pair := self._pairs.pop(peer, None):
            pair.close()
