"""Workers dial a ZeroMQ ROUTER, over ipc in a private folder."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

import zmq

from callq.backend import Event, Joined, Launch, Message, Spoke
from callq_backends.processes import system
from callq_backends.processes.child import Child
from callq_backends.processes.local import LocalBackend
from callq_backends.zeromq import frames
from callq_backends.zeromq.frames import ADDRESS, ORDERS, REPORTS

# A socket's path must fit in about 100 bytes.
_LONGEST_TEMP_FOLDER = 70
_MOST_PER_POLL = 1000


class IpcBackend(LocalBackend):
    """One task in flight: ZeroMQ sends in the background, so a crash could lose earlier replies."""

    def open(self) -> None:
        super().open()
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
        self.folder = tempfile.mkdtemp(prefix="callq-", dir=None if short else "/tmp")
        self._janitor = _start_janitor(self.folder)
        self._endpoint = f"ipc://{self.folder}/queue"
        self._context = zmq.Context()
        self._router = frames.socket(self._context, zmq.ROUTER)
        self._router.router_mandatory = True
        self._router.bind(self._endpoint)
        self._watch(self._router.getsockopt(zmq.FD), lambda _, events: self._receive(events))
        self._unread = False

    def launch(self, launch: Launch) -> None:
        arguments = [self._endpoint, str(launch.identity)]
        self._adopt(Child(launch, "callq_backends.zeromq.ipc_worker", arguments))

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        with self._lock:
            if (child := self._children.get(identity)) is None:
                return
            try:
                for message in messages:
                    self._router.send(ADDRESS.pack(ORDERS, identity), frames.MORE)
                    frames.send(self._router, message)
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
        with self._lock:
            for _ in range(_MOST_PER_POLL):
                self._unread = frames.has_input(self._router)
                if not self._unread:
                    break
                self._receive_one(events)

    def _receive_one(self, events: list[Event]) -> None:
        address = self._router.recv()
        line, identity = ADDRESS.unpack(address)
        message = frames.receive(self._router)
        if (child := self._children.get(identity)) is None:
            return
        if not message[1]:
            events.append(Joined(identity, child.pid))
            return
        events += child.printed()
        events.append(Spoke(identity, [message]))
        if line == REPORTS:
            try:
                self._router.send_multipart([address, b""])
            except zmq.ZMQError:
                system.kill_group(child.pid)

    def _bury(self, child: Child, events: list[Event]) -> None:
        self._receive(events)
        super()._bury(child, events)

    def close(self) -> None:
        super().close()
        self._context.destroy()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._janitor.communicate()


def _start_janitor(folder: str) -> "subprocess.Popen[Any]":
    """Removes the folder when its input closes, which even SIGKILL of this process brings about."""
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", 'read _; exec /bin/rm -rf -- "$0"', folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )
    assert janitor.stdin is not None
    system.private(janitor.stdin)
    return janitor
