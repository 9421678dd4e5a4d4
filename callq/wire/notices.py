"""What a pool tells a client. Every notice names its client, and they arrive in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeAlias

from callq.backend import Frame

# By thread's name: each frame's file, line and function, from the outermost.
Stack: TypeAlias = dict[str, list[tuple[str, int, str]]]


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
    IN_USE = auto()  # a swap met another client's set-up that uses the resource, or the reverse


@dataclass(slots=True)
class Reply:
    """How a worker's run of one order ended."""

    identity: int
    worker: int  # the worker's index
    number: int
    seconds: float
    failure: Sequence[str] | None  # the names of the error's classes
    done: int  # how many of a chunk's items ran
    outcome: Any
    frames: Sequence[Frame] = ()


class WorkerExit(NamedTuple):
    """How a worker's process ended."""

    identity: int
    worker: int
    pid: int | None = None
    exitcode: int | None = None
    last_started: int | None = None  # later orders surely never started; None if unknown
    reason: str = ""
    stderr: str = ""
    stack: Stack | None = None  # its stack, if it was killed because a task would not stop


class Started(NamedTuple):
    """From now on the task cannot end as cancelled. Sent only when the client has asked."""

    client: int
    id: int
    worker: int | None = None  # None between two attempts
    waited: float | None = None


@dataclass(slots=True)
class Ended:
    """A task is over. With no cause, `detail` is its own reply, if it needed one."""

    client: int
    id: int
    cause: Cause | None
    detail: Reply | WorkerExit | None = None
    items: range | None = None  # the items of a map that have ended
    waited: float | None = None  # seconds until it first started, or until now if it never did
    attempt: int = 1
    batch_size: int | None = None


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


class Logged(NamedTuple):
    """A record for the `callq` log, about something that no future may ever show."""

    client: int
    worker: int  # this worker's later results are delivered after the record
    level: int
    message: str


class Retrying(NamedTuple):
    client: int
    name: str
    attempt: int  # the attempt that failed
    worker: int
    failure: str  # the qualified name of the error's class
    delay: float


class WorkerChanged(NamedTuple):
    """A worker has become ready or, with a `worker_exit`, has gone. Every client gets this."""

    client: int
    worker: int
    pid: int
    worker_exit: WorkerExit | None
    why: str | None  # why it was asked to go: "" at a shutdown, and None if it was not asked
    is_first: bool  # true for only one of the clients, which logs the change


class Resized(NamedTuple):
    client: int
    size: int


class KeyChanged(NamedTuple):
    """A session's key was opened, closed or given another `ttl`. This is for no client."""

    client: int
    name: str
    session: tuple[int, float] | None  # its id and `ttl`, while it is open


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


class Aborted(NamedTuple):
    """The pool's process was lost with these tasks, or could not be reached for them in time."""

    client: int
    ids: Sequence[int]
    error: BaseException | None  # None if they came too late, and are cancelled


class Closed(NamedTuple):
    """The last notice. `error` says why the pool broke down, if it did."""

    client: int
    crashes: int
    error: BaseException | None = None


TaskNotice: TypeAlias = Started | Ended | Reported | Retrying | Released | Answer | Aborted
PoolNotice: TypeAlias = Output | Logged | WorkerChanged | Resized | KeyChanged | Reset | Closed
Notice: TypeAlias = TaskNotice | PoolNotice


@dataclass(frozen=True)
class WorkerStatus:
    """One worker, at the moment of `TaskQueue.status()`.

    Attributes:
        pid: None in the state "failed", in which there is no process.
        finished: How many tasks it has run.
        task: The name of the function that it is running, or None.
        since: Seconds since that function was given to it, or None.
        rss: Bytes of resident memory. None for a remote worker, and except on Linux.
        error: Why the last worker at this index could not start, until one has.
    """

    index: int
    pid: int | None  # never 0, which `os.kill` would take for the caller's own group
    state: Literal["starting", "idle", "busy", "stopping", "failed"]
    finished: int
    task: str | None = None
    since: float | None = None
    rss: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class ResourceStatus:
    """One resource, at the moment of `TaskQueue.status()`.

    Attributes:
        name: The name of the factory that first made it.
        workers: How many workers have built it.
        error: Why its factory last failed, while that keeps it from some worker.
    """

    name: str
    workers: int
    error: str | None = None


@dataclass(frozen=True)
class Status:
    """A queue at one moment: its waiting and running tasks, its crashes so far, and its workers.

    Attributes:
        finished: How many tasks it has run, on all the workers that it has had.
        ready: Whether some worker serves, and every resource is built on one.
    """

    pending: int
    running: int
    crashes: int
    workers: list[WorkerStatus]
    finished: int = 0
    ready: bool = False
    resources: list[ResourceStatus] = field(default_factory=list)
