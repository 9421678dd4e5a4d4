"""Cleaning up after a program that may be killed."""

import subprocess
from collections.abc import Mapping
from contextlib import suppress

from callq_backends.processes import system


class Janitor:
    """Runs a shell script on `finish`, or when this process ends, even by SIGKILL."""

    def __init__(self, script: str, *arguments: str, env: Mapping[str, str] | None = None) -> None:
        self._shell = system.spawn(
            ["/bin/sh", "-c", f"read _; {script}", "callq-janitor", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=env,
        )
        assert self._shell.stdin is not None
        self._trigger = system.private(self._shell.stdin)

    def finish(self) -> None:
        with suppress(BrokenPipeError), self._trigger:
            self._trigger.write(b"\n")  # closing is not enough while a fork holds a copy
        self._shell.wait()
