"""What an import may leave behind that forks must not inherit. Linux only: it reads /proc.

A Python thread or a GPU is the module's own doing, and is `Refused`, so that its author can move
that into a set-up. Anything else that forks would lose or share makes the template `Unfit`, and
then each worker imports the modules itself.
"""

import _thread
import fcntl
import os
import signal
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from callq.worker.context import Context

# Opened when CUDA or ROCm is initialised, but not by merely counting the devices with NVML.
_GPUS = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg")
_STATELESS = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
# The allocator of pyarrow and polars prepares for a fork, and works without these threads after it.
_HARMLESS_THREADS = {"jemalloc_bg_thd"}
_SECONDS_TO_END = 0.5  # for a thread that is just finishing


class Refused(Exception):
    pass


class Unfit(Exception):
    pass


class Inspector:
    """Finds what imports have changed in this process since the inspector was made."""

    def __init__(self, context: Context) -> None:
        self._files, self._functions = _open_files(), _patchable()
        self._readers: list[int] = []
        self._context: Any = context
        context.__class__ = _WatchedContext

    def check(self, module: str) -> None:
        """Call after importing `module`. Raises Refused or Unfit."""
        files = {n: name for n, name in _open_files().items() if self._files.get(n) != name}
        if any(name.startswith(_GPUS) for name in files.values()):
            _refuse(module, "initialises a GPU")
        if threads := _lasting(_python_threads):
            _refuse(module, f"leaves threads running ({', '.join(threads)})")
        if hazard := self._hazard(files):
            raise Unfit(
                f"preload saves nothing here, and each worker imports the modules itself: "
                f"importing {module} {hazard}, which is not safe to fork"
            )

    def _hazard(self, files: dict[int, str]) -> str | None:
        if _patchable() != self._functions:
            return "replaces threads with green ones"
        if vars(self._context).get("is_asked"):
            return "asks for the worker's index"
        if _has_children():
            return "starts a process"
        self._readers = []
        for number, name in files.items():
            flags = fcntl.fcntl(number, fcntl.F_GETFL)
            is_plain = stat.S_IFMT(os.fstat(number).st_mode) in (stat.S_IFREG, stat.S_IFDIR)
            if is_plain and flags & os.O_ACCMODE == os.O_RDONLY:
                self._readers.append(number)
            elif number <= 2 or not (name in _STATELESS or (is_plain and _only_appends(flags))):
                return f"leaves {name} open"
        if b" rw-s " in Path("/proc/self/maps").read_bytes():
            return "maps shared memory"
        self.reopen_files()  # a failure must show here, and not in a fork
        if _native_threads():
            _try_a_fork()
        if threads := _lasting(_native_threads):
            return f"leaves native threads running ({', '.join(threads)})"
        return None

    def finish(self) -> None:
        self._context.__class__ = Context

    def reopen_files(self) -> None:
        """Give this process its own position in each file that the imports are reading."""
        for number in self._readers:
            own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
            os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, number, os.get_inheritable(number))
            os.close(own)


class _WatchedContext(Context):
    """Notes whether the user's code reads the index, which would then be wrong in most forks."""

    def __getattribute__(self, name: str) -> Any:
        if name == "worker" and sys._getframe(1).f_globals.get("__package__") != "callq.worker":
            self.is_asked = True
        return super().__getattribute__(name)


def _refuse(module: str, what: str) -> None:
    raise Refused(
        f"preload refuses {module}: importing it {what}, which a forked worker cannot inherit. "
        "Do that in a set-up instead, or preload only the libraries that it imports"
    )


def _open_files() -> dict[int, str]:
    files = {}
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the listing's own
            files[int(number)] = os.readlink(f"/proc/self/fd/{number}")
    return files


def _only_appends(flags: int) -> bool:
    return flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY | os.O_APPEND


def _patchable() -> tuple[object, ...]:
    """gevent and eventlet replace these."""
    return os.fork, _thread.start_new_thread


def _has_children() -> bool:
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def _python_threads() -> list[str]:
    """Leaves out the threads of a callq queue, whose descriptors make the template unfit."""
    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    return [each.name for each in others if not each.name.startswith("callq-")]


def _native_threads() -> list[str]:
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with suppress(OSError):
            names.append(Path(f"/proc/self/task/{thread}/comm").read_text(errors="replace").strip())
    return sorted(set(names) - _HARMLESS_THREADS)


def _try_a_fork() -> None:
    """A library that is ready for forks, as OpenBLAS is, ends its threads before each."""
    with warnings.catch_warnings(action="ignore"):
        if not (pid := os.fork()):
            os._exit(0)
    os.kill(pid, signal.SIGKILL)  # it may be stuck on a lock that one of those threads held
    os.waitpid(pid, 0)


def _lasting(threads: Callable[[], list[str]]) -> list[str]:
    deadline = time.monotonic() + _SECONDS_TO_END
    while (names := threads()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return names
