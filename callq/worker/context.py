"""What a task can learn about where it runs."""

from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from callq.errors import CallqError


class Context:
    """The running task, as `callq.current()` shows it."""

    attempt: int = 1
    seed: int | None = None
    session: Any = None  # a namespace in a session's task, else None
    queues_opened = 0

    def __init__(self, worker: int, report_progress: Callable[[Any], None]) -> None:
        self.worker = worker
        self.state = SimpleNamespace()
        self._report_progress = report_progress

    def progress(self, value: Any) -> None:
        """Show `value` on the task's future. Calls in quick succession are coalesced."""
        self._report_progress(value)


# A worker that has a process to itself also answers in the threads that its tasks start.
of_thread: ContextVar[Context | None] = ContextVar("context", default=None)
of_process: Context | None = None


def running() -> Context | None:
    return of_thread.get() or of_process


def current() -> Context:
    """The context of the task or set-up that is running."""
    if (context := running()) is None:
        raise CallqError("callq.current() works only inside a task")
    return context
