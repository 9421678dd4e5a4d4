"""A worker that has a process to itself."""

import faulthandler
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress

from callq.backend import Channel
from callq.worker import context, logs
from callq.worker.control import Control, SignalControl
from callq.worker.loop import Worker
from callq.worker.reporting import forward_warnings


def serve(channel: Channel, next_signal: Callable[[], bytes], lifeline: int | None) -> None:
    """Serve a queue until it says stop. The process must lead a session of its own.

    `next_signal` waits for what `Backend.signal` sent, and gives b"" or raises EOFError once the
    queue is gone. `lifeline` is the reading end of a pipe that only the queue's process holds.
    """
    if lifeline is not None:
        _die_with(lifeline)
    _prepare_streams()
    control = Control() if sys.platform == "win32" else SignalControl()
    worker = Worker(channel, control, own_process=True)
    context.of_process = worker.context
    threading.Thread(target=_listen, args=(next_signal, control), daemon=True).start()

    show_warning = warnings.showwarning
    forward_warnings(worker.reporter)
    logs.forward(worker.reporter, worker.context)

    def stop_forwarding() -> None:
        logs.stop_forwarding()
        warnings.showwarning = show_warning
        warnings.resetwarnings()
        for hidden in (DeprecationWarning, PendingDeprecationWarning, ResourceWarning):
            warnings.simplefilter("ignore", hidden)

    def leave_channel_to_parent() -> None:
        worker.forked = True
        worker.context._report_progress = lambda value: None
        stop_forwarding()

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=leave_channel_to_parent)
    worker.serve()
    stop_forwarding()


def _die_with(lifeline: int) -> None:
    """Have the kernel kill the process group when the pipe closes: no code of ours need run."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _listen(next_signal: Callable[[], bytes], control: Control) -> None:
    if sys.platform != "win32":
        # Signals sent to the process must wake the main thread, where handlers run.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with suppress(EOFError, OSError):
        while data := next_signal():
            control.receive(data)
    # The queue went before `_die_with` could notice, or the platform has no such thing.
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def _prepare_streams() -> None:
    """The process starts unbuffered for the sake of C's stdio. Python's lines are kept whole."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        raw = io.FileIO(descriptor, "w", closefd=False)
        stream = io.TextIOWrapper(
            io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    faulthandler.enable(2, all_threads=False)
