"""Workers dial a ZeroMQ ROUTER, over ipc in a private folder."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress

import zmq

from callq.backend import Event, Joined, Launch, Message, Spoke
from callq_backends.processes import system
from callq_backends.processes.child import Child
from callq_backends.processes.janitor import Janitor
from callq_backends.processes.local import LocalBackend
from callq_backends.zeromq import frames, ipc_lines
from callq_backends.zeromq.ipc_lines import ADDRESS, ORDERS, Journal

# A socket's path must fit in about 100 bytes.
_LONGEST_TEMP_FOLDER = 75
_MOST_PER_POLL = 1000
_WORKER_MODULE = "callq_backends.zeromq.ipc_worker"


class IpcBackend(LocalBackend):
    can_send_ahead = True

    def open(self) -> None:
        super().open()
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
        self.folder = tempfile.mkdtemp(prefix="callq-", dir=None if short else "/tmp")
        self._janitor = Janitor('exec /bin/rm -rf -- "$1"', self.folder)
        self._endpoint = f"ipc://{self.folder}/queue"
        self._context = zmq.Context()
        self._router = frames.socket(self._context, zmq.ROUTER)
        self._router.router_mandatory = True
        self._router.bind(self._endpoint)
        self._watch(self._router.getsockopt(zmq.FD), lambda _, events: self._receive(events))
        self._unread = False
        self._journals: dict[int, Journal] = {}

    def launch(self, launch: Launch) -> None:
        with tempfile.TemporaryFile(dir=self.folder, buffering=0) as file:
            file.write(bytes(Journal.SIZE))  # not sparse: a full disk must show now
            arguments = [self._endpoint, str(launch.identity), str(file.fileno())]
            journal = Journal(file.fileno())
            self._adopt(Child(launch, _WORKER_MODULE, arguments, [file.fileno()]))
            self._journals[launch.identity] = journal

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        with self._lock:
            if (child := self._children.get(identity)) is None:
                return
            try:
                frames.send(self._router, ADDRESS.pack(ORDERS, identity), frames.MORE)
                ipc_lines.send(self._router, messages)
            except zmq.ZMQError:
                system.kill_group(child.pid)  # unreachable: its loss will return the task
            else:
                child.tokens.grant(messages)
            # The descriptor is edge-triggered, and a send can swallow the edge.
            if not self._unread and frames.has_input(self._router):
                self._unread = True
                self.wake()

    def poll(self, timeout: float | None) -> Sequence[Event]:
        if self._unread:
            self._receive(self._events)
        return super().poll(0 if self._unread else timeout)

    def _receive(self, events: list[Event]) -> None:
        heard: dict[int, list[Message]] = {}
        with self._lock:
            for _ in range(_MOST_PER_POLL):
                self._unread = frames.has_input(self._router)
                if not self._unread:
                    break
                self._receive_one(heard, events)
        for identity, messages in heard.items():
            events += self._children[identity].printed()
            events.append(Spoke(identity, messages))

    def _receive_one(self, heard: dict[int, list[Message]], events: list[Event]) -> None:
        address = self._router.recv()
        line, identity = ADDRESS.unpack(address)
        receipt, messages = ipc_lines.receive(self._router)
        if (child := self._children.get(identity)) is None:
            return
        if line == ORDERS:
            events.append(Joined(identity, child.pid))
            return
        heard.setdefault(identity, []).extend(messages)
        if receipt:
            with suppress(zmq.ZMQError):  # it has died, and `poll` will say so
                self._router.send_multipart([address, b""])
        else:
            self._journals[identity].count += 1

    def _bury(self, child: Child, events: list[Event]) -> None:
        self._receive(events)
        with closing(self._journals.pop(child.identity)) as journal:
            events += [*child.printed(), Spoke(child.identity, list(journal.unheard()))]
        super()._bury(child, events)

    def close(self) -> None:
        super().close()
        self._context.destroy()
        self._janitor.finish()
