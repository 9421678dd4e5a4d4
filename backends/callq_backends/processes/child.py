"""One worker process on this machine, with its pipes for tokens, signals and output.

The pipes are made first, and the process later: `spawn` starts a fresh interpreter that inherits
them, or a template forks a process. The process runs `child_main`, with the `connect` of its
backend's worker module.
"""

import os
import select
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from io import FileIO
from typing import Protocol

from callq import _compat, children
from callq.backend import Event, Launch, Lost, Printed
from callq_backends.processes import system
from callq_backends.processes.tokens import Tokens

# -P keeps the current folder off the path, and the caller's path goes behind the standard
# library until the worker has loaded. Nothing here is text from the user: that comes as arguments.
# Loading makes no garbage, and looking for some would take a tenth of its time.
_BOOT = (
    "import gc, sys; gc.disable(); "
    "module, count, *rest = sys.argv[1:]; sys.path += rest[int(count):]; "
    "__import__(module, fromlist=['main']).main(*rest[:int(count)])"
)


class File(children.Closable, Protocol):
    def fileno(self) -> int: ...


class Process(Protocol):
    """A worker's process: `Spawned` or `Forked`."""

    @property
    def pid(self) -> int | None:
        """None until the process exists."""

    @property
    def status(self) -> File:
        """Turns readable when the process has started or ended."""

    def read_status(self) -> bool:
        """Returns whether the process has ended."""

    def kill(self, gently: bool) -> None: ...

    def end(self) -> int | None:
        """Kill the rest of the process group, and return the exit code if that is known."""


def interpreter(
    module: str, arguments: Sequence[str], files: Sequence[File], worker: "WorkerProcess"
) -> children.Child:
    """Runs `module.main(descriptors, *arguments)`, where the first lists the numbers of `files`."""
    numbers = [file.fileno() for file in files]
    given = [",".join(map(str, numbers)), *arguments]
    boot = ["-P", "-u", "-c", _BOOT, module, str(len(given))]
    path = [os.path.abspath(entry) for entry in sys.path]
    stdout, stderr = worker.their_output or (None, None)
    return children.Child(
        [children.python(), *_compat.interpreter_flags(), *boot, *given, *path],
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        pass_fds=[*numbers, *worker.handed_down],
        env={**os.environ, **worker.launch.env},
    )


class Spawned:
    """A worker that is our own child."""

    def __init__(self, child: children.Child) -> None:
        self.pid, self.end = child.pid, child.end
        try:
            self.status = system.exit_notice(child.pid, lambda: child.poll() is not None)
        except BaseException:
            child.end()
            raise

    def read_status(self) -> bool:
        return True

    def kill(self, gently: bool) -> None:
        children.kill_group(self.pid, gently)


class WorkerProcess:
    """The worker will call `module.connect(tokens, transport, *arguments)`. Owns `transport`."""

    process: Process
    handed_down: Sequence[int] = ()  # the caller's descriptors that the worker inherits

    def __init__(self, launch: Launch, module: str, transport: File, *arguments: str) -> None:
        self.launch, self.identity = launch, launch.identity
        self.module, self.arguments = module, arguments
        self.reason = ""  # why the worker was lost, if its exit code will not say
        self.output: dict[int, FileIO] = {}
        self.their_output: list[File] = []
        with children.no_forks, ExitStack() as ours:
            theirs = ours.enter_context(ExitStack())
            theirs.callback(transport.close)
            self.tokens = Tokens()
            ours.enter_context(self.tokens.reading)
            ours.enter_context(children.private(self.tokens.writing))
            signals, self._signals = children.pipe()
            theirs.enter_context(signals)
            ours.enter_context(children.private(self._signals))
            os.set_blocking(self._signals.fileno(), False)
            for stream in (1, 2) if launch.capture else ():
                reading, writing = children.pipe()
                self.output[stream] = ours.enter_context(reading)
                self.their_output.append(theirs.enter_context(writing))
                os.set_blocking(reading.fileno(), False)
            self.their_files: list[File] = [signals, self.tokens.reading, transport]
            self.close_theirs, self._ours = theirs.close, ours.pop_all()
        self._has_printed = _probe(self.output)

    def spawn(self) -> None:
        main, arguments = "callq_backends.processes.child_main", [self.module, *self.arguments]
        child = interpreter(main, arguments, self.their_files, self)
        self.run_in(Spawned(child))
        self.close_theirs()

    def run_in(self, process: Process) -> None:
        self.process = process
        self._ours.callback(process.status.close)

    def signal(self, data: bytes) -> None:
        with suppress(BrokenPipeError):
            self._signals.write(data)

    def printed(self) -> list[Event]:
        """Ask after reading messages: the output that came before them is then in the pipes."""
        if not self._has_printed(0):
            return []
        chunks = ((stream, pipe.read(1 << 20)) for stream, pipe in self.output.items())
        return [Printed(self.identity, stream, data) for stream, data in chunks if data]

    def reap(self) -> list[Event]:
        """Kill what is left of the worker. Returns its last output, and then `Lost`."""
        if (exitcode := self.process.end()) is None and not self.reason:
            was_forked = self.process.pid is not None
            self.reason = "died after its template had" if was_forked else "could not be forked"
        return [*self.printed(), Lost(self.identity, exitcode, self.tokens.revoke(), self.reason)]

    def close(self) -> None:
        self._ours.close()


def _probe(pipes: Mapping[int, FileIO]) -> Callable[[int], object]:
    """Returns a function that tells, in one system call, whether any pipe has data."""
    if not hasattr(select, "poll"):  # eventlet removes it
        return lambda timeout: True
    probe = select.poll()
    for pipe in pipes.values():
        probe.register(pipe, select.POLLIN)
    return probe.poll
