"""What a client asks of a pool.

Every request names its client. A client numbers its own tasks, sessions, shared objects and
questions from one counter that starts at its id, so no two clients ever use the same number.
A `call` is the plain data that the client packed, which only a worker looks into.

The types that every task passes through have slots, which are quicker than named tuples.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from callq.backend import Frame
from callq.wire.buffers import SharedMemory
from callq.wire.messages import CALL, SeedSource
from callq.wire.notices import Reply


class RetryPolicy(NamedTuple):
    retries: int
    on: frozenset[str]  # qualified names of exception classes
    backoff: float = 0.0
    max_backoff: float = 60.0


class Batching(NamedTuple):
    key: bytes  # items with the same key may share a batch
    max_size: int
    max_wait: float
    isolate: bool


class SessionKey(NamedTuple):
    name: str
    ttl: float


@dataclass(slots=True, frozen=True)
class Terms:
    """A view's options, which all its tasks share."""

    priority: int = 0
    pin: int | None = None  # the index of the only worker that may run it
    session: int | None = None
    timeout: float | None = None
    deadline: float | None = None  # seconds from submission
    retry: RetryPolicy | None = None
    batching: Batching | None = None
    refusable: bool = True  # whether `max_pending` may refuse the task
    key: SessionKey | None = None  # from which the scheduler fills in `pin` and `session`
    affinity: bytes | None = None  # a digest of the user's key


NO_TERMS = Terms()


class Items(NamedTuple):
    """A stretch of a map's input, ready to be cut into chunks."""

    size: int
    columns: Sequence[Sequence[Any]]
    pickled: bool  # the one column holds a pickle for each item
    frames: Mapping[int, Sequence[Frame]]  # the large buffers of those pickles, by item
    most: int  # the largest chunk that still makes a small message
    chunksize: int | None = None  # the chunk size, if the caller fixed one
    seconds: float = float("inf")  # how long an item of this map last took


@dataclass(slots=True, eq=False)
class Submit:
    """Run a call, a stream, a batch's item or a map's items. `Ended` follows, for each chunk."""

    client: int
    id: int
    call: Any = None
    frames: Sequence[Frame] = ()
    shared: Sequence[int] = ()  # the shared objects that it uses
    terms: Terms = NO_TERMS
    kind: int = CALL
    name: str = ""  # the name of its function
    at: float = 0.0  # when it was submitted, on the machine's monotonic clock
    seed: SeedSource | None = None
    items: Items | None = None
    expires: float | None = None  # the deadline, on the same clock
    trace: dict[str, str] | None = None  # OpenTelemetry's context, as headers
    uses: Sequence[Hashable] = ()  # the keys of the resources that it takes
    home: int | None = None  # the worker that its affinity prefers, set by the scheduler


class SetUp(NamedTuple):
    """Run `task` on every worker, present and future. One of kind BUILD makes a resource."""

    client: int
    task: Submit
    key: Hashable = None  # equal for calls of one function; for a BUILD, the resource's key
    replaces: bool = False  # whether later workers skip earlier set-ups with this key


class Swap(NamedTuple):
    """Have each worker in turn run `task`, to replace its copy of a resource."""

    client: int
    task: Submit
    key: Hashable


class Release(NamedTuple):
    """Free a resource."""

    client: int
    key: Hashable
    id: int = 0  # the id of the `SetUp` that built it


class Join(NamedTuple):
    """A client's first request."""

    client: int
    settings: Any
    initializer: SetUp | None = None
    failure: Reply | None = None  # why the initializer could not be pickled; no worker starts


class Configure(NamedTuple):
    """The client's interpreter has changed. Workers that had imported `reloaded` are replaced."""

    client: int
    settings: Any
    reloaded: Sequence[str] = ()


class AwaitReady(NamedTuple):
    """A task that ends once every worker is up and set up."""

    client: int
    id: int


class Withdraw(NamedTuple):
    """Cancel these tasks unless they have started. With `interrupt`, stop those that have."""

    client: int
    ids: Sequence[int]
    interrupt: bool = False


class Abandon(NamedTuple):
    """Stop a task that nobody holds. `Ended` follows even if it was never submitted."""

    client: int
    id: int


class Taken(NamedTuple):
    """The reader of a stream has had this many items."""

    client: int
    id: int
    items: int


class Hurry(NamedTuple):
    """A shutdown waits for these tasks, so stop any that is a stream which nobody reads."""

    client: int
    ids: Sequence[int]


class CloseSession(NamedTuple):
    client: int
    id: int


class CloseKey(NamedTuple):
    """End the session that has this key now, if one does."""

    client: int
    name: str


class KeepKey(NamedTuple):
    """Whether the client holds back a task of this key's session, which must then not expire."""

    client: int
    name: str
    is_kept: bool


OpenKeys: TypeAlias = dict[str, tuple[int, float]]  # by key: its session's id and `ttl`


class LostKeys(NamedTuple):
    """These keys were open when an earlier process of the pool ended."""

    client: int
    keys: OpenKeys
    closed: Sequence[int] = ()  # the ids of sessions that an earlier request called lost in error


class Resize(NamedTuple):
    client: int
    size: int
    variables: Sequence[Mapping[str, str]] = ()  # the user's environment, by worker's index


class Restart(NamedTuple):
    client: int


class Close(NamedTuple):
    """No more tasks will come. `Closed` follows once those submitted have ended."""

    client: int
    cancel: bool = False  # cancel the tasks that have not started
    dropped: bool = False  # the queue was only dropped, so its `ready()` is still wanted
    failed: bool = False  # the program is ending on an error, and will not wait long for workers


class Leave(NamedTuple):
    """As `Close`, but stop this client's tasks. Its set-ups and swaps are for all, and go on."""

    client: int


class Terminate(NamedTuple):
    client: int
    gently: bool


class Stopping(NamedTuple):
    """A pool's own process was sent SIGTERM, as every process of a service is when that stops."""

    client: int


class Share(NamedTuple):
    """Keep an object for the workers whose tasks will use it."""

    client: int
    id: int
    body: bytes | int
    frames: Sequence[Frame] | SharedMemory


class Unshare(NamedTuple):
    client: int
    id: int


class Congested(NamedTuple):
    """The client cannot show what workers report as fast as they report it, or can again.

    A congested client repeats this in each second in which it has shown something.
    """

    client: int
    congested: bool


class GetStack(NamedTuple):
    """A task whose outcome is the `Stack` of the worker with this index, or None."""

    client: int
    id: int
    worker: int


# Questions. Each gets an `Answer`, once all earlier requests have taken effect.


class GetTask(NamedTuple):
    """Answered with whether the task is being stopped, and after `Started` if it has begun."""

    client: int
    id: int
    task: int
    probe: bool = False  # whether to ask the backend, which alone can tell for a task just sent


class GetStatus(NamedTuple):
    client: int
    id: int


class ListWorkers(NamedTuple):
    """Answered with the indices that have a worker, or soon will."""

    client: int
    id: int


class OpenSession(NamedTuple):
    """Answered with the index of its worker. `id` goes on to name the session."""

    client: int
    id: int


Question: TypeAlias = GetTask | GetStatus | ListWorkers | OpenSession
TaskRequest: TypeAlias = Submit | SetUp | Swap | AwaitReady | Withdraw | Abandon | Taken | Hurry
PoolRequest: TypeAlias = (
    Join
    | Configure
    | Release
    | CloseSession
    | CloseKey
    | KeepKey
    | LostKeys
    | Resize
    | Restart
    | Close
    | Leave
    | Terminate
    | Stopping
)
Request: TypeAlias = TaskRequest | PoolRequest | Question | Share | Unshare | Congested | GetStack
