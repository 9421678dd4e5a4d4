"""The default backend: child processes, each on a private socket pair, with send-ahead."""

import os
import selectors
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from callq.backend import Backend, Event, Joined, Launch, Lender, Message, Spoke
from callq.plugins import hookimpl
from callq_backends import posix_only  # noqa: F401
from callq_backends.processes.child import WorkerProcess
from callq_backends.processes.local import LocalBackend
from callq_backends.processes.streams import Reader, Writer

_BUFFER_BYTES = 1 << 19  # large data moves fastest in pieces that stay in the cache


@hookimpl
def callq_backend(name: str) -> Backend:
    return SubprocessBackend()


class _Link:
    def __init__(self, end: socket.socket, lender: Lender) -> None:
        end.setblocking(False)
        self.socket, self.lender = end, lender
        self.reader, self.writer = Reader(end.fileno()), Writer(end.fileno())
        self.has_failed = False


class SubprocessBackend(LocalBackend):
    can_send_ahead = True
    _worker_module = "callq_backends.processes.pipe_worker"

    def open(self) -> None:
        super().open()
        self._links: dict[int, _Link] = {}

    def launch(self, launch: Launch) -> None:
        ours, theirs = socket.socketpair()
        try:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            os.set_blocking(theirs.fileno(), True)  # gevent and eventlet make sockets non-blocking
            self._adopt(child := WorkerProcess(launch, self._worker_module, theirs))
        except BaseException:
            ours.close()
            theirs.close()
            raise
        # The kernel counts its own records against the buffer too.
        room = ours.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 2
        lender = self._lender(child, partial(os.write, ours.fileno()), room)
        link = self._links[child.identity] = _Link(ours, lender)
        self._watch(ours, partial(self._on_ready, child, link))

    def _on_started(self, child: WorkerProcess, events: list[Event]) -> None:
        assert child.process.pid is not None
        events.append(Joined(child.identity, child.process.pid))

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if (child := self._children.get(identity)) is None:
            return
        link = self._links[identity]
        try:
            link.writer.write(messages)
        except OSError as error:
            self._disconnect(child, error)
        child.tokens.grant(messages)
        if link.writer.unsent:
            self._set_events(link, selectors.EVENT_READ | selectors.EVENT_WRITE)

    def lend(self, identity: int) -> Lender | None:
        link = self._links[identity]
        return None if link.writer.unsent else link.lender

    def _set_events(self, link: _Link, mask: int) -> None:
        with suppress(KeyError, ValueError):  # the worker has gone
            self._selector.modify(link.socket, mask, self._selector.get_key(link.socket).data)

    def _on_ready(self, child: WorkerProcess, link: _Link, mask: int, events: list[Event]) -> None:
        try:
            if mask & selectors.EVENT_READ and (messages := link.reader.read()):
                events += child.printed()
                events.append(Spoke(child.identity, messages))
        except BlockingIOError:
            pass
        except (EOFError, OSError) as error:
            self._unwatch(link.socket)
            self._disconnect(child, error)
        if mask & selectors.EVENT_WRITE:
            self._flush(child, link)

    def _flush(self, child: WorkerProcess, link: _Link) -> None:
        try:
            link.writer.flush()
        except OSError as error:
            self._disconnect(child, error)
        if not link.writer.unsent:
            self._set_events(link, selectors.EVENT_READ)

    def _disconnect(self, child: WorkerProcess, error: Exception) -> None:
        """Kill a worker whose socket has failed, unless the worker is dead already."""
        link = self._links[child.identity]
        link.writer.unsent.clear()
        if not isinstance(error, EOFError | ConnectionError):
            child.reason, link.has_failed = f"was lost to an error on its socket ({error})", True
        self.kill(child.identity)

    def _reap(self, child: WorkerProcess, events: list[Event]) -> None:
        link = self._links[child.identity]
        messages: list[Message] = []
        # Messages that the worker sent before it died still count.
        with suppress(EOFError, OSError):
            while True:
                messages += link.reader.read()
        events += [*child.printed(), Spoke(child.identity, messages)]
        if link.has_failed:  # else an order that cannot be sent would be retried for ever
            child.tokens.take_one()
        super()._reap(child, events)
        self._unwatch(link.socket)

    def _release(self, child: WorkerProcess) -> None:
        super()._release(child)
        self._links.pop(child.identity).socket.close()
