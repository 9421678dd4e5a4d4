"""What a client and a named pool say to each other, and how that becomes bytes.

Each message is a pickled list of requests or of notices, in the usual framing. These hold only
plain values and the user's pickles as bytes, so loading one runs none of the user's code.
"""

import io
import os
import pickle
import socket
import struct
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from callq.backend import Frame
from callq.errors import CallqError
from callq.pool import Policy
from callq.wire import framing
from callq.wire.buffers import SharedMemory
from callq.wire.notices import Ended, Reply
from callq.wire.requests import NO_TERMS, SetUp, Share, Submit

_READ_SIZE = 1 << 16
# A program may have put SIGPIPE back to its default, and the pool's death must not end it.
_QUIETLY = int(getattr(socket, "MSG_NOSIGNAL", 0))
_SEND_FLAGS = _QUIETLY | int(socket.MSG_DONTWAIT)


class Plan(NamedTuple):
    """A queue's name and parameters."""

    name: str
    backend: str
    policy: Policy
    output: str
    variables: Sequence[Mapping[str, str]]
    max_memory: int | None
    preload: tuple[str, ...]


class Step(NamedTuple):
    """A set-up, with all that it takes to run it once its client has gone."""

    settings: Any
    setup: SetUp | None
    shares: Sequence[Share]


class Hello(NamedTuple):
    """The first request. With no settings, it comes from someone who only wants to look."""

    client: int
    settings: Any = None
    shares: Sequence[int] = ()  # that it holds already, as after a fork


class Welcome(NamedTuple):
    client: int
    name: str
    project: str
    pid: int
    size: int
    clients: int
    missing: Sequence[int]  # of those shares


def check_user(end: socket.socket) -> None:
    """Refuse a socket whose other end belongs to anyone else."""
    if sys.platform == "linux":
        _, user, _ = struct.unpack("3I", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    else:  # LOCAL_PEERCRED, whose structure begins with a version and the user
        _, user = struct.unpack_from("2I", end.getsockopt(0, 1, 128))
    if user != os.geteuid():
        raise CallqError(f"the other end of the pool's socket belongs to another user ({user})")


def _in_memory(*frames: Frame) -> Sequence[Frame] | SharedMemory:
    """The pool needs its own, since the client's goes with its process."""
    return SharedMemory(frames) if SharedMemory.has_room() else frames


class _Pickler(pickle.Pickler):
    dispatch_table: Any = {  # noqa: RUF012
        memoryview: lambda view: (memoryview, (pickle.PickleBuffer(view),)),
        SharedMemory: lambda memory: (_in_memory, tuple(memory.frames())),
    }


def encode(items: Sequence[Any]) -> list[Frame]:
    """The two kinds that every task has go as tuples, which is several times quicker."""
    rows: list[Any] = []
    for each in items:
        if type(each) is Submit:
            terms = None if each.terms is NO_TERMS else each.terms
            rest = each.kind, each.name, each.at, each.seed, each.items, each.expires, each.trace
            each = each.id, each.call, each.frames, each.shared, terms, rest
        elif type(each) is Ended and type(reply := each.detail) is Reply:
            run = (
                reply.worker,
                0,
                reply.seconds,
                reply.failure,
                reply.done,
                reply.outcome,
                reply.frames,
            )
            each = (
                each.id,
                each.cause,
                run,
                (each.items, each.waited, each.attempt, each.batch_size),
            )
        rows.append(each)
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(rows)
    return framing.encode([(0, file.getvalue(), [buffer.raw() for buffer in buffers])])


def decode(head: Frame, frames: Sequence[Frame], client: int) -> list[Any]:
    """The receiver says whose they are, so that no client can speak for another."""
    items: list[Any] = []
    for each in pickle.loads(head, buffers=frames):
        if type(each) is not tuple:
            items.append(relabel(each, client))
        elif len(each) == 4:
            items.append(Ended(client, each[0], each[1], Reply(0, *each[2]), *each[3]))
        else:
            id, call, own, shared, terms, rest = each
            items.append(Submit(client, id, call, own, shared, terms or NO_TERMS, *rest))
    return items


def relabel(item: Any, client: int) -> Any:
    if type(task := getattr(item, "task", None)) is Submit:
        task.client = client
    return item._replace(client=client) if "client" in getattr(item, "_fields", ()) else item


class Line:
    """One end of a connection. Its two directions may be used by different threads."""

    def __init__(self, end: socket.socket, client: int = 0) -> None:
        check_user(end)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self.socket, self.client = end, client
        self.unsent: deque[Frame] = deque()
        self._decoder = framing.Decoder()

    def flush(self) -> None:
        """Send what the socket takes without waiting."""
        try:
            pieces = list(islice(self.unsent, framing.MOST_PIECES))
            framing.consume(self.unsent, self.socket.sendmsg(pieces, (), _SEND_FLAGS))
        except BlockingIOError:
            pass

    def read(self) -> list[Any]:
        """One system call's worth, which may be nothing yet. Raises EOFError."""
        if self._decoder.in_message:
            count = self.socket.recv_into(self._decoder.spaces()[0])
            whole = self._decoder.filled(count)
        else:
            count = len(data := self.socket.recv(_READ_SIZE))
            whole = self._decoder.feed(data)
        if not count:
            raise EOFError
        return [item for _, head, frames in whole for item in decode(head, frames, self.client)]

    def ask(self, request: Any) -> list[Any]:
        """While the socket still blocks. Returns the answer, and any notices that came with it."""
        self.socket.sendall(b"".join(encode([request])), _QUIETLY)
        while not (said := self.read()):
            pass
        return said
