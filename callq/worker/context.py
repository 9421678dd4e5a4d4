"""What a task can learn about where it runs."""

import sys
import threading
import warnings
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from callq import _compat
from callq.errors import CallqError
from callq.worker import control
from callq.worker.reporting import Reporter


class Context:
    """The running task, as `callq.current()` shows it.

    Attributes:
        worker: The worker's index, from 0. A replacement takes over the index.
        attempt: 1, or more on a retry.
        seed: The task's seed, on a seeded queue or view.
        state: A namespace that lasts as long as the worker.
        session: A namespace that lasts as long as the session, or None outside one.
    """

    queues_opened = 0
    _client = 0
    _in_script = False  # the worker is importing the caller's script

    def __init__(self, worker: int, state: SimpleNamespace, reporter: Reporter) -> None:
        self.worker, self.state, self._reporter = worker, state, reporter
        self.attempt = 1
        self.seed: int | None = None
        self.session: Any = None
        self.loading = False  # the task is still being unpickled, which imports its modules
        self._stopping: list[threading.Event] = []  # a list, so that racing threads get one event

    def progress(self, value: Any) -> None:
        """Show `value` on the task's future. Calls in quick succession are coalesced."""
        self._reporter.progress(value)

    @property
    def stopping(self) -> threading.Event:
        """Set when this task is asked to stop. Give it to the task's threads, so they can end."""
        if not self._stopping:
            self._stopping.append(threading.Event())
        return self._stopping[0]

    def _is_stopping(self) -> bool:
        return bool(self._stopping) and self._stopping[0].is_set()


# A worker with a process of its own sets `of_process`, so `current()` works in tasks' threads too.
of_thread: ContextVar[Context | None] = ContextVar("context", default=None)
of_process: Context | None = None


def running() -> Context | None:
    return of_thread.get() or of_process


def current() -> Context:
    """The context of the task or set-up that is running."""
    if (context := running()) is None:
        raise CallqError("callq.current() works only inside a task")
    return context


def is_importing() -> bool:
    """Whether this is a worker running the top level of a module."""
    frames = control.own_frames(sys._getframe()) if of_process is not None else ()
    return is_in_script() or any(map(_compat.is_import, frames))


def is_in_script() -> bool:
    return of_process is not None and of_process._in_script


def is_being_stopped() -> bool:
    return of_process is not None and of_process._is_stopping()


def is_loading() -> bool:
    return of_process is not None and of_process.loading


def process_name(worker: int) -> str:
    """Numbered from 1, as those of `multiprocessing` are."""
    return f"CallqProcess-{worker + 1}"


def forward_warnings() -> None:
    def show(*details: Any) -> None:
        if (context := running()) is not None:
            context._reporter.show_warning(*details)

    warnings.resetwarnings()
    warnings.simplefilter("always")
    warnings.showwarning = show  # type: ignore[assignment]
