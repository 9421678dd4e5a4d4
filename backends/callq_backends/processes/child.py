"""One worker process on this machine, with every line to it but the one for messages."""

import os
import select
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from io import FileIO

from callq import _compat, children
from callq.backend import Event, Launch, Lost, Printed
from callq_backends.processes import system
from callq_backends.processes.tokens import Tokens

# -P keeps the current folder off the path, and the caller's path goes behind the standard
# library until the worker has loaded. Nothing here is text from the user: that comes as arguments.
_BOOT = (
    "import sys; module, count, *rest = sys.argv[1:]; sys.path += rest[int(count):]; "
    "__import__(module, fromlist=['main']).main(*rest[:int(count)])"
)


class WorkerProcess:
    """Runs `module.main(tokens, signals, *arguments)` in a fresh interpreter."""

    def __init__(
        self, launch: Launch, module: str, arguments: Sequence[str], inherit: Sequence[int] = ()
    ) -> None:
        self.identity = launch.identity
        self.output: dict[int, FileIO] = {}
        self._printed = select.poll()
        with children.no_forks, ExitStack() as ours, ExitStack() as theirs:
            self.tokens = Tokens()
            ours.enter_context(self.tokens.reading)
            ours.enter_context(children.private(self.tokens.writing))
            signals, self._signals = children.pipe()
            theirs.enter_context(signals)
            ours.enter_context(children.private(self._signals))
            os.set_blocking(self._signals.fileno(), False)
            streams = {}
            for stream in (1, 2) if launch.capture else ():
                reading, writing = children.pipe()
                self.output[stream] = ours.enter_context(reading)
                streams[stream] = theirs.enter_context(writing)
                os.set_blocking(reading.fileno(), False)
                self._printed.register(reading, select.POLLIN)
            lines = [self.tokens.reading.fileno(), signals.fileno()]
            self._process = children.Child(
                _command(module, [*map(str, lines), *arguments]),
                stdin=subprocess.DEVNULL,
                stdout=streams.get(1),
                stderr=streams.get(2),
                pass_fds=[*lines, *inherit],
                env={**os.environ, **launch.env},
            )
            ours.callback(self._process.end)
            self.pid = self._process.pid
            self.exited = ours.enter_context(system.exit_notice(self.pid))
            self.close = ours.pop_all().close

    def signal(self, data: bytes) -> None:
        with suppress(BrokenPipeError):
            self._signals.write(data)

    def printed(self) -> list[Event]:
        """Ask after reading messages: the output that came before them is then in the pipes."""
        if not self._printed.poll(0):
            return []
        chunks = ((stream, pipe.read(1 << 20)) for stream, pipe in self.output.items())
        return [Printed(self.identity, stream, data) for stream, data in chunks if data]

    def bury(self) -> list[Event]:
        """Kill whatever is left of it, and say how it went."""
        exitcode = self._process.end()
        return [*self.printed(), Lost(self.identity, exitcode, self.tokens.revoke())]


def _command(module: str, arguments: list[str]) -> list[str]:
    path = [os.path.abspath(entry) for entry in sys.path]
    boot = ["-P", "-u", "-c", _BOOT, module, str(len(arguments))]
    return [sys.executable, *_compat.interpreter_flags(), *boot, *arguments, *path]
