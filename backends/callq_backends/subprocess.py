"""The default backend: child processes, each on a private socket pair, with send-ahead."""

import os
import selectors
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from callq.backend import Backend, Event, Joined, Launch, Lender, Message, Spoke
from callq.plugins import hookimpl
from callq_backends.processes.child import WorkerProcess
from callq_backends.processes.local import LocalBackend
from callq_backends.processes.streams import Reader, Writer

_BUFFER_BYTES = 1 << 20


@hookimpl
def callq_backend(name: str) -> Backend:
    return SubprocessBackend()


class _Line:
    def __init__(self, end: socket.socket, lender: Lender) -> None:
        end.setblocking(False)
        self.socket, self.lender = end, lender
        self.reader, self.writer = Reader(end.fileno()), Writer(end.fileno())


class SubprocessBackend(LocalBackend):
    can_send_ahead = True
    worker_module = "callq_backends.processes.pipe_worker"

    def open(self) -> None:
        super().open()
        self._lines: dict[int, _Line] = {}

    def launch(self, launch: Launch) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                for end in (ours, theirs):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                number = theirs.fileno()
                child = WorkerProcess(launch, self.worker_module, [str(number)], [number])
            except BaseException:
                ours.close()
                raise
        lender = self._lender(child, partial(os.write, ours.fileno()))
        line = self._lines[child.identity] = _Line(ours, lender)
        self._adopt(child)
        self._watch(ours, partial(self._on_ready, child, line))
        self._events.append(Joined(child.identity, child.pid))

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if (child := self._children.get(identity)) is None:
            return
        line = self._lines[identity]
        try:
            line.writer.write(messages)
        except OSError:  # it has died, and `poll` will say so
            line.writer.unsent.clear()
        child.tokens.grant(messages)
        if line.writer.unsent:
            self._want(line, selectors.EVENT_READ | selectors.EVENT_WRITE)

    def lend(self, identity: int) -> Lender | None:
        line = self._lines[identity]
        return None if line.writer.unsent else line.lender

    def _want(self, line: _Line, mask: int) -> None:
        with suppress(KeyError, ValueError):  # the worker has gone
            self._selector.modify(line.socket, mask, self._selector.get_key(line.socket).data)

    def _on_ready(self, child: WorkerProcess, line: _Line, mask: int, events: list[Event]) -> None:
        try:
            if mask & selectors.EVENT_READ and (messages := line.reader.read()):
                events += child.printed()
                events.append(Spoke(child.identity, messages))
        except BlockingIOError:
            pass
        except (EOFError, OSError):
            self._unwatch(line.socket)
            self.kill(child.identity)  # dead already, or of no more use
        if mask & selectors.EVENT_WRITE:
            self._flush(line)

    def _flush(self, line: _Line) -> None:
        try:
            line.writer.flush()
        except OSError:
            line.writer.unsent.clear()
        if not line.writer.unsent:
            self._want(line, selectors.EVENT_READ)

    def _bury(self, child: WorkerProcess, events: list[Event]) -> None:
        line = self._lines[child.identity]
        messages: list[Message] = []
        with suppress(EOFError, OSError):  # what it said before it died still counts
            while True:
                messages += line.reader.read()
        events += [*child.printed(), Spoke(child.identity, messages)]
        super()._bury(child, events)
        self._unwatch(line.socket)

    def _release(self, child: WorkerProcess) -> None:
        super()._release(child)
        self._lines.pop(child.identity).socket.close()
