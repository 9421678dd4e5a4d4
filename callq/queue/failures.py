"""Turning the scheduler's reasons into errors that name their cause."""

from dataclasses import dataclass
from typing import Any

from callq.errors import (
    CallqError,
    SerializationError,
    StateLost,
    TaskInterrupted,
    TaskTimeout,
    WorkerCrashed,
    WorkerStartError,
    describe_exit,
)
from callq.scheduler.model import Cause, Task
from callq.wire.replies import describe, unseal_error
from callq.wire.tracebacks import places, rebuild


@dataclass(frozen=True)
class Loss:
    """How a worker went."""

    worker: int
    pid: int | None
    exitcode: int | None
    reason: str
    stderr: str

    def error(self, task: Task | None = None) -> WorkerCrashed:
        how = self.reason or ("was lost" if self.exitcode is None else describe_exit(self.exitcode))
        message = f"worker {self.worker}{f' (pid {self.pid})' if self.pid else ''} {how}"
        if task is not None and (items := task.items) is not None:
            which = f"item {items[0]}" if len(items) == 1 else f"items {items[0]} to {items[-1]}"
            message += f" while it ran {which} of the map"
        if self.stderr:
            message += f". Its last lines on stderr:\n{self.stderr}"
        return WorkerCrashed(message, self.worker, self.pid, self.exitcode, self.stderr)


@dataclass(frozen=True)
class Raised:
    """A worker's reply that held an error."""

    worker: int
    seconds: float
    sealed: dict[str, Any]

    def error(self) -> BaseException:
        return unseal_error(self.sealed)


def explain(task: Task, cause: Cause, detail: Loss | Raised | None) -> BaseException:
    """Unpickles, so the driver thread must not call it."""
    if cause is Cause.CRASHED and isinstance(detail, Loss):
        return detail.error(task)
    if cause is Cause.STATE_LOST:
        return StateLost(f"worker {task.pin} was replaced, and this session's state went with it")
    origin = None if detail is None else detail.error()
    error: CallqError
    if cause is Cause.SETUP_FAILED and origin is not None:
        return origin
    if cause is Cause.NOT_STARTED and origin is not None and detail is not None:
        error = WorkerStartError(f"worker {detail.worker} could not start: {describe(origin)}")
    else:
        killed = ", and its worker was lost" if isinstance(detail, Loss) else ""
        if cause is Cause.TIMED_OUT:
            error = TaskTimeout(f"the task ran past its timeout of {task.timeout:g} s{killed}")
        else:
            error = TaskInterrupted(f"the task was interrupted{killed}")
    error.__cause__ = origin  # for a stopped task, this shows where it had got to
    return error


def without_frames(error: SerializationError) -> SerializationError:
    """Its causes still say where they arose, but keep neither the values nor the caller's state."""
    chain: list[BaseException] = [error.with_traceback(None)]
    for link in chain:
        link.__traceback__ = rebuild(places(link.__traceback__))
        earlier = link.__cause__
        if earlier is not None and not any(earlier is known for known in chain):
            chain.append(earlier)
    return error
