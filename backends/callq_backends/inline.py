"""Each task runs at once, in the thread that submits it. No thread or process is started."""

import os
import time
from collections import deque
from collections.abc import Sequence

from callq.backend import Backend, Event, Joined, Launch, Lost, Message, Spoke
from callq.plugins import hookimpl
from callq.worker.in_process import InProcessWorker, copied


@hookimpl
def callq_backend(name: str) -> Backend:
    return InlineBackend()


class _Link:
    def __init__(self, identity: int, events: deque[Event]) -> None:
        self.identity, self._events = identity, events
        self.orders: deque[Message] = deque()
        self.worker = InProcessWorker(self, inline=True)

    def receive(self) -> Message:
        return copied(self.orders.popleft())

    def send(self, message: Message, final: bool) -> None:
        self._events.append(Spoke(self.identity, [copied(message)]))


class InlineBackend(Backend):
    in_process = True
    needs_driver = False

    def __init__(self) -> None:
        self._link: _Link | None = None
        self._events: deque[Event] = deque()

    def launch(self, launch: Launch) -> None:
        self._link = _Link(launch.identity, self._events)
        self._events.append(Joined(launch.identity, os.getpid()))

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if self._link is not None:
            self._link.orders += messages

    def signal(self, identity: int, data: bytes) -> None:
        if self._link is not None:
            self._link.worker.control.receive(data)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        if self._link is not None:
            self._work(self._link)
        if not self._events and timeout:
            time.sleep(timeout)
        return [self._events.popleft() for _ in range(len(self._events))]

    def _work(self, link: _Link) -> None:
        worker = link.worker
        if worker.paused is not None:
            worker.resume()
        while link.orders and not self._events and worker.paused is None:
            worker.handle(link.receive())
        if worker.stopped:
            self.kill(link.identity)

    def wake(self) -> None:
        pass

    def kill(self, identity: int, gently: bool = False) -> None:
        if self._link is not None and self._link.identity == identity:
            self.close()
            self._events.append(Lost(identity, reason="was abandoned"))

    def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.worker.close()
