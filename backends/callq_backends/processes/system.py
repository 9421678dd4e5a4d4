"""The operating system's part in owning a worker process."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from typing import Any, Protocol, TypeVar
from weakref import WeakSet


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)

_private: WeakSet[Closable] = WeakSet()


def private(end: C) -> C:
    """Close this in any forked child, so that only this process keeps the other end waiting."""
    _private.add(end)
    return end


# Held while a process is started. A fork then would inherit the pipe whose closing shows that
# the new program is running, and the start would wait for as long as that fork lived.
no_forks = threading.RLock()


def spawn(command: Sequence[str], **options: Any) -> "subprocess.Popen[Any]":
    """Start a process in a session of its own, out of reach of the terminal's Ctrl-C."""
    with no_forks:
        return subprocess.Popen(command, start_new_session=True, **options)


def _close_private() -> None:
    no_forks._at_fork_reinit()  # type: ignore[attr-defined]
    for end in list(_private):
        with suppress(OSError):
            end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_forks.acquire, after_in_parent=no_forks.release, after_in_child=_close_private
    )


def pipe() -> tuple[FileIO, FileIO]:
    reading, writing = os.pipe()
    return FileIO(reading), FileIO(writing, "w")


def exit_notice(pid: int) -> FileIO:
    """Turns readable when a child exits, even while its own children hold its pipes."""
    with suppress(AttributeError, OSError):  # not in every build or sandbox, even on Linux
        return FileIO(os.pidfd_open(pid))
    return _WatchedExit(pid)


class _WatchedExit(FileIO):
    def __init__(self, pid: int) -> None:
        reading, writing = os.pipe()
        super().__init__(reading)
        ends = pid, private(FileIO(writing, "w"))
        self._watcher = threading.Thread(target=_watch, args=ends, name="callq-exit", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._watcher.join(1.0)  # the child has been reaped, so this is immediate
        super().close()


def _watch(pid: int, writing: FileIO) -> None:
    with writing, suppress(ChildProcessError):
        if hasattr(os, "waitid"):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        else:
            _wait_with_kqueue(pid)


def _wait_with_kqueue(pid: int) -> None:
    if sys.platform == "darwin":  # which has no waitid before Python 3.13
        import select

        event = select.kevent(pid, select.KQ_FILTER_PROC, fflags=select.KQ_NOTE_EXIT)
        with suppress(ProcessLookupError):
            select.kqueue().control([event], 1)


def kill_group(pid: int, gently: bool = False) -> None:
    """Signal a worker and what it started. It may not yet lead a group of its own."""
    number = signal.SIGTERM if gently or sys.platform == "win32" else signal.SIGKILL
    try:
        os.killpg(pid, number)
    except (AttributeError, OSError):
        with suppress(OSError):
            os.kill(pid, number)


def allow_descriptors(workers: int) -> None:
    """Each worker takes about ten, and the usual soft limit of 1024 would stop a large machine."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := 12 * workers + 512):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard % 2**63), hard))


class Waker:
    """A descriptor that any thread, or a finalizer, can make readable."""

    def __init__(self) -> None:
        self.reading, self._writing = pipe()
        os.set_blocking(self.reading.fileno(), False)
        os.set_blocking(self._writing.fileno(), False)
        self._lock = threading.RLock()  # a closed descriptor's number may be someone else's

    def wake(self) -> None:
        with self._lock:
            if not self._writing.closed:
                self._writing.write(b"\0")

    def clear(self) -> None:
        self.reading.read(4096)

    def close(self) -> None:
        with self._lock:
            self._writing.close()
            self.reading.close()
