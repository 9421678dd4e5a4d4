"""A launch that lasts as long as a process on this machine."""

import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from callq.children import Child, kill_group
from callq.errors import describe_exit
from callq_backends.remote.files import read_tail, with_stderr

_GRACE_SECONDS = 1.0


class Process:
    """Runs `argv` with `key` on its standard input. It does not outlive this program."""

    def __init__(self, argv: Sequence[str], key: str) -> None:
        self._name = argv[0]
        with ExitStack() as resources:
            self._stderr = resources.enter_context(tempfile.TemporaryFile())
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            self._process = Child(argv, **streams, stderr=self._stderr, bufsize=0)
            resources.callback(self._process.end)
            assert self._process.stdin is not None
            with suppress(BrokenPipeError), self._process.stdin as stdin:
                stdin.write(f"{key}\n".encode())
            self._resources = resources.pop_all()

    def ended(self) -> str | None:
        if (exitcode := self._process.poll()) is None:
            return None
        return with_stderr(f"{self._name} {describe_exit(exitcode)}", read_tail(self._stderr))

    def stop(self) -> None:
        with self._resources, suppress(subprocess.TimeoutExpired):
            if self._process.poll() is None:
                kill_group(self._process.pid, gently=True)
            self._process.wait(_GRACE_SECONDS)
