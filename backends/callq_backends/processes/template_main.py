"""The inside of a template: a worker that imports the modules, and then forks instead of serving.

So the imports meet all that they would in any worker: the caller's path and settings, shipped
modules, and the watch on generators. Each fork returns from `prepare` with pipes of its own, and
carries on as a worker. The first also passes on what the imports logged and warned of.

A copy of the caller is a template too. It has those settings already, and is not inspected: forking
it is the user's choice, and there is no other way to start its workers.
"""

import gc
import marshal
import os
import select
import signal
import socket
import sys
import time
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module, invalidate_caches
from io import FileIO
from typing import Any, NoReturn

from callq import _compat, children
from callq.backend import Channel, Message
from callq.wire import inheritance
from callq.worker import process
from callq.worker.loop import Worker
from callq.worker.unseeded import finding_unseeded
from callq_backends.processes import child_main
from callq_backends.processes.hazards import Inspector, Refused, Unfit
from callq_backends.processes.template_protocol import (
    EXITED,
    MOST_BYTES,
    READY,
    REFUSED,
    STARTED,
    STATUS,
    UNFIT,
)

_MOST_DESCRIPTORS = 6


def main(descriptors: str, module: str) -> None:
    sock, plan = child_main.inherited(descriptors)
    with open(plan, "rb") as file:
        preload, settings, capture = marshal.load(file)
    _Fresh(socket.socket(fileno=sock), module, preload, capture, settings).serve()


def serve_as_copy(sock: socket.socket, module: str, preload: Sequence[str], capture: bool) -> None:
    _Copy(sock, module, preload, capture).serve()


class _Reports:
    """A template's channel. No queue is listening, so reports are kept for the first fork."""

    def __init__(self) -> None:
        self.kept: list[Message] = []

    def send(self, message: Message, final: bool) -> None:
        if not final:
            self.kept.append(message)

    def receive(self) -> Message:
        raise EOFError

    def pass_on(self, channel: Any) -> None:
        """Send the kept reports with the first order's number, so that they reach a client."""
        receive = channel.receive

        def receive_first() -> Message:
            channel.receive = receive
            order: Message = receive()
            for _, head, frames in self.kept:
                channel.send((order[0], head, frames), False)
            return order

        channel.receive = receive_first


class _Template(ABC):
    def __init__(
        self, sock: socket.socket, module: str, preload: Sequence[str], capture: bool
    ) -> None:
        self._socket, self._connect = children.private(sock), child_main.load(module)[0]
        self._modules, self._capture = preload, capture
        self.reports = _Reports()
        self._status_pipes: dict[int, FileIO] = {}  # by pid
        self._finalizers: list[Any] = []

    def serve(self) -> None:
        with ExitStack() as self._channel:
            process.serve(self.reports, self._next_signal, prepare=self._prepare)

    def _next_signal(self) -> bytes:
        return child_main.next_signal(self._signals)

    @abstractmethod
    def _load(self, worker: Worker) -> list[Any]:
        """Import the modules. Returns the generators that each fork must seed anew."""

    @abstractmethod
    def _on_fork(self, variables: Mapping[str, str]) -> None:
        """Called in each fork, with the variables of its launch."""

    def _import(self, worker: Worker, import_one: Callable[[str], None]) -> list[Any]:
        # As in a set-up, generators stay as the imports leave them until those have ended.
        with worker.streams.setting_up(list), finding_unseeded() as generators:
            for name in self._modules:
                import_one(name)
        self._take_finalizers()
        return generators

    def _prepare(self, worker: Worker) -> None:
        """Returns in each fork, and never in the template."""
        generators = self._load(worker)
        worker.control.reported = 0
        self._release_output()
        gc.freeze()  # a collection writes to each object, and so would copy every page

        (arguments, variables), (status, self._signals, tokens, sock, *output) = (
            self._fork_on_order()
        )
        os.setsid()
        for stream, pipe in enumerate(output, 1):
            os.dup2(pipe, stream)
            os.close(pipe)
        os.write(status, STATUS.pack(STARTED, os.getpid()))
        # The status pipe stays open until this worker ends, and its own forks must not hold it.
        os.register_at_fork(after_in_child=partial(_close_once, [status]))
        self._on_fork(variables)
        invalidate_caches()
        worker.streams.diverge(generators)
        channel: Channel = self._channel.enter_context(self._connect(tokens, sock, *arguments))
        worker.channel = worker.reporter.channel = channel
        self.reports.pass_on(channel)

    def _take_finalizers(self) -> None:
        """Keep the imports' finalizers for the template's own exit.

        Otherwise the first worker to exit would remove, say, a temporary folder that all are using.
        """
        found: list[Any] = [each for each in gc.get_objects() if type(each) is weakref.finalize]
        self._finalizers = [each for each in found if each.atexit]
        for finalizer in self._finalizers:
            finalizer.atexit = False

    def _release_output(self) -> None:
        """Let go of the output pipes, which belong to the first worker."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # a module closed or replaced it
                stream.flush()
        with open(os.devnull, "wb") as nowhere:
            for number in (1, 2) if self._capture else ():
                os.dup2(nowhere.fileno(), number)

    def _fork_on_order(self) -> tuple[Any, list[int]]:
        """In each fork, returns its order and its descriptors."""
        with _woken_by_children() as wakeups, warnings.catch_warnings(action="ignore"):
            poll = select.poll()
            for file in (self._socket, wakeups):
                poll.register(file, select.POLLIN)
            while True:
                try:
                    self._socket.send(READY)
                    while self._socket.fileno() not in dict(poll.poll()):
                        wakeups.read(4096)
                        self._reap()
                    order, files, _, _ = socket.recv_fds(
                        self._socket, MOST_BYTES, _MOST_DESCRIPTORS
                    )
                except ConnectionError:
                    self._exit()
                if not order:
                    self._exit()
                for number in files:
                    os.set_inheritable(number, False)
                with suppress(OSError):  # if the fork fails, closing the pipes reports that
                    if not (pid := os.fork()):
                        return marshal.loads(order), files
                    self._status_pipes[pid] = children.private(FileIO(files.pop(0), "w"))
                    self.reports.kept = []
                for number in files:
                    os.close(number)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with (
                    suppress(KeyError, BrokenPipeError),
                    self._status_pipes.pop(ended[0]) as status,
                ):
                    status.write(STATUS.pack(EXITED, os.waitstatus_to_exitcode(ended[1])))

    def _exit(self, note: bytes = b"") -> NoReturn:
        """Run the finalizers but no exit handlers: those are for the workers, which hold state."""
        for finalizer in self._finalizers:
            with suppress(Exception):
                finalizer()
        with suppress(OSError):
            self._socket.send(note[:MOST_BYTES])
        os._exit(0)


class _Fresh(_Template):
    def __init__(
        self, sock: socket.socket, module: str, preload: Sequence[str], capture: bool, order: bytes
    ) -> None:
        super().__init__(sock, module, preload, capture)
        self._settings = order

    def _load(self, worker: Worker) -> list[Any]:
        worker.handle((1, self._settings, ()))
        worker.control.current = 0  # else many log records would block, waiting for a queue
        self._inspector = Inspector(worker.context)
        try:
            generators = self._import(worker, self._import_and_inspect)
        except (Unfit, Refused) as error:
            self._give_up(UNFIT if type(error) is Unfit else REFUSED, str(error))
        except BaseException:  # each worker will meet it too, and report it
            self._give_up(b"", "")
        self._inspector.finish()
        return generators

    def _import_and_inspect(self, name: str) -> None:
        import_module(name)
        self._inspector.check(name)

    def _give_up(self, verdict: bytes, reason: str) -> NoReturn:
        self._take_finalizers()
        self._exit(verdict + reason.encode(errors="replace"))

    def _on_fork(self, variables: Mapping[str, str]) -> None:
        self._inspector.reopen_files()


class _Copy(_Template):
    def _load(self, worker: Worker) -> list[Any]:
        # `_import` looks at every object, which would copy all the caller's memory.
        is_needed = not all(map(sys.modules.__contains__, self._modules))
        return self._import(worker, self._try_import) if is_needed else []

    def _try_import(self, name: str) -> None:
        with suppress(BaseException):  # each worker will meet it too, and report it
            import_module(name)

    def _on_fork(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        inheritance.hide_hash_seed()
        if "TZ" in variables:
            time.tzset()
        _compat.renew_multiprocessing()


def _close_once(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


@contextmanager
def _woken_by_children() -> Iterator[FileIO]:
    """A pipe that turns readable when a child ends. Leaving restores the signal handlers.

    SIGTERM is blocked meanwhile: systemd sends it to every process of a service, and the workers
    need their template until they exit.
    """
    reading, writing = children.pipe()
    with reading, writing:
        os.set_blocking(writing.fileno(), False)
        wakeup = signal.set_wakeup_fd(writing.fileno(), warn_on_full_buffer=False)
        handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        yield reading
        signal.signal(signal.SIGCHLD, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(wakeup)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
