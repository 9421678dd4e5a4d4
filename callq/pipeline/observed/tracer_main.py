"""The small process that traces a worker, and every process that the worker starts.

For each call that the filter stops, it appends an event to a log that the worker shares, and only
then lets the call go on. So when a task ends its log is complete, and the worker need not ask for
it. Signals and job control are passed on as they come. It ends with the last process that it
traces, which may be a daemon; while no task runs it records nothing.
"""

import ctypes
import marshal
import os
import signal
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from callq.pipeline.observed import kernel
from callq.pipeline.observed.access import Access
from callq.pipeline.observed.shields import Shields
from callq.pipeline.observed.syscalls import Decoder

NAME = b"callq-tracer"
IDLE, RECORDING = b"\0", b"\1"
"""The first byte of the log, which the worker sets."""

_STOP_SIGNALS = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def main(channel: int, log: int, worker: int) -> None:
    """Send the tracer's pid, wait for the worker's permission, attach to it, and confirm."""
    kernel.set_name(NAME)
    # A service manager signals every process, but a tracer must outlive those that it traces.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if os.fork():  # An orphan is not mistaken for a command that a task started.
        _check_support()
        os._exit(0)
    os.write(channel, b"%d" % os.getpid())
    if os.read(channel, 1):
        tracer = _Tracer(log, worker)
        tracer.attach()
        os.write(channel, b".")
        os.close(channel)
        tracer.serve()


def _check_support() -> None:
    """Try the calls that a sandbox may refuse or kill for. The worker sees the exit status."""
    sample = ctypes.c_int()
    kernel.read_memory(os.getpid(), ctypes.addressof(sample), 1)
    if os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("/proc belongs to another namespace")
    kernel.install_filter()


class _Tracer:
    def __init__(self, log: int, worker: int) -> None:
        self._log, self._worker = log, worker
        self._decoder, self._shields = Decoder(), Shields()
        self._processes: dict[int, tuple[int, ...]] = {worker: ()}  # By thread, as in an event.

    def attach(self) -> None:
        """Seize the worker's threads until none is new. A seized thread starts no other unseen."""
        self._seize(self._worker)
        tried = {self._worker}
        while threads := set(map(int, os.listdir(f"/proc/{self._worker}/task"))) - tried:
            tried |= threads
            for thread in threads:
                # The thread has ended, or a traced thread started it and it is traced already.
                with suppress(ProcessLookupError, PermissionError):
                    self._seize(thread)

    def serve(self) -> None:
        with suppress(ChildProcessError):
            while True:
                self._handle(*os.waitpid(-1, kernel.ANY_THREAD))

    def _seize(self, thread: int) -> None:
        kernel.seize(thread)
        status = os.waitpid(thread, kernel.ANY_THREAD)[1]
        kernel.syscall_of(thread)  # An old kernel fails here, while detaching is still harmless.
        kernel.kill_with_tracer(thread)
        self._handle(thread, status)

    def _handle(self, thread: int, status: int) -> None:
        if not os.WIFSTOPPED(status):
            self._processes.pop(thread, None)
            self._shields.masks.pop(thread, None)
            if thread == self._worker:  # The worker may have been killed in the middle of a task.
                os.ftruncate(self._log, 0)
            return
        event, number = status >> 16, os.WSTOPSIG(status)
        if event == kernel.FILTERED:
            with suppress(ProcessLookupError):
                self._on_filtered(kernel.syscall_of(thread))
        elif event == kernel.EXECUTED:
            self._processes[thread] = thread, *self._processes_of(_related(thread, b"PPid"))
            self._shields.masks.pop(thread, None)
            self._record(thread, lambda: self._decoder.program(thread))
        with suppress(ProcessLookupError):  # The thread was killed meanwhile.
            self._pass_on(thread, event, number)

    def _on_filtered(self, call: kernel.Syscall) -> None:
        if call.name in kernel.RECORDED or call.name is None:
            self._record(call.thread, lambda: self._decoder.accesses(call))
        if call.name in kernel.SHIELDED:
            self._shields.begin(call)

    def _pass_on(self, thread: int, event: int, number: int) -> None:
        if number == kernel.AT_A_CALL:
            self._shields.end(thread)
        if event == kernel.STOPPED and number in _STOP_SIGNALS:
            kernel.leave_stopped(thread)
        else:
            is_signal = not event and number != kernel.AT_A_CALL
            kernel.resume(thread, number if is_signal else 0, thread in self._shields.masks)

    def _record(self, thread: int, decode: Callable[[], Iterable[Access | None]]) -> None:
        if os.pread(self._log, 1, 0) != RECORDING:
            return
        accesses: list[Access | None] = []
        try:
            accesses += decode()
        except PermissionError:
            accesses.append(None)
        except (OSError, ValueError, struct.error):
            pass  # A bad address or descriptor, on which the call itself will fail.
        processes = self._processes_of(thread)
        events: list[Any] = [(thread, processes, each and tuple(each)) for each in accesses]
        os.write(self._log, b"".join(map(marshal.dumps, events)))

    def _processes_of(self, thread: int) -> tuple[int, ...]:
        if thread not in self._processes:
            process = _related(thread, b"Tgid")
            self._processes[thread] = self._processes.get(process, (process,))
        return self._processes[thread]


def _related(thread: int, field: bytes) -> int:
    """The id of a thread's process or of its parent, or 0 if that cannot be read."""
    with suppress(ProcessLookupError):
        return kernel.status(thread, field)[0]
    return 0
