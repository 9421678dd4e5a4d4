"""One worker as its pool knows it: orders become bytes, and bytes become events and notices.

Backpressure is here too. While a client cannot show reports as fast as they come, each worker that
makes one is paused: the backend stops reading its output, and the worker itself waits before it
logs, warns or starts a task. Its replies and signals still travel, so a task can be stopped.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from callq.backend import Backend, Frame, Leaving, Lost, Message
from callq.pool.lines import Lines
from callq.scheduler.events import Began, Detached, Event, OverMemory, Yielded
from callq.scheduler.model import Task
from callq.wire import messages
from callq.wire.buffers import SharedMemory
from callq.wire.messages import CALL, REPLY, SIGNAL, decode, encode
from callq.wire.notices import Notice, Output, Reply, Reported, Stack, WorkerExit
from callq.wire.requests import Share, Submit

# How much a stopped task may still report to a congested client, so that it can clean up.
_LEEWAY_BYTES = 1 << 20

_MARK = re.compile(messages.OUTPUT_MARK.replace(b"%x", b"([0-9a-f]+)"))

_TASK_EVENTS: dict[int, Callable[[int, int], Event]] = {
    messages.DETACHED: Detached,
    messages.ITEM: Yielded,
}
_WORKER_EVENTS: dict[int, Callable[[int], Event]] = {
    messages.LEAVING: Leaving,
    messages.OVER_MEMORY: OverMemory,
}


class WorkerHandle:
    def __init__(
        self,
        identity: int,
        index: int,
        limits: tuple[int, int | None, tuple[str, ...]],
        backend: Backend,
        show_output: bool,
        requests_of: Callable[[int, int | None], list[Submit]],
        output_client: int,
    ) -> None:
        """`output_client` sees what the worker prints before its first order."""
        self.identity, self.index, self._limits = identity, index, limits
        self.pid: int | None = None
        self.generation: int | None = None  # the pool's at launch, if a template may fork it
        self.client = 0  # the client whose order the worker was last sent
        self.is_traceable = False  # the worker will answer a request for its stack
        self.stack_file: int | None = None  # the worker's descriptor for stack dumps
        self.stack: Stack | None = None  # the stack that the worker last reported
        self.sources: list[Sequence[str]] = []  # files that the worker loaded, new to the pool
        self.shared: dict[int, bool] = {}  # the ids of the shared objects that the worker has
        self._backend, self._show_output, self._requests_of = backend, show_output, requests_of
        self._lines = {1: Lines(), 2: Lines()}
        self._output_clients = {1: output_client, 2: output_client}  # by stream
        self._has_partial_line = self.paused = False
        self._leeway = self._received_bytes = self._acknowledged_bytes = 0

    # To the worker.

    def send(self, tasks: list[Task], shared: Mapping[int, Share]) -> None:
        orders: list[Message] = []
        for task in tasks:
            request = task.request
            kind, call, frames, seed = request.kind, request.call, request.frames, request.seed
            attempt = task.attempt
            if request.shared:
                orders += self._share(request, shared)
            if kind != CALL:
                if request.items is not None:
                    call, frames, seed = _chunk(task)
                elif task.members:
                    (call, frames), attempt = _batch(task.members), task.members[0].attempt
                    orders += [
                        o for each in task.members for o in self._share(each.request, shared)
                    ]
                elif kind == messages.CONFIGURE:
                    call = self.index, *self._limits, *call
            session, timed = request.terms.session, request.terms.timeout
            head = encode(
                (kind, request.client, attempt, seed, session, timed, request.trace, call)
            )
            orders.append((task.number, head, frames))
        self.note_client(request.client)
        self._backend.send(self.identity, orders)

    def note_client(self, client: int) -> None:
        """The first client gets the worker's output, until a mark in the output names another."""
        if not self.client:
            self._output_clients = dict.fromkeys(self._lines, client)
        self.client = client

    def _share(self, request: Submit, shared: Mapping[int, Share]) -> list[Message]:
        """The orders that send the worker those of a task's shared objects that it lacks."""
        lacking = [
            id for id in dict.fromkeys(request.shared) if id not in self.shared and id in shared
        ]
        self.shared.update(dict.fromkeys(lacking, True))
        return [_share_order(shared[id]) for id in lacking]

    def interrupt(self, number: int) -> None:
        self._backend.signal(self.identity, SIGNAL.pack(messages.INTERRUPT, number, 0))
        self._give_leeway()

    def _give_leeway(self) -> None:
        self._leeway = _LEEWAY_BYTES
        self.set_paused(False)

    def throttle(self, reports: Sequence[Any]) -> None:
        """Count these reports for a congested client, and pause a worker that has no leeway."""
        for notice in reports:
            self._leeway -= len(notice.data) if isinstance(notice, Output) else notice.size
        if reports and self._leeway < 0:
            self.set_paused(True)

    def set_paused(self, paused: bool) -> None:
        if paused != self.paused:
            self.paused, what = paused, messages.PAUSE if paused else messages.RESUME
            self._backend.signal(self.identity, SIGNAL.pack(what, 0, 0))
            self._backend.pause_output(self.identity, paused)

    # From the worker.

    def receive(
        self, received: Sequence[Message], new_events: list[Event], outbox: list[Notice]
    ) -> None:
        identity, index = self.identity, self.index
        for number, head, frames in received:
            content = decode(head)
            if content[0] == REPLY:
                _, seconds, failure, done, outcome = content
                reply = Reply(identity, index, number, seconds, failure, done, outcome, frames)
                new_events.append(reply)
                self._leeway = 0
            else:
                self._receive_report(number, content, frames, len(head), new_events, outbox)
        if self._has_partial_line:
            self._end_lines(outbox)

    def _receive_report(
        self,
        number: int,
        report: tuple[int, Any],
        frames: Sequence[Frame],
        size: int,
        new_events: list[Event],
        outbox: list[Notice],
    ) -> None:
        kind, content = report
        if kind == messages.STARTED:
            new_events.append(Began(self.identity, number, content))
        elif kind in _TASK_EVENTS:
            new_events.append(_TASK_EVENTS[kind](self.identity, number))
        elif kind in _WORKER_EVENTS:
            new_events.append(_WORKER_EVENTS[kind](self.identity))
        elif kind in (messages.LOG, messages.WARNING):
            self._acknowledge(size)
        elif kind == messages.TRACEABLE:
            self.is_traceable, self.stack_file = True, content
        elif kind == messages.TIDYING:
            self._give_leeway()
        elif kind == messages.SOURCES:
            self.sources += content
        elif kind == messages.SEGMENT:
            _track_segment(*content)
        elif kind == messages.STACK:
            self.stack = content
        if kind in (messages.ITEM, messages.PROGRESS, messages.WARNING, messages.LOG):
            tasks = [(task.client, task.id) for task in self._requests_of(self.identity, number)]
            # Every item of a batch has its progress, but a record or a warning is shown once.
            for client, id in tasks[: None if kind == messages.PROGRESS else 1] or [
                (self.client, 0)
            ]:
                outbox.append(Reported(client, id, self.index, kind, content, frames, size))

    def _acknowledge(self, size: int) -> None:
        self._received_bytes += size
        if self._received_bytes - self._acknowledged_bytes > messages.REPORT_WINDOW // 4:
            self._acknowledged_bytes = self._received_bytes
            self._backend.signal(
                self.identity, SIGNAL.pack(messages.ACKNOWLEDGE, 0, self._received_bytes)
            )

    def print(self, stream: int, data: bytes, outbox: list[Notice]) -> None:
        self._has_partial_line = True
        lines, parts = self._lines[stream], _MARK.split(data)
        self._show(stream, lines.feed(parts[0]), outbox)
        for client, text in zip(parts[1::2], parts[2::2], strict=True):
            self._show(stream, lines.flush(), outbox)
            self._output_clients[stream] = int(client, 16)
            self._show(stream, lines.feed(text), outbox)

    def on_lost(self, lost: Lost, outbox: list[Notice]) -> WorkerExit:
        self._end_lines(outbox)
        identity, exitcode, last_started, reason = lost
        tail = self._lines[2].tail()
        return WorkerExit(
            identity, self.index, self.pid, exitcode, last_started, reason, tail, self.stack
        )

    def _end_lines(self, outbox: list[Notice]) -> None:
        self._has_partial_line = False
        for stream, lines in self._lines.items():
            self._show(stream, lines.flush(), outbox)

    def _show(self, stream: int, data: bytes, outbox: list[Notice]) -> None:
        if data and self._show_output:
            outbox.append(Output(self._output_clients[stream], self.index, stream, data))


def settings_order(client: int, settings: Any, index: int) -> bytes:
    """A template's CONFIGURE order. It has no limits, and None for the modules to preload."""
    call = index, 1, None, None, settings, ()
    return encode((messages.CONFIGURE, client, 0, None, None, None, None, call))


def _track_segment(name: str, exists: bool) -> None:
    """See `worker/shared_memory.py`. A tracker complains on unregistering an unknown name."""
    from multiprocessing import resource_tracker

    with suppress(OSError):  # no tracker can be started
        resource_tracker.register(name, "shared_memory")
        if not exists:
            resource_tracker.unregister(name, "shared_memory")


def _share_order(share: Share) -> Message:
    """The number 0 marks a message as data for the next order, so that it is never revoked."""
    frames, place = share.frames, None
    if isinstance(frames, SharedMemory):
        place = frames.place()
        frames = () if place else frames.frames()
    content = share.id, share.body, place
    return 0, messages.encode_bare(messages.SHARE, content), frames


def _chunk(task: Task) -> tuple[Any, list[Frame], messages.SeedSource | None]:
    """The call, the frames and the seed for some of a map's items."""
    request, span = task.request, task.items
    assert request.items is not None and span is not None and task.map is not None
    frames = list(request.frames)
    for position in span if request.items.frames else ():
        frames += request.items.frames.get(position, ())
    parts = [column[span.start : span.stop] for column in request.items.columns]
    # A range goes as a tuple of its three numbers, and anything else as a list.
    columns = [(p.start, p.stop, p.step) if isinstance(p, range) else p for p in parts]
    whole = task.map.fixed is not None
    seed = request.seed and (*request.seed[:2], request.seed[2] + span.start)
    return (request.call, len(request.frames), columns, request.items.pickled, whole), frames, seed


def _batch(members: list[Task]) -> tuple[Any, list[Frame]]:
    """The call and frames of a batch. Each item's call is (function, its frame count, item)."""
    first = members[0].request
    function, count, _ = first.call
    assert first.terms.batching is not None
    frames, items = list(first.frames[:count]), []
    for request in (member.request for member in members):
        own = request.frames[request.call[1] :]
        items.append((request.client, request.call[2], len(own)))
        frames += own
    return (function, count, items, first.terms.batching.isolate), frames
