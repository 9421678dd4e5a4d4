"""What a pool tells a client. Every notice names its client, and they arrive in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeAlias

from callq.backend import Frame


class Cause(Enum):
    """Why a task ended without a result of its own."""

    CANCELLED = auto()
    INTERRUPTED = auto()
    TIMED_OUT = auto()
    EXPIRED = auto()  # its deadline passed
    CRASHED = auto()
    REFUSED = auto()  # `max_pending` tasks were waiting
    STATE_LOST = auto()
    NOT_STARTED = auto()  # no worker could be started for it
    SETUP_FAILED = auto()


@dataclass(slots=True)
class Reply:
    """How a worker's run of one order ended."""

    identity: int
    worker: int  # its index
    number: int
    seconds: float
    failure: Sequence[str] | None  # the names of the error's classes
    done: int  # how many of a chunk's items ran
    outcome: Any
    frames: Sequence[Frame] = ()


class Loss(NamedTuple):
    """How a worker went."""

    identity: int
    worker: int
    pid: int | None = None
    exitcode: int | None = None
    last_started: int | None = None  # later orders surely never started; None if unknown
    reason: str = ""
    stderr: str = ""


class Started(NamedTuple):
    """From now on the task cannot end as cancelled. Sent only when the client has asked."""

    client: int
    id: int


@dataclass(slots=True)
class Ended:
    """A task is over. With no cause, `detail` is its own reply, if it needed one."""

    client: int
    id: int
    cause: Cause | None
    detail: Reply | Loss | None = None
    items: range | None = None  # of a map: those that have ended


class Reported(NamedTuple):
    """A stream's item, a progress value, a log record or a warning."""

    client: int
    id: int  # 0 if its task is over
    worker: int
    kind: int
    content: Any
    frames: Sequence[Frame]
    size: int  # in bytes


class Output(NamedTuple):
    """Whole lines that a worker printed."""

    client: int
    worker: int
    stream: int  # 1 or 2
    data: bytes


class StartFailed(NamedTuple):
    """A worker's set-ups failed while others serve, so no future may ever show it."""

    client: int
    reply: Reply


class Released(NamedTuple):
    """No worker will run this set-up again, so what it uses can be freed."""

    client: int
    id: int


class Answer(NamedTuple):
    client: int
    id: int
    value: Any


class Reset(NamedTuple):
    """The pool has forgotten every task, to recover from a Ctrl-C in its own code."""

    client: int


class Closed(NamedTuple):
    """The last notice. `error` says why the pool broke down, if it did."""

    client: int
    crashes: int
    error: BaseException | None = None


Notice: TypeAlias = (
    Started | Ended | Reported | Output | StartFailed | Released | Answer | Reset | Closed
)


@dataclass(frozen=True)
class WorkerStatus:
    """One worker, at the moment of `TaskQueue.status()`. `finished` counts its tasks."""

    index: int
    pid: int
    state: Literal["starting", "idle", "busy", "stopping"]
    finished: int


@dataclass(frozen=True)
class Status:
    """A queue at one moment: its waiting and running tasks, its crashes so far, and its workers."""

    pending: int
    running: int
    crashes: int
    workers: list[WorkerStatus]
