"""Workers are threads of the caller. For tests and debugging: calls are pickled all the same."""

import os
import threading
from collections.abc import Sequence
from queue import Empty, SimpleQueue

from callq.backend import Backend, Event, Joined, Launch, Lost, Message, Spoke
from callq.plugins import hookimpl
from callq.worker.in_process import InProcessWorker, copied


@hookimpl
def callq_backend(name: str) -> Backend:
    return ThreadBackend()


class _Link:
    def __init__(self, identity: int, events: "SimpleQueue[Event | None]") -> None:
        self._identity, self._events = identity, events
        self.orders: SimpleQueue[Message | None] = SimpleQueue()
        self.worker = InProcessWorker(self, inline=False)
        self.thread = threading.Thread(target=self._run, name="callq-worker", daemon=True)

    def _run(self) -> None:
        try:
            self.worker.serve()
        finally:
            self._events.put(Lost(self._identity, 0))

    def receive(self) -> Message:
        if (message := self.orders.get()) is None:
            raise EOFError
        return copied(message)

    def send(self, message: Message, final: bool) -> None:
        self._events.put(Spoke(self._identity, [copied(message)]))


class ThreadBackend(Backend):
    in_process = True

    def __init__(self) -> None:
        self._links: dict[int, _Link] = {}
        self._events: SimpleQueue[Event | None] = SimpleQueue()

    def launch(self, launch: Launch) -> None:
        link = _Link(launch.identity, self._events)
        link.thread.start()
        self._links[launch.identity] = link
        self._events.put(Joined(launch.identity, os.getpid()))

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if link := self._links.get(identity):
            for message in messages:
                link.orders.put(message)

    def signal(self, identity: int, data: bytes) -> None:
        if link := self._links.get(identity):
            link.worker.control.receive(data)

    def last_started(self, identity: int, last_sent: int) -> int | None:
        link = self._links.get(identity)
        return None if link is None else link.worker.control.current

    def poll(self, timeout: float | None) -> Sequence[Event]:
        try:
            event = self._events.get(timeout=timeout)
        except Empty:
            return []
        if isinstance(event, Lost) and (link := self._links.pop(event.identity, None)):
            link.thread.join()
        return [] if event is None else [event]

    def wake(self) -> None:
        self._events.put(None)

    def kill(self, identity: int, gently: bool = False) -> None:
        """A thread cannot be killed. It finishes its task, and the result is dropped."""
        if link := self._links.pop(identity, None):
            link.worker.abandon()
            link.orders.put(None)
            self._events.put(Lost(identity, reason="was abandoned"))

    def close(self) -> None:
        for identity in list(self._links):
            self.kill(identity)
