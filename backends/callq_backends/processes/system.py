"""The operating system's part in watching a worker process, and in waking its watcher."""

import _thread
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from io import FileIO
from types import BuiltinFunctionType

from callq.children import private

_GREEN_PAUSE = 0.02


def exit_notice(pid: int, has_exited: Callable[[], bool]) -> FileIO:
    """Turns readable when a child exits, even while its own children hold its pipes.

    `has_exited` is asked where nothing can be waited on. It may reap the child.
    """
    with suppress(AttributeError, OSError):  # not in every build or sandbox, even on Linux
        return FileIO(os.pidfd_open(pid))
    return _WatchedExit(pid, has_exited)


class _WatchedExit(FileIO):
    def __init__(self, pid: int, has_exited: Callable[[], bool]) -> None:
        reading, writing = os.pipe()
        super().__init__(reading)
        ends = pid, has_exited, private(FileIO(writing, "w"))
        self._watcher = threading.Thread(target=_watch, args=ends, name="callq-exit", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._watcher.join(1.0)  # the child has been reaped, so this is immediate
        super().close()


def _watch(pid: int, has_exited: Callable[[], bool], writing: FileIO) -> None:
    with writing, suppress(ChildProcessError):
        if has_green_threads():  # a wait in the kernel would stop every green thread
            while not has_exited():
                time.sleep(_GREEN_PAUSE)
        elif sys.platform == "darwin":  # macOS's waitid also returns for a stopped child
            import select

            event = select.kevent(pid, select.KQ_FILTER_PROC, fflags=select.KQ_NOTE_EXIT)
            with suppress(ProcessLookupError), closing(select.kqueue()) as queue:
                queue.control([event], 1)
        else:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


def has_green_threads() -> bool:
    """Whether gevent or eventlet has replaced the real threads."""
    return not isinstance(_thread.start_new_thread, BuiltinFunctionType)


def allow_descriptors(workers: int) -> None:
    """Each worker takes about ten, and the usual soft limit of 1024 would stop a large machine."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := 12 * workers + 512):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard % 2**63), hard))


class _Pipe:
    def __init__(self) -> None:
        self.reading, self.writing = os.pipe()
        for end in (self.reading, self.writing):
            os.set_blocking(end, False)
            weakref.finalize(self, os.close, end).atexit = False


class Waker:
    """A descriptor that any thread can make readable, without a lock."""

    def __init__(self) -> None:
        # The pipe closes once no thread holds it, so `wake` never writes to a reused descriptor.
        self._pipe: _Pipe | None = _Pipe()
        self.reading = self._pipe.reading

    def wake(self) -> None:
        if (pipe := self._pipe) is not None:
            try:  # noqa: SIM105, which costs as much as the write
                os.write(pipe.writing, b"\0")
            except BlockingIOError:
                pass

    def clear(self, *_: object) -> None:
        os.read(self.reading, 4096)

    def close(self) -> None:
        self._pipe = None
