"""One end of the socket between a client and its pool."""

import os
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from callq.backend import Frame, Message
from callq.errors import CallqError
from callq.named.messages import decode, encode
from callq.pool import Claim
from callq.wire import framing
from callq.wire.requests import Submit

_READ_SIZE = 1 << 16
_WHOLE = 2048  # a Unix socket takes all of a write this small, or none of it
# A program may have put SIGPIPE back to its default, and the pool's death must not end it.
_QUIETLY = int(getattr(socket, "MSG_NOSIGNAL", 0))


class Endpoint:
    """The socket must not block for long. Different threads may send and receive."""

    def __init__(self, end: socket.socket, client: int = 0) -> None:
        _check_user(end)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self.socket, self.client = end, client
        self.unsent: deque[Frame] = deque()
        self._decoder = framing.Decoder()

    def flush(self) -> None:
        """Send what the socket takes without waiting."""
        unsent = self.unsent
        try:
            if len(unsent) == 1:
                framing.consume(unsent, self.socket.send(unsent[0], _QUIETLY))
            elif unsent:
                pieces = list(islice(unsent, framing.MOST_PIECES))
                framing.consume(unsent, self.socket.sendmsg(pieces, (), _QUIETLY))
        except (BlockingIOError, TimeoutError):
            pass
        except OSError:  # the other end has gone, or must be cut off since a message is lost
            unsent.clear()
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)

    def read_messages(self) -> list[Message]:
        """The messages that one read completes, which may be none. Raises EOFError."""
        if self._decoder.in_message:
            count = self.socket.recv_into(self._decoder.spaces()[0])
            whole = self._decoder.filled(count)
        else:
            count = len(data := self.socket.recv(_READ_SIZE))
            whole = self._decoder.feed(data)
        if not count:
            raise EOFError
        return whole

    def read(self) -> list[Any]:
        items: list[Any] = []
        for _, head, frames in self.read_messages():
            items += decode(head, frames, self.client)
        return items

    def ask(self, request: Any, on_wait: Callable[[], None]) -> list[Any]:
        """Returns the answer, and any notices that came with it.

        Each time that the socket's timeout passes it calls `on_wait`, which may raise.
        """
        self.unsent += encode([request])
        while True:
            self.flush()
            with suppress(TimeoutError):
                if not self.unsent and (received := self.read()):
                    return received
            on_wait()


Handshake = tuple[Endpoint, list[Any]]  # an endpoint, and the notices received so far


class Shortcut(Claim):
    """A caller's own write of a small task to the socket."""

    __slots__ = ("_due", "_socket")
    steps = 1

    def __init__(self, end: socket.socket, wake: Callable[[], None], due: float) -> None:
        """The connection's thread wakes at `due` anyway, in time for any later deadline."""
        Claim.__init__(self, wake)
        self._socket, self._due = end, due

    def writes_for(self, request: Submit) -> Iterator[object] | None:
        if request.frames or request.items is not None:
            return None
        if request.expires is not None and request.expires < self._due:
            return None
        if len(pieces := encode((request,))) > 1 or len(pieces[0]) > _WHOLE:
            return None
        return map(self._socket.send, pieces, (_QUIETLY,))


def _check_user(end: socket.socket) -> None:
    """Refuse a socket whose other end belongs to anyone else."""
    if sys.platform == "linux":
        _, user, _ = struct.unpack("3I", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    else:  # LOCAL_PEERCRED, whose structure begins with a version and the user
        _, user = struct.unpack_from("2I", end.getsockopt(0, 1, 128))
    if user != os.geteuid():
        raise CallqError(f"the other end of the pool's socket belongs to another user ({user})")
