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


class _Line:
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
        self._line: _Line | None = None
        self._events: deque[Event] = deque()

    def launch(self, launch: Launch) -> None:
        self._line = _Line(launch.identity, self._events)
        self._events.append(Joined(launch.identity, os.getpid()))

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if self._line is not None:
            self._line.orders += messages

    def signal(self, identity: int, data: bytes) -> None:
        if self._line is not None:
            self._line.worker.control.receive(data)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        if self._line is not None:
            self._work(self._line)
        if not self._events and timeout:
            time.sleep(timeout)
        return [self._events.popleft() for _ in range(len(self._events))]

    def _work(self, line: _Line) -> None:
        worker = line.worker
        if worker.paused is not None:
            worker.resume()
        while line.orders and not self._events and worker.paused is None:
            worker.handle(line.receive())
        if worker.stopped:
            self.kill(line.identity)

    def wake(self) -> None:
        pass

    def kill(self, identity: int, gently: bool = False) -> None:
        if self._line is not None and self._line.identity == identity:
            self.close()
            self._events.append(Lost(identity, reason="was abandoned"))

    def close(self) -> None:
        line, self._line = self._line, None
        if line is not None:
            line.worker.close()
