"""The base of the backends that start worker processes on this machine.

One selector watches each worker's exit, its output pipes, and whatever a subclass registers. `poll`
calls the handler of each descriptor that is ready, and the handlers append events. A dead worker is
reaped at the end of that `poll`, and its descriptors are closed in the next.
"""

import operator
import selectors
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from io import FileIO
from typing import TYPE_CHECKING, Any

from callq import children
from callq.backend import Backend, Event, Lender, Message, Printed
from callq.errors import Unsupported
from callq.wire import framing
from callq_backends.processes import system
from callq_backends.processes.child import WorkerProcess
from callq_backends.processes.tokens import TOKEN

if TYPE_CHECKING:
    from callq_backends.processes.templates import Templates

_MOST_LENT = 1 << 18  # joining a larger message costs more than waking the pool's thread

Handler = Callable[[int, list[Event]], None]


class LocalBackend(Backend):
    """Watches children's exits and output. A subclass moves their messages."""

    can_interrupt = can_kill = True
    can_fork = sys.platform == "linux"  # on macOS, the system's own libraries do not survive it
    _worker_module: str  # see `WorkerProcess`
    _templates: "Templates | None" = None
    _handed_down: tuple[int, ...] = ()
    _forks_caller = False

    def hand_down(self, descriptor: int) -> None:
        self._handed_down += (descriptor,)

    def open(self) -> None:
        children.python()  # raises if there is none to start
        self._children: dict[int, WorkerProcess] = {}
        self._events: list[Event] = []  # events that arose outside `poll`
        self._dead: list[WorkerProcess] = []  # reaped, but a caller may still be writing to one
        self._selector = selectors.DefaultSelector()
        self._waker = system.Waker()
        self._watch(self._waker.reading, self._waker.clear)

    def fork_caller(self, preload: Sequence[str], capture: bool) -> None:
        if system.has_green_threads():
            raise Unsupported(
                "a worker needs real threads, and a fork would have those of gevent or eventlet; "
                'use mp_context="spawn", or none'
            )
        self._forks_caller = True
        self._made_templates().copy_caller(self._worker_module, preload, capture)

    def _watch(self, file: Any, handler: Handler) -> None:
        self._selector.register(file, selectors.EVENT_READ, handler)

    def _unwatch(self, file: Any) -> None:
        if file in self._selector.get_map():
            self._selector.unregister(file)

    def _adopt(self, child: WorkerProcess) -> None:
        child.handed_down = self._handed_down
        try:
            self._start(child, bool(child.launch.preload))
        except BaseException:
            child.close()
            raise
        self._children[child.identity] = child
        system.allow_descriptors(len(self._children) + 1)
        self.pause_output(child.identity, False)

    def _start(self, child: WorkerProcess, may_fork: bool) -> None:
        may_fork = self._forks_caller or (may_fork and self.can_fork)
        if not (may_fork and self._made_templates().fork(child)):
            child.spawn()
            self._on_started(child, self._events)
        self._watch(child.process.status, partial(self._on_status, child))

    def _made_templates(self) -> "Templates":
        if self._templates is None:
            from callq_backends.processes.templates import Templates

            self._templates = Templates(self._watch, self._unwatch, self._start_again)
        return self._templates

    def _start_again(self, child: WorkerProcess, may_fork: bool) -> None:
        """Start a worker whose template ended before forking it."""
        status = child.process.status
        try:
            self._start(child, may_fork)
        except OSError as error:  # the old status pipe stays watched, and reports the exit
            child.reason = f"could not be launched: {error}"
        else:
            self._unwatch(status)

    def _on_status(self, child: WorkerProcess, _: int, events: list[Event]) -> None:
        is_new = child.process.pid is None
        if child.process.read_status():
            self._dead.append(child)
        if is_new and child.process.pid is not None:
            self._on_started(child, events)

    def _on_started(self, child: WorkerProcess, events: list[Event]) -> None:
        """Called once the worker has a pid."""

    def pause_output(self, identity: int, paused: bool) -> None:
        child = self._children.get(identity)
        for stream, pipe in child.output.items() if child else ():
            self._unwatch(pipe)
            if not paused:
                self._watch(pipe, partial(self._on_output, identity, stream, pipe))

    def _on_output(
        self, identity: int, stream: int, pipe: FileIO, _: int, events: list[Event]
    ) -> None:
        if data := pipe.read(1 << 20):
            events.append(Printed(identity, stream, data))
        elif data is not None:
            self._unwatch(pipe)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        events, self._events = self._events, []
        while self._dead:
            self._release(self._dead.pop())
        for key, mask in self._selector.select(0 if events else timeout):
            key.data(mask, events)
        for child in self._dead:  # last, since this batch may hold a dead worker's output
            self._reap(child, events)
        return events

    def _reap(self, child: WorkerProcess, events: list[Event]) -> None:
        for file in (child.process.status, *child.output.values()):
            self._unwatch(file)
        del self._children[child.identity]
        events += child.reap()

    def _release(self, child: WorkerProcess) -> None:
        child.close()
        if self._templates is not None:
            self._templates.forget(child)

    def signal(self, identity: int, data: bytes) -> None:
        if child := self._children.get(identity):
            child.signal(data)

    def revoke(self, identity: int) -> int | None:
        dead = (child for child in self._dead if child.identity == identity)
        child = self._children.get(identity) or next(dead, None)
        return None if child is None else child.tokens.revoke()

    def last_started(self, identity: int, last_sent: int) -> int | None:
        child = self._children.get(identity)
        return None if child is None else last_sent - child.tokens.untaken()

    def _lender(self, child: WorkerProcess, send: Callable[[bytes], object], room: int) -> Lender:
        """`send` writes up to `room` bytes to an idle worker, and runs no Python code."""
        writers = child.tokens.writing.write, send  # the worker wakes while the second is written
        room = min(room, _MOST_LENT)

        def lend(message: Message) -> Iterator[object] | None:
            number, head, frames = message
            if not frames and len(head) < room:
                whole = framing.encode_small(number, head)
            elif len(head) + sum(map(len, frames)) < room:
                whole = b"".join(framing.encode((message,)))
            else:
                return None
            return map(operator.call, writers, (TOKEN.pack(number), whole))

        return lend

    def wake(self) -> None:
        self._waker.wake()

    def kill(self, identity: int, gently: bool = False) -> None:
        if child := self._children.get(identity):
            child.process.kill(gently)

    def close(self) -> None:
        for child in list(self._children.values()):
            self._reap(child, [])
            self._dead.append(child)
        while self._dead:
            self._release(self._dead.pop())
        if self._templates is not None:
            self._templates.close()
        self._selector.close()
        self._waker.close()
