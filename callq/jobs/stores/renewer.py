"""A small child process that renews this process's leases on a remote store.

A thread could not renew them while a job holds the GIL. An open connection could stand for a live
consumer, but it stays open through a stalled proxy and after a machine loses power, and nothing
would reopen it after a restart of the server.
"""

import dataclasses
import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack

import callq
from callq import forks
from callq.backend import WORKER_VARIABLE
from callq.children import Child, python
from callq.jobs.errors import StoreError
from callq.jobs.stores.address import StoreAddress

_COMMAND = ["-P", "-c", "from callq.jobs.stores.heartbeat import main; main()"]


class LeaseRenewer:
    """Shared by all of a process's users of one store, and stopped when the last is gone."""

    def __init__(self, address: StoreAddress) -> None:
        self._child = _HeartbeatProcess(address)
        weakref.finalize(self, self._child.stop).atexit = False

    @classmethod
    def shared(cls, address: StoreAddress) -> "LeaseRenewer":
        forks.notice()
        return _renewers.get(address) or _renewers.setdefault(address, cls(address))

    def keep_alive(self, queue: str, token: str, lease: float) -> None:
        with self._child.lock:
            self._child.ensure_started()
            self._child.kept[token] = [token, queue, lease]
            self._child.send([token, queue, lease])

    def drop(self, token: str) -> None:
        forks.notice()  # A fork calls this, and `stop`, when it frees what it inherited.
        with self._child.lock:
            if self._child.kept.pop(token, None):
                self._child.send([token])


class _HeartbeatProcess:
    def __init__(self, address: StoreAddress) -> None:
        self.lock = threading.RLock()
        self.kept: dict[str, list[Any]] = {}
        self._address = address
        self._process: Child | None = None
        self._watcher: threading.Thread | None = None
        _children.add(self)

    def ensure_started(self) -> None:
        if self._process is not None:
            return
        # The child has its own session, so Ctrl-C does not end the leases of a draining consumer.
        process = self._process = Child(
            [python(), *_COMMAND],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            # As in a worker, importing callq then leaves out the task queue.
            env=os.environ | {"PYTHONPATH": _import_path(), WORKER_VARIABLE: "1"},
        )
        try:
            self._handshake(process)
        except BaseException:
            self._end_process()
            raise
        self._watcher = threading.Thread(
            target=self._replace_if_killed, args=(process,), name="callq-renewer", daemon=True
        )
        self._watcher.start()

    def send(self, message: list[Any]) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):  # The process has died. Its replacement is sent every token.
                self._process.stdin.write(msgpack.packb(message))

    def stop(self) -> None:
        forks.notice()
        with self.lock:
            self.kept.clear()
            self._end_process()
        if self._watcher and self._watcher is not threading.current_thread():
            self._watcher.join(timeout=1)

    def disown(self) -> None:
        """In a fork: the child process is the parent's, and a lock may have been inherited held."""
        self.lock, self._watcher = threading.RLock(), None
        self.kept.clear()
        process, self._process = self._process, None
        if process:
            with process:  # Closes our copies of the pipes.
                process.returncode = 0

    def _handshake(self, process: Child) -> None:
        self.send([os.getpid(), dataclasses.astuple(self._address)])
        if not (process.stdout and process.stdout.read(1)):
            raise StoreError(f"the process that renews leases did not start with {python()}")
        for message in list(self.kept.values()):
            self.send(message)

    def _replace_if_killed(self, process: Child) -> None:
        process.wait()
        with self.lock:
            if self._process is process:
                self._end_process()
                if self.kept:
                    self.ensure_started()

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with process:  # Closes the pipes.
                process.end()


def _import_path() -> str:
    """`sys.path` without the current folder, which may have changed since callq was imported."""
    home = Path(callq.__file__).parents[1]
    return os.pathsep.join(map(str, [*filter(None, sys.path), home]))


_renewers: weakref.WeakValueDictionary[StoreAddress, LeaseRenewer] = weakref.WeakValueDictionary()
_children: weakref.WeakSet[_HeartbeatProcess] = weakref.WeakSet()


def _disown_all() -> None:
    for child in list(_children):
        child.disown()
    _renewers.clear()


forks.on_fork(_disown_all)
