"""The scheduler's records, and the actions that it asks for.

task    NEW -> WAITING -> SENT -> ENDED
        SENT -> WAITING      taken back, handed back or retried
        WAITING -> ENDED     cancelled, or failed without running
worker  LAUNCHING -> STARTING -> READY, and from any of those -> LEAVING
"""

from collections import deque
from copy import copy
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from callq.scheduler.retry import Retry

if TYPE_CHECKING:
    from callq.scheduler.backlog import Backlog

NEVER = float("inf")

# Plain constants, because reading an Enum's member is slow on the fast path.
NEW, WAITING, SENT, ENDED = "new", "waiting", "sent", "ended"
LAUNCHING, STARTING, READY, LEAVING = "launching", "starting", "ready", "leaving"
USER, STARTUP, SETUP, CHORE, READINESS = "user", "startup", "setup", "chore", "readiness"


class Cause(Enum):
    """Why a task ended without a result of its own."""

    CANCELLED = auto()
    INTERRUPTED = auto()
    TIMED_OUT = auto()
    CRASHED = auto()
    STATE_LOST = auto()
    NOT_STARTED = auto()  # no worker could be started for it
    SETUP_FAILED = auto()


@dataclass(eq=False)
class Session:
    key: int
    index: int
    worker: "Worker | None" = None  # None until one joins at that index
    lost: bool = False


@dataclass
class Pace:
    """What the chunks of one map have shown about its items."""

    fixed: int | None = None  # the caller's chunk size
    most: int = 1 << 16
    seconds: float = NEVER  # for each item, in the last chunk


class Task:
    """Defaults live on the class, so that an ordinary task costs almost nothing to make."""

    role = USER
    state = NEW
    priority = 0
    pin: int | None = None
    timeout: float | None = None
    retry: Retry | None = None
    session: Session | None = None
    alone = False  # never sent ahead, and nothing is sent ahead of its end
    items: range | None = None  # for a map: those still to run
    pace: Pace | None = None
    replaces = False  # for a set-up: whether it drops earlier ones with the same key
    key: object = None

    attempt = 1
    place = 0  # in its backlog
    backlog: "Backlog | None" = None
    worker: "Worker | None" = None
    number = 0  # of its last send
    withdrawn: Cause | None = None  # asked for, and not yet known to be possible
    stopping: Cause | None = None

    def part(self, **changes: Any) -> Self:
        """A chunk of this map, or one worker's run of this set-up."""
        part = copy(self)
        vars(part).update(changes, backlog=None)
        return part


@dataclass(eq=False)
class Worker:
    identity: int
    index: int
    state: str = LAUNCHING
    sent: deque[Task] = field(default_factory=deque)  # the first is running, or about to
    steps: deque[Task] = field(default_factory=deque)  # start-up and chores, which come first
    sessions: set[Session] = field(default_factory=set)
    last_number: int = 0
    window: int = 1  # how many tasks it may hold
    finished: int = 0
    unwanted: bool = False  # to be dismissed before it takes another task
    due: float = NEVER  # when its state next needs a look
    alarm: float = NEVER  # its earliest entry among the timers


class Send(NamedTuple):
    worker: Worker
    tasks: list[Task]


class Revoke(NamedTuple):
    """Take back what has not started. Answer with `revoked` before any other fact."""

    worker: Worker


class Start(NamedTuple):
    worker: Worker


class Interrupt(NamedTuple):
    worker: Worker
    number: int


class Dismiss(NamedTuple):
    worker: Worker
    number: int


class Kill(NamedTuple):
    worker: Worker
    gently: bool


class End(NamedTuple):
    """Settle a task that has no reply to show. No cause means success."""

    task: Task
    cause: Cause | None
    detail: Any = None  # whatever came with the fact that caused it


Action: TypeAlias = Send | Revoke | Start | Interrupt | Dismiss | Kill | End
