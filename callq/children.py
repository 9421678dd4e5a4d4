"""The one way to start a process that ends with this one, even if this one is killed.

A child leads a process group, and a `Tether` ties that group to us. On Linux the tether is a pipe
whose two ends we hold, each set to send SIGKILL to the group when the other closes. The kernel
closes them when we die, so no code has to run, here or in the child, and any program will do.
Other POSIX systems get a shell that waits for a pipe of ours to close and then kills the group.
On Windows the group is a job object, whose only handle is ours.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from io import FileIO
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from callq import _compat, forks
from callq.errors import Unsupported


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)

_private: WeakSet[Closable] = WeakSet()

# Held while a process is started. A fork then would inherit the pipe whose closing shows that
# the new program is running, and the start would wait for as long as that fork lived.
no_forks = threading.RLock()


def private(end: C) -> C:
    """Close this in any forked child, so that only this process keeps the other end waiting."""
    _private.add(end)
    return end


def _close_private() -> None:
    _compat.reset_after_fork(no_forks)
    for end in list(_private):
        with suppress(OSError):
            end.close()


forks.on_fork(_close_private)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=no_forks.acquire, after_in_parent=no_forks.release)


def pipe() -> tuple[FileIO, FileIO]:
    reading, writing = os.pipe()
    return FileIO(reading), FileIO(writing, "w")


def python() -> str:
    """The interpreter to start. Where Python is embedded, `sys.executable` may be its host."""
    if getattr(sys, "frozen", False):
        raise Unsupported(
            "a frozen app, such as PyInstaller makes, has no Python for callq to start, and would "
            'start copies of itself instead; a TaskQueue can use backend="thread" there'
        )
    if sys.orig_argv and sys.executable:  # an embedded Python has no command line of its own
        return sys.executable
    name = f"python{sys.version_info.major}.{sys.version_info.minor}{getattr(sys, 'abiflags', '')}"
    installed = os.path.join(sys.exec_prefix, "bin", name)
    if os.access(installed, os.X_OK):
        return installed
    if not sys.executable:
        raise Unsupported(f"callq has no Python to start: {installed} is missing")
    return sys.executable


def spawn(command: Sequence[str], **options: Any) -> "subprocess.Popen[Any]":
    """Start a process in a session of its own, out of reach of the terminal's Ctrl-C."""
    forks.notice()
    with no_forks:
        return subprocess.Popen(command, start_new_session=True, **options)


def kill_group(pid: int, gently: bool = False) -> None:
    """Signal a child and what it started. It may not yet lead a group of its own."""
    number = signal.SIGTERM if gently or sys.platform == "win32" else signal.SIGKILL
    try:
        os.killpg(pid, number)
    except (AttributeError, OSError):
        with suppress(OSError):
            os.kill(pid, number)


def kill_on_hangup(descriptor: int, group: int) -> None:
    """Have Linux kill a process group when the other end of this pipe closes."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -group)
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


class Tether:
    """Kills the process group that `pid` leads on `close`, or when this process ends."""

    def __init__(self, pid: int) -> None:
        with no_forks, ExitStack() as held:
            if sys.platform == "linux":
                for end in [held.enter_context(private(end)) for end in pipe()]:
                    kill_on_hangup(end.fileno(), pid)
            elif sys.platform == "win32":
                from callq import _win32

                held.callback(_win32.Job(pid).close)
            elif os.name == "posix":
                held.callback(ExitCleaner('kill -s KILL -- "-$1"', str(pid)).finish)
            self.close = held.pop_all().close


class Child(subprocess.Popen[bytes]):
    """A `spawn`ed process on a tether."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        if command[0] == sys.executable:
            python()  # this refuses a frozen app
        forks.notice()
        with no_forks:
            super().__init__(command, start_new_session=True, **options)
            try:
                self._tether = Tether(self.pid)
            except BaseException:
                kill_group(self.pid)
                self.wait()
                raise

    def end(self) -> int:
        """Kill whatever is left of its group, and return its exit code."""
        if self.returncode is None:  # after it is reaped, the pid may be another process's
            kill_group(self.pid)
        self._tether.close()
        return self.wait()


class ExitCleaner:
    """Runs a shell script on `finish`, or when this process ends, even by SIGKILL."""

    def __init__(self, script: str, *arguments: str, env: Mapping[str, str] | None = None) -> None:
        with no_forks:
            self._shell = spawn(
                [
                    "/bin/sh",
                    "-c",
                    f"trap '' HUP INT TERM; read _; {script}",
                    "callq-cleaner",
                    *arguments,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env=env,
            )
            assert self._shell.stdin is not None
            self._trigger = private(self._shell.stdin)

    def finish(self) -> None:
        with suppress(BrokenPipeError), self._trigger:
            self._trigger.write(b"\n")  # closing is not enough while a fork holds a copy
        self._shell.wait()
