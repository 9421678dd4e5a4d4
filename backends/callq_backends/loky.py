"""Workers launched by loky. This is the default on Windows.

Windows cannot poll pipes as POSIX does, so each worker has two threads: one writes its orders, and
one listens to it and fills the queue that `poll` reads. Whatever goes wrong in either, the worker
is killed, and the listener's last act is to report it `Lost`.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from queue import Empty, SimpleQueue
from typing import Any

from callq import children
from callq.backend import Backend, Event, Joined, Launch, Lost, Message, Printed, Spoke
from callq.errors import describe
from callq.plugins import hookimpl
from callq.wire import framing
from callq_backends.processes import loky_launch, loky_worker

_MOST_UNPOLLED = 16  # events of one worker, after which its listener waits for the pool
_MOST_PRINTED = 1 << 20  # in one read, which is more than a pipe holds
_EXIT_SECONDS = 1.0  # seconds by which a dying worker's pipes may break before it has exited


@hookimpl
def callq_backend(name: str) -> Backend:
    return LokyBackend()


class _Worker:
    def __init__(
        self, launch: Launch, handed_down: list[int], events: "SimpleQueue[Event | None]"
    ) -> None:
        self._identity, self._events = launch.identity, events
        self._paused, self._wakeup = False, Pipe(False)
        self._decoder = framing.Decoder()
        self._failure = ""  # why the worker was killed, if it did not end by itself
        self.outbox: SimpleQueue[Message | None] = SimpleQueue()
        self.lock = threading.Lock()  # keeps the pipes from being closed during a write
        self.is_over = False
        self._last_started = 0
        self.room = threading.Semaphore(_MOST_UNPOLLED)
        self.listener = threading.Thread(target=self._listen, name="callq-loky", daemon=True)
        self._writer = threading.Thread(target=self._write, name="callq-loky", daemon=True)
        self.process = loky_launch.LokyProcess(launch, handed_down)
        try:
            self.listener.start()
        except BaseException:
            self.process.end()
            self.process.close()
            raise

    def signal(self, data: bytes) -> None:
        with self.lock, suppress(OSError):
            if not self.is_over:
                self.process.signals.write(data)

    def pause_output(self, paused: bool) -> None:
        self._paused = paused
        with self.lock:
            if not self.is_over:
                self._wakeup[1].send_bytes(b"!")

    def kill(self, gently: bool = False) -> None:
        with self.lock:
            if not self.is_over:  # else the pid may have been reused
                children.kill_group(self.process.pid, gently)

    def _write(self) -> None:
        try:
            while (message := self.outbox.get()) is not None:
                loky_worker.write(self.process.write_some, message)
                del message
        except Exception as error:
            # A write also fails because the worker is dying, and then its exit code says more.
            if not wait([self.process.exited], _EXIT_SECONDS):
                self._failure = f"could not be written to: {describe(error)}"
                self.kill()

    def _listen(self) -> None:
        self._events.put(Joined(self._identity, self.process.pid))
        exitcode = None
        try:
            self._writer.start()
            self._read_until_exit()
        except Exception as error:
            self._failure = f"could not be listened to: {describe(error)}"
        try:
            exitcode = self._reap()
        finally:
            # After a failure, the task may have started unseen, or may be what cannot be written.
            last_started = None if self._failure else self._last_started
            self._events.put(Lost(self._identity, exitcode, last_started, self._failure))

    def _read_until_exit(self) -> None:
        process, wakeup = self.process, self._wakeup[0]
        files: list[Any] = [process.replies, process.exited, wakeup]
        with suppress(EOFError):
            while process.exited not in (ready := wait(files + self._watched_output())):
                if wakeup in ready:
                    wakeup.recv_bytes()
                if not self._pass_on_messages() and not self._paused:
                    self._pass_on_output()
            while self._pass_on_messages():
                pass
        wait([process.exited], _EXIT_SECONDS)

    def _watched_output(self) -> list[Any]:
        return [] if self._paused else list(self.process.output)

    def _pass_on_messages(self) -> bool:
        """Returns whether there was anything to read."""
        messages = loky_worker.read(self.process.replies, self._decoder)
        for number, head, _ in messages or ():
            if not head:
                self._last_started = number
        if replies := [message for message in messages or () if message[1]]:
            self._pass_on_output()  # whatever was printed before them is in the pipes by now
            self._report(Spoke(self._identity, replies))
        return messages is not None

    def _pass_on_output(self) -> None:
        for pipe, stream in list(self.process.output.items()):
            if data := pipe.read(_MOST_PRINTED):
                self._report(Printed(self._identity, stream, data))
            elif data is not None:
                del self.process.output[pipe]

    def _report(self, event: Event) -> None:
        self.room.acquire()
        self._events.put(event)

    def _reap(self) -> int | None:
        children.kill_group(self.process.pid)  # first, since a blocked `signal` may hold the lock
        with self.lock:
            self.is_over = True
        try:
            exitcode = self.process.end()
            with suppress(OSError):
                self._pass_on_output()
        finally:
            self.outbox.put(None)
            self.process.stop_writing()
            if self._writer.is_alive():
                self._writer.join()
            for end in (self.process, *self._wakeup):
                end.close()
        return exitcode


class LokyBackend(Backend):
    can_interrupt = True
    can_kill = True

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._handed_down: list[int] = []

    def hand_down(self, descriptor: int) -> None:
        self._handed_down.append(descriptor)

    def open(self) -> None:
        loky_launch.refuse_if_unusable()

    def launch(self, launch: Launch) -> None:
        self._workers[launch.identity] = _Worker(launch, self._handed_down, self._events)

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if worker := self._workers.get(identity):
            for message in messages:
                worker.outbox.put(message)

    def signal(self, identity: int, data: bytes) -> None:
        if worker := self._workers.get(identity):
            worker.signal(data)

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
        if worker := self._workers.get(identity):
            worker.kill(gently)

    def close(self) -> None:
        for identity, worker in self._workers.items():
            self.kill(identity)
            while worker.listener.is_alive():
                worker.room.release()
                worker.listener.join(0.001)
        self._workers.clear()
