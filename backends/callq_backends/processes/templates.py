"""Templates: processes that import the `preload` modules once, and fork the workers.

Libraries read the environment as they are imported, so only launches with the same one share a
template. A launch makes its worker's pipes at once, and joins the template's queue. Each time that
the template says READY, it is sent the pipes of one worker, and forks. So nothing here waits for an
import.

The template is the workers' parent, and passes on their exit codes. Nothing else depends on the
template: this process tethers and kills the workers, and they outlive the template.

If a template ends before it is ready, its workers are spawned instead. Each then imports the
modules itself, and so reports an error or a crash as any worker would. `template_main.py` is the
other side.

A template is a fresh interpreter, unless `mp_context` asks for a copy of the caller. The caller is
copied only once, so that template cannot be replaced. Its forks set their own environment.
"""

import logging
import os
import selectors
import socket
import subprocess
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from tempfile import TemporaryFile
from typing import Any

from callq import children
from callq.backend import Launch
from callq.wire.messages import encode
from callq_backends.processes import system
from callq_backends.processes.child import File, WorkerProcess, interpreter
from callq_backends.processes.template_protocol import (
    EXITED,
    MOST_BYTES,
    READY,
    REFUSED,
    STATUS,
    UNFIT,
)

_EXIT_SECONDS = 5.0  # seconds, for a template that has been stopped or is stuck
_MAIN = "callq_backends.processes.template_main"
_CALLER = "the copy of the caller"  # that template's key
_CALLER_GONE = REFUSED + b"the copy of the caller that workers are forked from has died"


class Forked:
    """A worker that is a template's child, or is waiting to be.

    The template and the worker both hold the other end of `status`. So if the template has died,
    that pipe closes when the worker does.
    """

    def __init__(self) -> None:
        with children.no_forks:
            self.status, self.theirs = map(children.private, children.pipe())
        os.set_blocking(self.status.fileno(), False)
        self.pid: int | None = None
        self._exitcode: int | None = None
        self._has_ended = self._is_unwanted = False
        self._tether: children.Tether | None = None

    def read_status(self) -> bool:
        while not self._has_ended and (data := self.status.read(STATUS.size)) is not None:
            kind, number = STATUS.unpack(data) if data else (EXITED, None)
            if kind == EXITED:
                self._has_ended, self._exitcode = True, number
            else:
                self._adopt(number)
        return self._has_ended

    def _adopt(self, pid: Any) -> None:
        self.pid = pid
        try:
            self._tether = children.Tether(pid)
        except OSError:  # the worker has died already, or must not run untethered
            self._is_unwanted = True
        if self._is_unwanted:
            self.kill(False)

    def kill(self, gently: bool) -> None:
        if self.pid is None:
            self._is_unwanted = True
            self.theirs.close()  # this ends the launch, unless the template has the pipe already
        elif not self._has_ended:
            children.kill_group(self.pid, gently)

    def end(self) -> int | None:
        self.kill(False)
        if not self.read_status():
            while _wait_readable(self.status, _EXIT_SECONDS) and not self.read_status():
                pass
        if self._tether is not None:
            self._tether.close()
        return self._exitcode


class Template:
    def __init__(self, start: Callable[[socket.socket], "children.Child | _Copy"]) -> None:
        """`start` makes the process, given its end of the socket."""
        self.waiting: deque[tuple[WorkerProcess, Forked]] = deque()
        self.workers: set[WorkerProcess] = set()  # waiting or alive
        self.has_imported = self.is_watched = self._is_ready = False
        with ExitStack() as ours:
            self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            ours.enter_context(children.private(self.socket))
            with theirs:
                # gevent and eventlet make sockets non-blocking.
                os.set_blocking(theirs.fileno(), True)
                self._child = start(theirs)
            ours.pop_all()

    def add(self, worker: WorkerProcess) -> None:
        worker.run_in(forked := Forked())
        self.workers.add(worker)
        self.waiting.append((worker, forked))
        self._order_fork()

    def receive(self) -> bytes:
        """The template's next note, or empty bytes if the template has died."""
        note = b""
        with suppress(OSError):
            note = self.socket.recv(MOST_BYTES)
        if note == READY:
            self.has_imported = self._is_ready = True
            self._order_fork()
        return note

    def _order_fork(self) -> None:
        while self._is_ready and self.waiting:
            worker, forked = self.waiting.popleft()
            if forked.theirs.closed:
                continue
            self._is_ready = False
            files = [forked.theirs, *worker.their_files, *worker.their_output]
            try:
                with forked.theirs:
                    numbers = [file.fileno() for file in files]
                    order = encode((worker.arguments, dict(worker.launch.env)))
                    socket.send_fds(self.socket, [order], numbers)
            except OSError as error:
                worker.reason = f"could not be forked ({error})"
                self._is_ready = True
            worker.close_theirs()

    def close(self) -> None:
        self.socket.close()
        with suppress(subprocess.TimeoutExpired):  # time to run the imports' finalizers
            self._child.wait(_EXIT_SECONDS if self.has_imported else 0)
        self._child.end()


def _start_fresh(first: WorkerProcess, sock: socket.socket) -> children.Child:
    """Start a template. What its imports print goes to the pipes of the first worker."""
    with TemporaryFile() as plan:
        launch = first.launch
        plan.write(encode((tuple(launch.preload), launch.settings, launch.capture)))
        plan.seek(0)
        return interpreter(_MAIN, [first.module], [sock, plan], first)


class _Copy:
    """A fork of this process that serves as a template, and ends as a `children.Child` does."""

    def __init__(
        self, module: str, preload: Sequence[str], capture: bool, sock: socket.socket
    ) -> None:
        from callq.worker.forking import run_in_fork
        from callq_backends.processes.template_main import serve_as_copy

        self._pid = run_in_fork(partial(serve_as_copy, sock, module, preload, capture))
        self._tether = children.Tether(self._pid)

    def wait(self, timeout: float) -> None:
        with system.exit_notice(
            self._pid, lambda: os.waitpid(self._pid, os.WNOHANG)[0] > 0
        ) as exited:
            _wait_readable(exited, timeout)

    def end(self) -> None:
        children.kill_group(self._pid)
        self._tether.close()
        with suppress(ChildProcessError):  # a server may reap any child of its own
            os.waitpid(self._pid, 0)


def _wait_readable(file: File, timeout: float) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(file, selectors.EVENT_READ)
        return bool(selector.select(timeout))


class Templates:
    """One backend's templates. The callbacks watch a socket, and start a worker again."""

    def __init__(
        self,
        watch: Callable[[Any, Callable[..., None]], None],
        unwatch: Callable[[Any], None],
        start_again: Callable[[WorkerProcess, bool], None],
    ) -> None:
        self._watch, self._unwatch, self._start_again = watch, unwatch, start_again
        self._running: dict[Hashable, Template] = {}
        self._verdicts: dict[Hashable, bytes] = {}  # the last note of each template that won't fork
        self._latest: dict[int, Hashable] = {}  # each worker index's last template key
        self._generation = 0

    def copy_caller(self, module: str, preload: Sequence[str], capture: bool) -> None:
        """Every worker will be a fork of this process as it is now."""
        self._verdicts[_CALLER] = _CALLER_GONE  # in case the fork fails
        # Without `no_forks`: libraries take locks before a fork, and another fork may hold those.
        self._running[_CALLER] = Template(partial(_Copy, module, preload, capture))
        self._verdicts[_CALLER] = b""

    def fork(self, worker: WorkerProcess) -> bool:
        """Returns False if the worker has to be spawned instead."""
        launch = worker.launch
        key = _CALLER if _CALLER in self._verdicts else _key(launch)
        if launch.generation > self._generation and key != _CALLER:
            self._generation, self._latest = launch.generation, {}
            self._end_unused()
        self._latest[launch.worker] = key
        if (verdict := self._verdicts.get(key, b"")).startswith(REFUSED):
            raise OSError(verdict[1:].decode(errors="replace"))
        if verdict:
            return False
        if key not in self._running:
            with children.no_forks:
                self._running[key] = Template(partial(_start_fresh, worker))
        if not (template := self._running[key]).is_watched:
            self._watch(template.socket, partial(self._on_readable, key))
            template.is_watched = True
        template.add(worker)
        return True

    def _on_readable(self, key: Hashable, *_: object) -> None:
        template = self._running[key]
        if (note := template.receive()) == READY:
            return
        if note.startswith(UNFIT) and note not in self._verdicts.values():
            logging.getLogger("callq").warning("%s", note[1:].decode(errors="replace"))
        if note or key == _CALLER:
            self._verdicts[key] = note or _CALLER_GONE
        self._end(key)
        for worker, forked in template.waiting:
            if not forked.theirs.closed:
                self._start_again(worker, bool(note) or template.has_imported)
                forked.theirs.close()

    def forget(self, worker: WorkerProcess) -> None:
        for template in self._running.values():
            template.workers.discard(worker)
        self._end_unused()

    def _end_unused(self) -> None:
        """A template stays while it has workers, or may be needed for another."""
        for key, template in list(self._running.items()):
            if not template.workers and key not in self._latest.values():
                self._end(key)

    def _end(self, key: Hashable) -> None:
        template = self._running.pop(key)
        self._unwatch(template.socket)
        template.close()

    def close(self) -> None:
        for key in list(self._running):
            self._end(key)


def _key(launch: Launch) -> Hashable:
    return launch.generation, tuple(launch.preload), frozenset(launch.env.items()), launch.capture
