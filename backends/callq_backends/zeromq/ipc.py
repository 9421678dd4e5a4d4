"""The local zmq backend: workers dial a ZeroMQ ROUTER, over ipc in a private folder.

Processes, tokens and output are handled as on the subprocess backend. The sockets are in
`ipc_sockets.py`, and `ipc_ring.py` keeps a worker's last replies through its crash.
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from callq.backend import Event, Joined, Launch, Lender, Message, Spoke
from callq.children import ExitCleaner
from callq_backends.processes.child import WorkerProcess
from callq_backends.processes.local import LocalBackend
from callq_backends.zeromq.ipc_ring import ReplyRing

if TYPE_CHECKING:
    from callq_backends.zeromq.ipc_sockets import Router

# A socket's path must fit in about 100 bytes.
_LONGEST_TEMP_FOLDER = 70
_MOST_PER_POLL = 1000


class IpcBackend(LocalBackend):
    can_send_ahead = True
    _worker_module = "callq_backends.zeromq.ipc_worker"
    _router: "Router | None" = None
    _may_have_input = False

    def open(self) -> None:
        super().open()
        self._make_folder()
        self._lenders: dict[int, Lender] = {}
        self._rings: dict[int, ReplyRing] = {}

    def _make_folder(self) -> None:
        short = len(os.fsencode(temporary := tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
        os.makedirs(temporary, 0o700, exist_ok=True)
        self.folder = tempfile.mkdtemp(prefix="callq-", dir=temporary if short else "/tmp")
        self._cleaner = ExitCleaner('exec /bin/rm -rf -- "$1"', self.folder)

    def _move_if_deleted(self) -> None:
        """Replace a folder that a cleaner deleted. Another user may have taken the old name."""
        if os.path.exists(self.folder if self._router is None else f"{self.folder}/queue"):
            return
        old = self._cleaner
        self._make_folder()
        old.finish()
        if self._router is not None:
            self._router.listen(self.folder)
            self._may_have_input = True  # binding may have swallowed an edge

    def launch(self, launch: Launch) -> None:
        self._move_if_deleted()
        file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
        try:
            ring = ReplyRing.create(file)
        except OSError as error:
            file.close()
            raise OSError(f"{error.strerror} in {self.folder}; TMPDIR can move it") from error
        arguments = self.folder, str(launch.identity)
        self._adopt(WorkerProcess(launch, self._worker_module, file, *arguments))
        self._rings[launch.identity] = ring
        if self._router is None:
            self._listen()

    def _listen(self) -> None:
        """Called after the first launch, so that pyzmq's slow import overlaps a worker's start."""
        from callq_backends.zeromq.ipc_sockets import Router

        self._router, self._may_have_input = Router(self.folder), True
        self._watch(self._router.descriptor, lambda _, events: self._receive(events))

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if (child := self._children.get(identity)) is not None and self._router is not None:
            child.tokens.grant(messages)
            self._router.send(identity, messages)

    def lend(self, identity: int) -> Lender | None:
        return self._lenders[identity]

    def poll(self, timeout: float | None) -> Sequence[Event]:
        if self._may_have_input:  # the descriptor is edge-triggered, and will not signal this again
            self._receive(self._events)
            timeout = 0.0
        return super().poll(timeout)

    def _receive(self, events: list[Event]) -> None:
        received: dict[int, list[Message]] = {}
        for _ in range(_MOST_PER_POLL):
            self._may_have_input = self._router is not None and self._router.has_input()
            if self._router is None or not self._may_have_input:
                break
            identity, messages, in_ring = self._router.receive()
            if (child := self._children.get(identity)) and not messages:
                send = self._router.connect(identity)
                self._lenders[identity] = self._lender(child, send, sys.maxsize)
                self._on_greeting(child, events)
            elif child:
                received.setdefault(identity, []).extend(messages)
                self._rings[identity].count += in_ring
        for identity, messages in received.items():
            events += self._children[identity].printed()
            events.append(Spoke(identity, messages))

    def _on_greeting(self, child: WorkerProcess, events: list[Event]) -> None:
        if child.process.pid is None:  # a fork has already written its pid to its status pipe
            child.process.read_status()
        if child.process.pid is not None:
            events.append(Joined(child.identity, child.process.pid))

    def _reap(self, child: WorkerProcess, events: list[Event]) -> None:
        self._receive(events)
        with closing(self._rings.pop(child.identity)) as ring:
            events += [*child.printed(), Spoke(child.identity, list(ring.undelivered()))]
        super()._reap(child, events)

    def _release(self, child: WorkerProcess) -> None:
        super()._release(child)
        self._lenders.pop(child.identity, None)
        if self._router is not None:
            self._router.disconnect(child.identity)
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.folder, str(child.identity)))

    def close(self) -> None:
        super().close()
        if self._router is not None:
            self._router.close()
        self._cleaner.finish()
