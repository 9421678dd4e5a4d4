"""The worker's end of tracing: start a listener, install the filter, and read each task's events.

The filter cannot be taken off again, and it keeps setuid commands from gaining privileges. So it
goes only on the workers that `make` started for itself.
"""

import ctypes
import io
import marshal
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress

from callq.pipeline.observed import seccomp
from callq.pipeline.observed.access import Access
from callq.pipeline.observed.listener import REQUEST, TraceEvent

# The listener gets this folder under its usual name, without importing the packages above it.
_BOOT = f"""
import sys
sys.modules["callq"] = sys.modules["{__package__}"] = package = type(sys)("{__package__}")
sys.modules["callq.pipeline"], package.__path__ = package, [sys.argv[1], sys.argv[1] + "/.."]
from {__package__}.listener import main
main(*map(int, sys.argv[2:]))
"""


class Tracer:
    """Raises `OSError` where tracing is not to be had. There can be one in a tree of processes."""

    def __init__(self) -> None:
        if not seccomp.is_supported():
            raise OSError("this kernel or processor is not supported")
        self._line, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._line.settimeout(None)
        # Appending puts the listener's next write at the start once the log has been emptied.
        memory = seccomp.file_in_memory(b"callq-trace")
        self._log = open(f"/proc/self/fd/{memory}", "a+b", buffering=0)  # noqa: SIM115
        os.close(memory)
        try:
            with theirs:
                self._launch([theirs.fileno(), self._log.fileno()])
            self._shake_hands()
        except BaseException:
            self._line.close()
            self._log.close()
            raise
        self._hangup = select.poll()
        self._hangup.register(self._line, 0)
        threading.Thread(target=self._relay, name="callq-trace", daemon=True).start()

    def clear(self) -> None:
        self._log.truncate(0)

    def events(self) -> list[TraceEvent]:
        """All since `clear`, in order."""
        if self._hangup.poll(0):
            raise OSError("the process that watches what this worker reads was killed")
        if not self._log.seek(0, os.SEEK_END):
            return []
        self._log.seek(0)
        log, events = io.BytesIO(self._log.readall()), []
        with suppress(EOFError):
            while True:
                thread, is_worker, access = marshal.load(log)
                events.append(TraceEvent(thread, is_worker, access and Access(*access)))
        return events

    def _launch(self, descriptors: list[int]) -> None:
        arguments = [os.path.dirname(__file__), *map(str, [*descriptors, os.getpid()])]
        subprocess.run(
            [sys.executable, "-I", "-S", "-B", "-c", _BOOT, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
            cwd="/",
            start_new_session=True,
        )

    def _shake_hands(self) -> None:
        if not (pid := self._line.recv(32)):
            raise OSError("the listener did not start")
        seccomp.allow_reader(int(pid))
        sample = ctypes.create_string_buffer(pid)
        self._line.send(REQUEST.pack(os.getpid(), ctypes.addressof(sample), len(pid)))
        if self._line.recv(32) != pid:
            raise OSError("the listener may not read this process's memory")
        descriptor = seccomp.install()
        try:
            # Not `send_fds`, which may import a module: until this has gone, every path waits.
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor)
            self._line.sendmsg([b"."], [rights])
        finally:
            os.close(descriptor)

    def _relay(self) -> None:
        """Read a command's memory where the listener may not. This thread uses no path."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are the task's.
        with suppress(OSError):
            while request := self._line.recv(REQUEST.size):
                data = b""
                with suppress(OSError):
                    data = seccomp.read_memory(*REQUEST.unpack(request))
                self._line.send(request + data)
        # Without its listener every call that the filter holds fails, so the queue must replace us.
        os.kill(os.getpid(), signal.SIGKILL)
