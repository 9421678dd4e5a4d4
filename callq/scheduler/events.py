"""What goes into the scheduler, and what comes out.

The inputs are the clients' requests, a worker's `Reply` and `WorkerExit`, and the events here. The
outputs are notices for the clients, and the actions here. A worker is named by its identity.
"""

from typing import NamedTuple, TypeAlias

from callq.backend import Joined, Leaving, Recalled
from callq.scheduler.model import Task
from callq.wire.notices import Notice, Reply, WorkerExit
from callq.wire.requests import PoolRequest, Question, Submit, TaskRequest


class Began(NamedTuple):
    """A task with a timeout has loaded, and its function begins."""

    identity: int
    number: int
    at: float | None = None  # set by an in-process worker, whose report may come late


class Detached(NamedTuple):
    """A task has turned out to be a coroutine, and its worker can take another meanwhile."""

    identity: int
    number: int


class OverMemory(NamedTuple):
    """A worker uses more than `max_memory`."""

    identity: int


class Yielded(NamedTuple):
    """A stream has made an item."""

    identity: int
    number: int


class Revoked(NamedTuple):
    """The answer to `Revoke`. None means that nothing could be taken back."""

    identity: int
    last_started: int | None


class Probed(NamedTuple):
    """The answer to `Probe`. None means that all the worker's orders count as started."""

    identity: int
    last_started: int | None


class Upkeep(NamedTuple):
    """Have a worker run this before its next task."""

    identity: int
    request: Submit


class Lent(NamedTuple):
    """A caller has itself sent this task to the worker that `Scheduler.next_idle_worker` named."""

    identity: int
    number: int
    request: Submit


TaskEvent: TypeAlias = Began | Detached | Yielded | Reply
WorkerEvent: TypeAlias = (
    Joined | OverMemory | Leaving | TaskEvent | Revoked | Recalled | Probed | WorkerExit
)
Event: TypeAlias = TaskRequest | PoolRequest | Question | WorkerEvent | Upkeep | Lent


class Start(NamedTuple):
    identity: int
    worker: int
    pool_size: int


class Send(NamedTuple):
    """The tasks are the scheduler's own records, to be read at once and never changed."""

    identity: int
    tasks: list[Task]


class Revoke(NamedTuple):
    """Take back what has not started, and answer before any other event."""

    identity: int


class Recall(NamedTuple):
    """As `Revoke`, but `Recalled` comes whenever the link allows."""

    identity: int


class Probe(NamedTuple):
    """Find out what has started, without moving anything, and answer before any other event."""

    identity: int
    last_sent: int


class Interrupt(NamedTuple):
    identity: int
    number: int


class Allow(NamedTuple):
    """Let a stream go on until it has made this many items."""

    identity: int
    number: int
    items: int


class Stop(NamedTuple):
    """Ask a worker to exit."""

    identity: int
    number: int


class Kill(NamedTuple):
    identity: int
    gently: bool
    wants_stack: bool = False  # find out first where its task is stuck


Action: TypeAlias = (
    Start | Send | Revoke | Recall | Probe | Interrupt | Allow | Stop | Kill | Notice
)
