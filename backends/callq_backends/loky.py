"""Workers launched by loky, over multiprocessing connections.

It uses portable calls only, with a thread for each direction where others would poll.
"""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from queue import Empty, SimpleQueue
from typing import Any

from loky.backend import get_context

from callq import children
from callq.backend import Backend, Event, Joined, Launch, Lost, Message, Printed, Spoke
from callq.plugins import hookimpl
from callq_backends.processes import loky_worker, system

_MOST_UNPOLLED = 16  # events of one worker, after which it has to wait for the pool


@hookimpl
def callq_backend(name: str) -> Backend:
    return LokyBackend()


class _Worker:
    def __init__(self, launch: Launch, events: "SimpleQueue[Event | None]") -> None:
        self._identity, self._events = launch.identity, events
        self._line, line = Pipe()
        signals, self.signals = Pipe(False)
        output = {stream: Pipe(False) for stream in ((1, 2) if launch.capture else ())}
        self._output: dict[Any, int] = {ends[0]: stream for stream, ends in output.items()}
        theirs = [line, signals, *(ends[1] for ends in output.values())]
        for end in (self._line, self.signals):
            children.private(end)
        env = {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1", **launch.env}
        self.process = get_context("loky").Process(target=loky_worker.main, args=theirs, env=env)
        self.process.start()
        self._tether = children.Tether(self.process.pid)
        for end in theirs:
            end.close()
        self.outbox: SimpleQueue[Message | None] = SimpleQueue()
        self.lock = threading.Lock()
        self.last_started = 0
        self.room = threading.Semaphore(_MOST_UNPOLLED)
        self._paused, self._nudge = False, Pipe(False)
        self.listener = threading.Thread(target=self._listen, name="callq-loky", daemon=True)

    def pause_output(self, paused: bool) -> None:
        self._paused = paused
        with self.lock, suppress(OSError):
            self._nudge[1].send_bytes(b"")

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self.outbox.get()) is not None:
                loky_worker.send(self._line, message)
                del message

    def _listen(self) -> None:
        writer = threading.Thread(target=self._write, name="callq-loky", daemon=True)
        writer.start()
        pid = self.process.pid
        exited: Any = self.process.sentinel if sys.platform == "win32" else system.exit_notice(pid)
        with suppress(EOFError, OSError):
            while exited not in self._wait(exited) or self._line.poll():
                if self._line.poll():
                    self._pass_on(loky_worker.receive(self._line))
                elif not self._paused:
                    self._pass_on(None)
        children.kill_group(pid)
        self.process.join()
        self._pass_on(None)
        self.outbox.put(None)
        writer.join()
        with self.lock:
            for end in (
                self._line,
                self.signals,
                self._tether,
                *self._output,
                exited,
                *self._nudge,
            ):
                if hasattr(end, "close"):  # a Windows process handle is only a number
                    end.close()
        self._events.put(Lost(self._identity, self.process.exitcode, self.last_started))

    def _wait(self, exited: Any) -> list[Any]:
        ready = wait([self._line, exited, self._nudge[0], *(() if self._paused else self._output)])
        if self._nudge[0] in ready:
            self._nudge[0].recv_bytes()
        return ready

    def _report(self, event: Event) -> None:
        self.room.acquire()
        self._events.put(event)

    def _pass_on(self, message: Message | None) -> None:
        """Output first: whatever was printed before the message is in the pipes by now."""
        for pipe in wait(list(self._output), 0):
            if data := loky_worker.read_output(pipe):
                self._report(Printed(self._identity, self._output[pipe], data))
            else:
                del self._output[pipe]
                pipe.close()  # type: ignore[union-attr]
        if message is not None and message[1]:
            self._report(Spoke(self._identity, [message]))
        elif message is not None:
            self.last_started = message[0]


class LokyBackend(Backend):
    can_interrupt = os.name == "posix"
    can_kill = True

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}
        self._events: SimpleQueue[Event | None] = SimpleQueue()

    def launch(self, launch: Launch) -> None:
        with children.no_forks:
            worker = self._workers[launch.identity] = _Worker(launch, self._events)
        self._events.put(Joined(launch.identity, worker.process.pid))
        worker.listener.start()

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if worker := self._workers.get(identity):
            for message in messages:
                worker.outbox.put(message)

    def signal(self, identity: int, data: bytes) -> None:
        if worker := self._workers.get(identity):
            with worker.lock, suppress(OSError):
                worker.signals.send_bytes(data)

    def last_started(self, identity: int, last_sent: int) -> int | None:
        worker = self._workers.get(identity)
        return None if worker is None else worker.last_started

    def pause_output(self, identity: int, paused: bool) -> None:
        if worker := self._workers.get(identity):
            worker.pause_output(paused)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        try:
            event = self._events.get(timeout=timeout)
        except Empty:
            return []
        if isinstance(event, Lost):
            self._workers.pop(event.identity).listener.join()
        elif isinstance(event, Printed | Spoke):
            self._workers[event.identity].room.release()
        return [] if event is None else [event]

    def wake(self) -> None:
        self._events.put(None)

    def kill(self, identity: int, gently: bool = False) -> None:
        if (worker := self._workers.get(identity)) and worker.listener.is_alive():
            children.kill_group(worker.process.pid, gently)

    def close(self) -> None:
        for identity, worker in self._workers.items():
            self.kill(identity)
            while worker.listener.is_alive():
                worker.room.release()
                worker.listener.join(0.001)
        self._workers.clear()
