"""The scheduler's records, and the only ways in which their states may change."""

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from callq.wire.messages import BUILD
from callq.wire.notices import Cause, Reply, WorkerExit
from callq.wire.requests import SessionKey, SetUp, Submit

NEVER = float("inf")

# Plain constants, because reading an Enum's member is slow on the fast path.
NEW, WAITING, SENT, DELAYED, ENDED = "new", "waiting", "sent", "delayed", "ended"
TASK_TRANSITIONS = {
    NEW: {WAITING, SENT, ENDED},  # a chunk or a control task is sent as soon as it is made
    WAITING: {SENT, ENDED},
    SENT: {WAITING, DELAYED, ENDED},  # it waits again when taken back, handed back or retried
    DELAYED: {WAITING, ENDED},  # between two attempts
    ENDED: set[str](),
}

LAUNCHING, STARTING, READY, LEAVING, GONE = "launching", "starting", "ready", "leaving", "gone"
WORKER_TRANSITIONS = {
    LAUNCHING: {STARTING, LEAVING, GONE},
    STARTING: {READY, LEAVING, GONE},  # it has joined, and is replaying the set-ups
    READY: {LEAVING, GONE},
    LEAVING: {LEAVING, GONE},  # asked to stop, and perhaps killed later
    GONE: set[str](),
}

# What a task is for.
USER = "user"
CARRIER = "carrier"  # holds a worker's slot for a batch, or for a task that has ended early
# The rest are control tasks: the pool's own business.
READINESS = "readiness"  # runs nowhere, and ends once every worker is ready
SETUP = "setup"  # a new set-up, or one worker's run of it
SWAP = "swap"  # a new version of a resource, or one worker's build of it
REPLAY = "replay"  # one step of a worker's start
FACTORY = "factory"  # one worker's try at a resource, after its start
UPKEEP = "upkeep"  # new settings, or something to forget; a worker that fails it is replaced


class Policy(NamedTuple):
    """What the user chose, and what the backend can do."""

    size: int
    minimum: int = 0
    idle_timeout: float | None = None
    most_tasks: int | None = None  # how many tasks a worker runs before it is replaced
    most_pending: int | None = None
    concurrency: int = 1  # coroutines at once in a worker
    grace: float = 10.0
    dormant: bool = False  # launch no worker until the first task
    window: int = 1  # the most tasks that a worker may hold
    distant: bool = False  # taking tasks back needs an answer from across a network
    can_interrupt: bool = True
    prompt: bool = True  # a launched worker can be counted on to join soon
    launches: bool = True  # false when someone else starts the workers, who may never come
    inline: bool = False  # tasks run in the caller's own thread


@dataclass(eq=False, repr=False)
class Map:
    """What the chunks of one map have in common."""

    fixed: int | None  # the chunk size, unless it follows the items' speed
    most: int
    seconds: float  # how long each item took in the last chunk
    parts: set["Task"] = field(default_factory=set)  # the parts that have not ended


@dataclass(eq=False, repr=False)
class StreamRecord:
    """Counts of a stream's items."""

    made: int = 0
    taken: int = 0  # by its reader
    granted: int = 0  # `taken`, as last sent to the worker
    hurried: bool = False  # a shutdown is waiting for it


@dataclass(slots=True, eq=False, repr=False)
class Task:
    """A call, a chunk of a map, or a step of the pool's own, from its admission to its end."""

    request: Submit
    stage: int = 0  # how many set-ups were submitted before it
    place: int = 0  # in its backlog: the lowest goes first
    role: str = USER
    exclusive: bool = False  # never sent ahead, and nothing is sent ahead behind it
    map: Map | None = None
    items: range | None = None  # the map's items that this part covers
    stream: StreamRecord | None = None
    members: "list[Task] | None" = None  # a carrier's tasks as sent; some may have ended

    state: str = NEW
    worker: "Worker | None" = None
    number: int = 0  # the number of its last order to a worker
    attempt: int = 1
    last_index: int | None = None  # where its previous attempt ran
    waited: float | None = None  # seconds until its first attempt, once that is known
    batch_size: int | None = None
    started: bool = False  # known to have begun, so it can no longer end as cancelled
    withdrawn: Cause | None = None  # a cancel or a stop that may yet prove too late
    stopping: Cause | None = None  # it has been told to stop, and will end with this cause

    def move(self, state: str) -> None:
        if state not in TASK_TRANSITIONS[self.state]:
            raise AssertionError(f"a task cannot go from {self.state} to {state}")
        self.state = state

    def note_wait(self, now: float) -> float:
        """Record how long the task waited. Call this before its worker begins the next task."""
        if self.waited is None:
            began = now if self.worker is None else self.worker.since
            self.waited = began - self.request.at if began > self.request.at else 0.0
        return self.waited

    def count_as_started(self) -> None:
        """Make it too late to cancel the task. Items that a chunk hands back still can be."""
        if self.map is None:
            self.started = True
            if self.withdrawn is Cause.CANCELLED:
                self.withdrawn = None

    def live(self) -> "list[Task]":
        """The user's unfinished tasks that this stands for."""
        if self.members is None:
            return [self] if self.role is USER else []
        return [member for member in self.members if member.state is SENT]

    def split(self, count: int) -> "Task":
        """The first items of this part of a map, as a new task. This keeps the rest."""
        assert self.map is not None and self.items is not None
        first = self.items[:count]
        part = Task(self.request, self.stage, self.place, USER, self.exclusive, self.map, first)
        self.map.parts.add(part)
        self.items, self.place = self.items[count:], self.place + count
        return part


def control_task(request: Submit, role: str, stage: int = 0) -> Task:
    return Task(request, stage, role=role, exclusive=True)


@dataclass(slots=True, eq=False, repr=False)
class SessionRecord:
    """A session, and the worker that has its state."""

    client: int
    id: int
    index: int
    key: SessionKey | None = None
    worker: "Worker | None" = None  # None until one joins at that index
    has_state: bool = False  # one of its tasks has run, and did not lack a resource
    keepers: frozenset[int] = frozenset()  # the clients that hold back a task of it
    lost: bool = False
    closed: bool = False
    unfinished: int = 0
    needs: frozenset[Hashable] = frozenset()  # the scarce resources that its tasks have used


@dataclass(eq=False, repr=False)
class Resource:
    """An object that every worker builds, and how its factory has fared."""

    setup: SetUp
    stage: int  # like a task, it follows the set-ups and tasks submitted before it
    place: int
    is_gradual: bool  # the queue was already serving, so only some workers build at a time
    is_proven: bool = False  # the factory has succeeded somewhere
    error: str | None = None  # the error of the last try that failed
    crash: WorkerExit | None = None  # the exit of a worker that the factory killed
    deaths: Counter[int] = field(default_factory=Counter)  # by index, since it last succeeded
    retry_at: float = 0.0  # when the factory may be tried again after a crash

    @property
    def name(self) -> str:
        return self.setup.task.name

    @property
    def was_tried(self) -> bool:
        return self.is_proven or self.error is not None

    def order(self) -> Submit:
        """The order for a first try. After a crash it runs nothing, and only stores that error."""
        task = self.setup.task
        return task if self.crash is None else replace(task, call=(*task.call, self.crash[:-1]))

    def note_success(self) -> None:
        self.is_proven, self.crash = True, None
        self.deaths.clear()


@dataclass(slots=True, eq=False, repr=False)
class Worker:
    """One process, from its launch until it has gone. Its replacement has the same index."""

    identity: int
    index: int
    state: str = LAUNCHING
    pid: int = 0
    stage: int = 0  # how many set-ups it has passed
    sent: dict[int, Task] = field(default_factory=dict)  # by number; the first runs, or soon will
    concurrent: dict[int, Task] = field(default_factory=dict)  # coroutines, no longer in `sent`
    steps: deque[Task] = field(default_factory=deque)  # control tasks, which come first
    # Its sessions with no key, which keep it from being replaced.
    sessions: set[SessionRecord] = field(default_factory=set)
    keyed: set[SessionRecord] = field(default_factory=set)
    unbuilt: set[Hashable] = field(default_factory=set)  # the resources that it has yet to try
    # By resource: how many tries in a row failed.
    failed: dict[Hashable, int] = field(default_factory=dict)
    # Resources to build when its turn comes.
    due: dict[Resource, None] = field(default_factory=dict)
    declined: set[int] = field(default_factory=set)  # clients that clash with its coroutines
    last_number: int = 0
    idle_number: int = 0  # the number of a build given while idle, which does not count as use
    since: float = 0.0  # when the first of `sent` began, as far as the pool knows
    coroutine_seconds: float = 0.0  # how long its last coroutine took
    window: int = 1  # how many tasks it may hold
    lone_number: int = 0  # the number of the last order that did not wait behind another
    round_trip: float = 0.0  # seconds for a round trip, if it is distant
    short: set[str] = field(default_factory=set)  # the functions that were short when last run here
    finished: int = 0
    draining: bool = False  # to be stopped before it takes another task
    outdated: bool = False  # to be replaced in its turn, because of a restart
    needs_recycling: bool = False  # as `outdated`, for its age or size; not while it has sessions
    signalled: bool = False  # it was sent SIGTERM from outside
    held: bool = False  # it is given no task, so that it becomes free for its turn
    why: str | None = None  # why it was asked to go, or None if it was not
    failure: Reply | None = None  # the reply of a step of its start that failed

    def move(self, state: str) -> None:
        if state not in WORKER_TRANSITIONS[self.state]:
            raise AssertionError(f"a worker cannot go from {self.state} to {state}")
        self.state = state

    @property
    def first(self) -> Task:
        """The task that the worker is running, as far as the pool knows."""
        return next(iter(self.sent.values()))

    @property
    def last(self) -> Task:
        return next(reversed(self.sent.values()))

    @property
    def is_free(self) -> bool:
        return not self.sent and not self.concurrent

    @property
    def is_building(self) -> bool:
        return bool(self.sent) and self.first.request.kind == BUILD

    def has(self, resource: Hashable) -> bool:
        return resource not in self.unbuilt and resource not in self.failed

    def find(self, number: int) -> Task | None:
        return self.sent.get(number) or self.concurrent.get(number)

    def running(self) -> list[Task]:
        """The user's tasks that the worker has begun, as far as the pool knows."""
        begun = [self.first, *self.concurrent.values()] if self.sent else self.concurrent.values()
        return [task for each in begun for task in each.live()]
