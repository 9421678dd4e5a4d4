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
from callq.worker.imports import ImportWatcher
from callq.worker.loop import Worker
from callq.worker.reporting import forward_warnings


def serve(channel: Channel, next_signal: Callable[[], bytes], lifeline: int | None = None) -> None:
    """Serve a queue until it says stop. The process must lead a session of its own.

    `next_signal` waits for what `Backend.signal` sent, and gives b"" or raises EOFError once the
    queue is gone. A backend that cannot put the process on a `Tether` may give `lifeline`: the
    reading end of a pipe that only the queue's process can write to.
    """
    if lifeline is not None:
        from callq.children import kill_on_hangup

        kill_on_hangup(lifeline, os.getpid())
    _prepare_streams()
    control = Control() if sys.platform == "win32" else SignalControl()
    worker = Worker(channel, control, own_process=True)
    context.of_process = worker.context
    sys.meta_path.insert(0, ImportWatcher(worker.streams))
    threading.Thread(target=_listen, args=(next_signal, control), daemon=True).start()

    show_warning = warnings.showwarning
    forward_warnings(worker.reporter)
    stop_logs = logs.forward(worker.reporter, worker.context)

    def stop_forwarding() -> None:
        stop_logs()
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


def _listen(next_signal: Callable[[], bytes], control: Control) -> None:
    if sys.platform != "win32":
        # Signals sent to the process must wake the main thread, where handlers run.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with suppress(EOFError, OSError):
        while data := next_signal():
            control.receive(data)
    # The queue went before it had tethered us, or the platform has no tethers.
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
