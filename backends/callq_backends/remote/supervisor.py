"""The process beside remote workers. It runs none of the user's code, so it always answers."""

import json
import os
import select
import signal
import socket
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, Protocol

from callq.backend import Event, Frame, Joined, Launch, Lost, Printed, Spoke
from callq.errors import CallqError
from callq.pool.environment import cpu_share, with_thread_caps
from callq.wire.versions import versions
from callq_backends.processes import SUPERVISOR_VARIABLE
from callq_backends.remote import notes
from callq_backends.remote.local_workers import LocalWorkers
from callq_backends.remote.notes import BEATS, pack

_RETRY_SECONDS = 0.002


class QueueLost(CallqError):
    """The link closed, and the queue had not dismissed this supervisor."""


class Link(Protocol):
    """A supervisor's connection to its queue. Nothing here blocks."""

    descriptors: list[int]  # one turns readable when there may be something to receive

    def send(self, pieces: list[Frame]) -> None:
        """Queue bytes for `flush`."""

    def flush(self) -> bool:
        """Returns whether everything has gone."""

    def receive(self) -> list[bytes]:
        """Some of what has arrived. Raises EOFError once the queue is gone."""


class Supervisor:
    """Runs workers as the queue orders, and passes on what they do."""

    is_terminated = False  # the supervisor was sent SIGTERM
    _liveness = 5.0  # until the queue's welcome gives its own
    _next_beat = 0.0
    _is_draining = False
    _dismissed = False

    def __init__(
        self,
        link: Link,
        workers: int,
        token: str | None,
        path: Sequence[str],
        preload: Sequence[str] = (),
    ) -> None:
        """`preload` is imported before the modules that the queue names."""
        self._link, self._workers, self._path, self._preload = link, workers, list(path), preload
        self._unpacker = notes.Unpacker()
        about = {"host": socket.gethostname(), "token": token, "workers": workers}
        link.send(pack("hello", about | {"versions": versions()}))

    def run(self) -> None:
        """Returns when dismissed. Raises QueueLost, or CallqError if refused. No worker is left."""
        self._local = LocalWorkers(self._link.descriptors)
        previous = signal.signal(signal.SIGTERM, self._drain)
        try:
            while not self._dismissed:
                self._step()
        except EOFError:
            raise QueueLost("the connection to the queue was lost") from None
        finally:
            self._local.close()
            signal.signal(signal.SIGTERM, previous)

    def _drain(self, *_: object) -> None:
        self.is_terminated = True
        self._local.wake()

    def _step(self) -> None:
        link = self._link
        if self.is_terminated and not self._is_draining:
            self._is_draining = True
            link.send(pack("draining"))
        if (now := monotonic()) >= self._next_beat:
            self._next_beat = now + self._liveness / BEATS
            self._local.kill_frozen(f"was frozen for {self._liveness:g} s")
            link.send(pack("beat"))
        is_clear = link.flush()
        chunks = link.receive()
        for chunk in chunks:
            for fields, frames in self._unpacker.feed(chunk):
                self._on_note(fields, frames)
        if is_clear:
            for event in self._local.poll(0.0 if chunks else self._next_beat - now):
                self._report(event)
        elif not chunks:  # workers go unread meanwhile, so a slow link cannot fill the memory
            select.select(link.descriptors, [], [], _RETRY_SECONDS)

    def _on_note(self, fields: list[Any], frames: Sequence[Any]) -> None:
        match fields:
            case ["messages", identity]:
                self._local.send(identity, frames)
            case ["recall", identity]:
                self._link.send(pack("recalled", identity, self._local.revoke(identity)))
            case ["signal", identity]:
                self._local.signal(identity, bytes(frames[0]))
            case ["launch", identity, worker, env, capture, preload, generation]:
                launch = Launch(identity, worker, self._environment(env), capture, self._workers)
                modules, settings = [*self._preload, *preload], bytes(frames[0])
                self._local.launch(
                    launch._replace(preload=modules, settings=settings, generation=generation)
                )
            case ["kill", identity, gently]:
                self._local.kill(identity, gently)
            case ["pause", identity, paused]:
                self._local.pause_output(identity, paused)
            case ["welcome", liveness, folder, path]:
                self._liveness, self._next_beat = liveness, 0.0
                self._path += path
                if folder is not None and os.access(folder, os.X_OK):
                    os.chdir(folder)
            case ["end", None]:
                self._dismissed = True
            case ["end", why]:
                raise CallqError(f"refused: {why}")

    def _environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        return with_thread_caps(variables, cpu_share(self._workers)) | {
            SUPERVISOR_VARIABLE: json.dumps([self._path, self._preload])
        }

    def _report(self, event: Event) -> None:
        send = self._link.send
        match event:
            case Spoke(identity, messages):
                send(notes.pack_messages(identity, messages))
            case Printed(identity, stream, data):
                send(pack("printed", identity, stream, frames=[data]))
            case Joined():
                send(pack("joined", *event))
            case Lost():
                send(pack("lost", *event))
