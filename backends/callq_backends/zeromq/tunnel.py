"""Carrying a client's socket to its pool over the workers' TCP transport.

    client ── socket pair ── Entrance ══ CurveZMQ ══ Exit ── socket pair ── pool

So both see a local socket, and behave as they do with one. Each end has a thread, which reads from
a socket pair only while ZeroMQ has room: a slow reader is felt as a full socket.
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
from callq.named.line import Line
from callq_backends.remote import addresses
from callq_backends.zeromq.dealer import Dealer, dial
from callq_backends.zeromq.keys import Key
from callq_backends.zeromq.router import Router
from callq_backends.zeromq.wires import RETRY_SECONDS

_READ_SIZE = 1 << 20


class _Mouth:
    """The tunnel's own end of a socket pair."""

    def __init__(self, selector: selectors.BaseSelector, peer: bytes = b"") -> None:
        with children.no_forks:
            self.other_end, end = map(children.private, socket.socketpair())
        end.setblocking(False)
        self._line, self._selector, self._peer, self._mask = Line(end), selector, peer, 0

    def write(self, chunks: list[bytes]) -> None:
        self._line.unsent += chunks
        self._line.flush()

    def read(self) -> bytes:
        """What has been written to the other end, if anything. Raises EOFError."""
        try:
            data = self._line.socket.recv(_READ_SIZE)
        except BlockingIOError:
            return b""
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        return data

    @property
    def is_behind(self) -> bool:
        return bool(self._line.unsent)

    def watch(self, has_room: bool) -> None:
        mask = selectors.EVENT_READ * has_room | selectors.EVENT_WRITE * self.is_behind
        if mask != self._mask:
            self._unwatch()
            if mask:
                self._mask = self._selector.register(self._line.socket, mask, self._peer).events

    def _unwatch(self) -> None:
        if self._mask:
            self._selector.unregister(self._line.socket)
            self._mask = 0

    def close(self) -> None:
        self._unwatch()
        self._line.socket.close()


class Entrance:
    """One connection of a client. It lasts until `socket` is closed, or the pool is lost.

    Attributes:
        failure: Why it could not connect. It is set before `socket` ends.
    """

    failure: CallqError | None = None

    def __init__(self, address: str, key: Key) -> None:
        self._address, self._key = addresses.parse(address), key
        with children.no_forks:
            self._selector = children.private(selectors.DefaultSelector())
        self._mouth, self._pid = _Mouth(self._selector), os.getpid()
        self.socket = self._mouth.other_end
        self.thread = threading.Thread(target=self._run, name="callq-tunnel", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        with self._selector, closing(self._mouth), zmq.Context() as context, suppress(EOFError):
            try:
                dealer = dial(context, self._address, self._key, False, self._pause)
            except CallqError as error:
                self.failure = error
                return
            with closing(dealer):
                self._carry(dealer)

    def _pause(self, seconds: float) -> None:
        threading.Event().wait(seconds)
        self._stay_if_forked()
        if self.socket.fileno() < 0:  # the client has given up
            raise EOFError

    def _stay_if_forked(self) -> None:
        """Under gevent this thread comes along into a fork, and must leave the parent's socket."""
        if os.getpid() != self._pid:
            threading.Event().wait()

    def _carry(self, dealer: Dealer) -> None:
        mouth, selector, has_room = self._mouth, self._selector, True
        for descriptor in dealer.descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        while True:
            if has_room and (data := mouth.read()):
                dealer.send([data])
            has_room = dealer.flush()
            try:
                mouth.write(chunks := dealer.receive())
            except EOFError:
                break
            mouth.watch(has_room)
            try:
                selector.select(0 if chunks else None if has_room else RETRY_SECONDS)
            finally:
                self._stay_if_forked()
        for descriptor in dealer.descriptors:
            selector.unregister(descriptor)
        while mouth.is_behind:  # the pool's last words
            mouth.watch(False)
            selector.select()
            mouth.write([])


class Exit:
    """Where clients arrive. Each that has proved that it holds the key gets a socket pair."""

    def __init__(self, address: str, key_file: str, liveness: float) -> None:
        self._router = Router(addresses.parse(address), Key.load(key_file), liveness)
        self.address = str(self._router.bound)
        self._selector = selectors.DefaultSelector()
        self._mouths: dict[bytes, _Mouth] = {}
        self._held_back: set[bytes] = set()  # peers for which ZeroMQ had no room

    def accept(self, serve: Callable[[socket.socket], None]) -> None:
        """Never returns. The port goes with the process."""
        router, selector = self._router, self._selector
        for descriptor in router.descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        while True:
            for peer, chunk in router.exchange():
                if chunk is None:
                    self._drop(peer)
                elif mouth := self._mouths.get(peer) or self._open(peer, serve):
                    mouth.write([chunk])
                    self._watch(peer)
            for peer in self._held_back - router.backed_up:
                self._watch(peer)
            patience = router.patience()
            for key, _ in selector.select(None if patience == inf else patience):
                if key.data is not None:
                    self._pass_on(key.data)

    def _open(self, peer: bytes, serve: Callable[[socket.socket], None]) -> _Mouth | None:
        try:
            with ExitStack() as on_failure:
                mouth = on_failure.enter_context(closing(_Mouth(self._selector, peer)))
                serve(on_failure.enter_context(mouth.other_end))
                on_failure.pop_all()
        except (OSError, RuntimeError):  # no descriptor or thread is free
            self._router.hang_up(peer)
            return None
        return self._mouths.setdefault(peer, mouth)

    def _pass_on(self, peer: bytes) -> None:
        mouth = self._mouths[peer]
        mouth.write([])
        try:
            if peer not in self._held_back and (data := mouth.read()):
                self._router.send(peer, [data])
        except EOFError:
            self._drop(peer)
        else:
            self._watch(peer)

    def _watch(self, peer: bytes) -> None:
        has_room = peer not in self._router.backed_up
        (self._held_back.discard if has_room else self._held_back.add)(peer)
        self._mouths[peer].watch(has_room)

    def _drop(self, peer: bytes) -> None:
        self._router.hang_up(peer)
        self._held_back.discard(peer)
        if mouth := self._mouths.pop(peer, None):
            mouth.close()
