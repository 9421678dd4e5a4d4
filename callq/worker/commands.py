"""Finding the processes that the running task started.

Linux lists them in /proc, and Windows in a job object. On other systems none are found.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from typing import NamedTuple


class _Process(NamedTuple):
    parent: int
    session: int
    tick: int


class _LinuxCommands:
    def __init__(self) -> None:
        self._newest = b"0"
        self._loadavg: int | None = None
        if sys.platform == "linux":
            with suppress(OSError):
                self._loadavg = os.open("/proc/loadavg", os.O_RDONLY)

    def mark(self) -> None:
        """A task has ended. Start times are coarse, so the newest pid is noted to break ties."""
        if self._loadavg is not None:
            self._newest = os.pread(self._loadavg, 99, 0)

    def started(self, seconds_ago: float) -> list[int]:
        """The processes started since then, except children of earlier ones, such as a server."""
        if self._loadavg is None:
            return []
        since = time.clock_gettime(time.CLOCK_BOOTTIME) - seconds_ago
        mark = int(since * os.sysconf("SC_CLK_TCK")), int(self._newest.split()[-1])
        me, processes = os.getpid(), _processes()

        def is_new(pid: int) -> bool:
            process = processes.get(pid)
            if process is None or pid == me or (process.tick, pid) <= mark:
                return False
            if process.parent == me or is_new(process.parent):
                return True
            parent = processes.get(process.parent)
            return process.session == me and (parent is None or parent.session != me)  # an orphan

        return [pid for pid in processes if is_new(pid) and not _is_tracker(pid)]


def _processes() -> dict[int, _Process]:
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            found[int(name)] = _Process(int(fields[1]), int(fields[3]), int(fields[19]))
    return found


def _is_tracker(pid: int) -> bool:
    """multiprocessing's clean-up process serves the whole worker, whichever task started it."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return b"resource_tracker import main" in file.read()
    return False


if sys.platform == "win32":
    from callq import _win32

    class Commands:
        def __init__(self) -> None:
            self._job = _win32.Job(os.getpid())
            self._earlier = {os.getpid()}

        def mark(self) -> None:
            self._earlier = self._job.pids()

        def started(self, seconds_ago: float) -> list[int]:
            import psutil

            members, parents = self._job.pids(), {}
            for pid in members - self._earlier:
                with suppress(psutil.Error):
                    parents[pid] = psutil.Process(pid).ppid()
            spared = (members & self._earlier) - {os.getpid()}
            while offspring := {pid for pid in parents.keys() - spared if parents[pid] in spared}:
                spared |= offspring
            return list(parents.keys() - spared)

else:
    Commands = _LinuxCommands


def end(pids: list[int], gently: bool) -> None:
    """Send the processes SIGTERM or SIGKILL. Windows has no gentle way."""
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGTERM if gently or sys.platform == "win32" else signal.SIGKILL)
