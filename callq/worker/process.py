"""A worker that has a process to itself."""

import _thread
import faulthandler
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress

from callq.backend import Channel
from callq.shipping.modules import merging
from callq.wire import inheritance
from callq.wire.messages import LEAVING, PAUSE, SHOW_STACK, STACK, TIDYING, TRACEABLE
from callq.worker import context, control, logs, output, stacks
from callq.worker.imports import ImportWatcher
from callq.worker.loop import Worker


def serve(
    channel: Channel,
    next_signal: Callable[[], bytes],
    lifeline: int | None = None,
    prepare: Callable[[Worker], None] = lambda worker: None,
) -> None:
    """Serve a queue until it says stop. The process must lead a session of its own.

    `next_signal` waits for what `Backend.signal` sent, and gives b"" or raises EOFError once the
    queue is gone. A backend that cannot put the process on a `Tether` may give `lifeline`: the
    reading end of a pipe that only the queue's process can write to.

    `prepare` is called while there is only one thread, so it may fork, and return in the child.
    """
    if lifeline is not None:
        from callq.children import kill_on_hangup

        kill_on_hangup(lifeline, os.getpid())
    control.first_frame = sys._getframe()
    inheritance.hide_hash_seed()
    output.prepare()
    faulthandler.enable(2, all_threads=False)
    worker = Worker(channel, control.SignalControl(), own_process=True)
    context.of_process = worker.context
    ImportWatcher(worker.streams, merging.here).install()

    show_warning = warnings.showwarning
    context.forward_warnings()
    stop_logs = logs.forward()

    def stop_forwarding() -> None:
        stop_logs()
        warnings.showwarning = show_warning
        warnings.resetwarnings()
        for hidden in (DeprecationWarning, PendingDeprecationWarning, ResourceWarning):
            warnings.simplefilter("ignore", hidden)

    def leave(*_: object) -> None:
        """Only ask to exit, since systemd signals workers that the caller still needs."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if not worker.stopped:  # in a new thread, since the main one may be halfway through a send
            _thread.start_new_thread(worker.reporter.report, (LEAVING, None))

    def leave_channel_to_parent() -> None:
        if worker.forked:  # this is a fork's fork, which may be a worker of another queue
            return
        worker.forked = True
        context.current()._reporter.muted = True
        if signal.getsignal(signal.SIGTERM) is leave:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        stop_forwarding()

    if sys.platform != "win32":
        _catch_once(signal.SIGTERM, leave)
    prepare(worker)
    output.connect()
    worker.first_report = TRACEABLE, stacks.open_dump_file()
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=leave_channel_to_parent)
    threading.Thread(
        target=_listen, args=(next_signal, worker), name="callq-signals", daemon=True
    ).start()
    worker.serve()
    stop_forwarding()


def _catch_once(number: int, handler: Callable[..., None]) -> None:
    """The kernel puts back the default, so a second signal works even while native code runs."""
    import ctypes

    signal.signal(number, handler)
    if reset_on_delivery := getattr(ctypes.CDLL(None), "sysv_signal", None):  # glibc has it
        ctypes.pythonapi.PyOS_getsig.restype = ctypes.c_void_p
        reset_on_delivery(number, ctypes.c_void_p(ctypes.pythonapi.PyOS_getsig(number)))


def _listen(next_signal: Callable[[], bytes], worker: Worker) -> None:
    if sys.platform != "win32":
        # Signals sent to the process must wake the main thread, where handlers run.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    control, last_reported = worker.control, 0
    with suppress(EOFError, OSError):
        while data := next_signal():
            if data[0] == SHOW_STACK:  # in a thread, since the main one may be stuck in a send
                _thread.start_new_thread(worker.reporter.report, (STACK, stacks.of_threads()))
            else:
                control.receive(data)
            # A stopped task may use up its leeway for output before the interrupt lands, so ask for
            # more.
            if data[0] == PAUSE and last_reported < control.requested == control.current:
                last_reported = control.requested
                _thread.start_new_thread(worker.reporter.report, (TIDYING, None))
    # The queue has gone, either before it tethered this process or on a platform with no tethers.
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
