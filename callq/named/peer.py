"""One client's socket, in the pool's process.

A thread reads its requests and posts them, just as a caller's thread would. The pool's thread
writes the notices, and leaves what does not fit to another, so that a client who has stopped
reading delays nobody else.
"""

import select
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from callq.named.line import Line
from callq.named.messages import Hello, encode
from callq.pool import Mailbox
from callq.wire import requests
from callq.wire.notices import Notice
from callq.wire.requests import Submit

_HIGH_WATER = 1 << 22  # bytes that wait for a client, above which its tasks' reports are paused


def in_thread(target: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=target, args=args, name="callq-socket", daemon=True).start()


class Peer:
    def __init__(self, line: Line, mailbox: Mailbox) -> None:
        self.has_joined = False  # it is a client, and not someone who only looks
        self._line, self._mailbox = line, mailbox
        self._submit: Callable[[Submit], None] = mailbox.submit
        self._lock = threading.Lock()
        self._backlog = 0  # about how many bytes are unsent
        self._reasons: set[str] = set()  # why it counts as congested

    def read(self) -> None:
        """Until the socket ends, which raises."""
        while True:
            self._pass_on(self._line.read())  # a call, so that nothing large is held while it waits

    def _pass_on(self, asked: list[Any]) -> None:
        for request in asked:
            if type(request) is Submit:
                self._submit(request)
            elif type(request) is requests.Congested:
                with self._lock:
                    self._set_congested("its streams", request.congested)
            else:
                if type(request) is Hello:
                    self.has_joined = request.settings is not None
                elif type(request) in (requests.Close, requests.Leave):
                    self._submit = self._mailbox.post  # so that the scheduler can refuse a late one
                self._mailbox.post(request)

    def send(self, notices: list[Notice]) -> None:
        pieces, line = encode(notices), self._line
        with self._lock:
            is_draining = bool(line.unsent)
            line.unsent += pieces
            if not is_draining:
                line.flush()
            if not line.unsent:
                return
            self._backlog += sum(map(len, pieces))
            self._set_congested("its socket", self._backlog > _HIGH_WATER)
        if not is_draining:
            in_thread(self._drain)

    def _drain(self) -> None:
        while True:
            with suppress(ValueError):  # it has been closed
                (writable := select.poll()).register(self._line.socket, select.POLLOUT)
                writable.poll(1000)
            with self._lock:
                self._line.flush()
                if not self._line.unsent:
                    self._backlog = 0
                    self._set_congested("its socket", False)
                    return

    def _set_congested(self, reason: str, is_so: bool) -> None:
        before = bool(self._reasons)
        (self._reasons.add if is_so else self._reasons.discard)(reason)
        if bool(self._reasons) != before:
            self._mailbox.post(requests.Congested(self._line.client, not before))

    def close(self) -> None:
        self._mailbox.post(requests.Leave(self._line.client))
        with self._lock:
            self._set_congested("its streams", False)
            self._line.socket.close()
