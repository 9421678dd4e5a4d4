"""Every error that callq raises on its own account."""

import signal
from typing import Any, Literal

Verdict = Literal["success", "error", "crash", "timeout", "cancel"]  # how a task ended


class CallqError(Exception):
    """The base of callq's errors."""


class WorkerCrashed(CallqError):
    """The worker died, or was cut off, while it ran this task."""

    def __init__(
        self,
        message: str,
        worker: int | None = None,
        pid: int | None = None,
        exitcode: int | None = None,
        stderr: str = "",
    ) -> None:
        super().__init__(message)
        self.worker = worker
        self.pid = pid
        self.exitcode = exitcode
        self.stderr = stderr

    @property
    def signal(self) -> int | None:
        """The number of the signal that killed the worker, if one did."""
        return -self.exitcode if self.exitcode is not None and self.exitcode < 0 else None


class WorkerStartError(CallqError):
    """A worker could not be launched or set up. `__cause__` is the reason."""


class TaskTimeout(CallqError, TimeoutError):
    """The task ran past its `timeout` or its `deadline`, and was stopped."""


class TaskInterrupted(CallqError):
    """The task was stopped on request."""


class StateLost(CallqError):
    """The worker that held this session's state is gone."""


class SerializationError(CallqError):
    """A value could not be pickled or unpickled. `__cause__` is the reason."""


class ResourceError(CallqError):
    """The task uses a resource whose factory failed. `__cause__` is the factory's error."""


class BatchError(CallqError):
    """A batched function did not return a sequence with one result for each item."""


class QueueFull(CallqError):
    """`max_pending` tasks are already waiting."""


class Unsupported(CallqError):
    """The queue's backend cannot do what was asked."""


class MissingExtra(CallqError, ImportError):
    """A feature needs a package that is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(
            f'{feature} needs the extra callq[{extra}]: run pip install ".[{extra}]" '
            "in a clone of callq"
        )


def describe_exit(exitcode: int) -> str:
    """Say how a process ended, given its code as `subprocess` reports it."""
    if exitcode >= 1 << 31:  # a crash on Windows, whose codes are known in this form
        return f"exited with code 0x{exitcode:X}"
    if exitcode >= 0:
        return f"exited with code {exitcode}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-exitcode, f'signal {-exitcode}')}"


def crash_error(worker_exit: tuple[Any, ...], doing: str = "") -> WorkerCrashed:
    """The error for a `WorkerExit`, or for a plain tuple of its fields."""
    _, worker, pid, exitcode, _, reason, stderr, *_ = worker_exit
    how = reason or ("was lost" if exitcode is None else describe_exit(exitcode))
    message = f"worker {worker}{f' (pid {pid})' if pid else ''} {how}{doing}"
    if stderr:
        message += f"\nIts last lines on stderr:\n{stderr}"
    return WorkerCrashed(message, worker, pid, exitcode, stderr)


def describe(error: BaseException) -> str:
    """An error's class and message, even if its `__str__` raises."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
