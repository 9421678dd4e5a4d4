"""The worker's end of tracing: start a tracer, install the filter, and read each task's events.

The filter cannot be taken off again, and it keeps setuid commands from gaining privileges. So it
goes only on the workers that `make` started for itself.
"""

import io
import marshal
import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from callq import children
from callq.pipeline.observed import kernel
from callq.pipeline.observed.access import Access, TraceEvent
from callq.pipeline.observed.tracer_main import IDLE, NAME, RECORDING

# The tracer gets this folder under its usual name, without importing the packages above it.
_BOOT = f"""
import sys
sys.modules["callq"] = sys.modules["{__package__}"] = package = type(sys)("{__package__}")
sys.modules["callq.pipeline"], package.__path__ = package, [sys.argv[1], sys.argv[1] + "/.."]
from {__package__}.tracer_main import main
main(*map(int, sys.argv[2:]))
"""


class Tracer:
    """Raises `OSError` where tracing is impossible, as in a process that is traced already."""

    def __init__(self) -> None:
        if not kernel.is_supported():
            raise OSError("this processor is not supported")
        self._log = io.FileIO(kernel.file_in_memory(b"callq-trace"), "r+")
        try:
            self._log.write(IDLE)
            self._attach()
            kernel.install_filter()
        except BaseException:
            self._log.close()
            raise

    @contextmanager
    def recording(self, events: list[TraceEvent]) -> Iterator[None]:
        """Adds the block's events to `events`, in order, as the block ends."""
        self._log.truncate(len(IDLE))
        os.pwrite(self._log.fileno(), RECORDING, 0)
        worker = os.getpid()
        try:
            yield
        finally:
            if os.getpid() == worker:  # A fork that exits by an exception comes this way too.
                os.pwrite(self._log.fileno(), IDLE, 0)
                events += self._events()

    def _events(self) -> Iterator[TraceEvent]:
        self._log.seek(len(IDLE))
        log = io.BytesIO(self._log.readall())
        with suppress(EOFError):
            while True:
                thread, processes, access = marshal.load(log)
                yield TraceEvent(thread, processes, access and Access(*access))

    def _attach(self) -> None:
        channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with channel:
            # Appending puts the tracer's next write at the start once the log has been emptied.
            with theirs, open(f"/proc/self/fd/{self._log.fileno()}", "a+b", buffering=0) as log:
                channel.setblocking(True)
                theirs.setblocking(True)
                _launch([theirs.fileno(), log.fileno()])
            if pid := channel.recv(32):
                kernel.allow_tracer(int(pid))
                channel.send(b".")
            if not channel.recv(1):
                raise OSError("this process may not be traced")


def _launch(descriptors: list[int]) -> None:
    arguments = [os.path.dirname(__file__), *map(str, [*descriptors, os.getpid()])]
    launcher = children.spawn(
        [children.python(), "-I", "-S", "-B", "-c", _BOOT, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        cwd="/",
    )
    if launcher.wait():
        raise OSError("this system refuses the filter")


def reap() -> None:
    """Reap the tracers that this process has adopted, as it does in a container without an init.

    Each tracer gets a thread, since a tracer lasts as long as any daemon that it traces.
    """
    if not kernel.adopts_orphans():
        return
    waiting = {each.name for each in threading.enumerate()}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            name, _, rest = (path / "stat").read_bytes().partition(b"(")[2].rpartition(b")")
            title = f"callq-reap-{path.name}"
            if name == NAME and int(rest.split()[1]) == os.getpid() and title not in waiting:
                threading.Thread(
                    target=_wait_for, args=[path.name], name=title, daemon=True
                ).start()


def _wait_for(pid: str) -> None:
    with suppress(ChildProcessError):
        os.waitpid(int(pid), 0)
