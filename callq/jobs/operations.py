"""What a store can be asked to do: one class for each operation, typed by its reply.

A job's changes of state, each one a single transaction:

    from              by                               to
    (nothing)         Add                              waiting, or delayed
    delayed           its time coming                  waiting
    waiting           Take, which counts an attempt    held
    held              Finish                           (nothing, or a result)
    held              Release, which uncounts it       waiting
    held              Fail, a lapsed lease, Unstale    waiting, delayed, or dead if out of attempts
    held              Cancel                           held, and asked to stop
    asked to stop     any end but Finish               (nothing, and the outcome "interrupted")
    waiting, delayed  Cancel                           (nothing, and the outcome "cancelled")
    dead              Requeue, or Add with its key     waiting
    any but held      Discard                          (nothing)
    any               Clear                            (nothing)

A key can be the id of one job after another. Each Add gives its jobs a random stamp, which their
outcomes keep, so an id and a stamp together name one job. Formats 1 and 2 had none: theirs is 0.

Each store implements an operation under its `name`. Across a network its fields travel as a
msgpack map and its reply as plain msgpack, which `read_reply` gives its type again.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from callq.jobs.errors import JobNotFound
from callq.jobs.failures import FailedAttempt
from callq.jobs.ids import new_stamp
from callq.jobs.records import JobInfo, JobState, Stats

Reply = TypeVar("Reply")
OPERATIONS: dict[str, type["Operation[Any]"]] = {}


class Operation(Generic[Reply]):
    name: ClassVar[str]
    # A repeat after a lost reply would act twice or answer differently. See `Receipt`.
    needs_receipt: ClassVar[bool] = False
    # The reply may be large.
    returns_payloads: ClassVar[bool] = False
    # Whether to wait for a suspended process to release the store's lock, or fail at once.
    waits_for_lock: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
        OPERATIONS[cls.name] = cls

    def read_reply(self, reply: Any) -> Reply:
        return reply  # type: ignore[no-any-return]


class Taken(NamedTuple):
    id: str
    payload: bytes


class NoJob(NamedTuple):
    """No job is waiting. The fields are the seconds until a delay, and a lease, next ends."""

    delay_ends: float
    lease_ends: float


class StoredJob(NamedTuple):
    id: str
    state: JobState
    priority: int
    attempts: int
    added: float
    errors: list[Any]
    payload: bytes = b""

    def info(self, value: Any = None) -> JobInfo:
        failures = [FailedAttempt.read(stored) for stored in self.errors]
        return JobInfo(*self[:5], [each.text for each in failures], value=value, failures=failures)


class JobOutcome(NamedTuple):
    """How a job has ended, or how far it has come."""

    id: str
    stamp: int
    state: JobState | Literal["done", "cancelled", "interrupted", "gone"]
    result: bytes = b""
    progress: bytes = b""
    errors: Sequence[Any] = ()

    @property
    def has_ended(self) -> bool:
        return self.state not in ("waiting", "delayed", "held")

    @property
    def failures(self) -> list[FailedAttempt]:
        return [FailedAttempt.read(stored) for stored in self.errors]

    def not_found(self, queue: str) -> JobNotFound:
        """The error for a job that has left no result."""
        why = "" if self.state == "gone" else f": it was {self.state}"
        return JobNotFound(f"queue {queue!r} has no job {self.id!r}{why}")


class OutcomePage(NamedTuple):
    outcomes: list[JobOutcome]
    ids_read: int  # Fewer than were asked for, if the results are large.
    lease_ends: float


@dataclass
class Create(Operation[None]):
    queue: str


@dataclass
class ListQueues(Operation[list[str]]):
    pass


@dataclass
class Add(Operation[list[str]]):
    """Replies with the ids that were refused as duplicates."""

    queue: str
    ids: list[str]
    payloads: list[bytes]
    priority: int = 0
    delay: float = 0
    max_attempts: int | None = None
    awaited: bool = False
    stamp: int = field(default_factory=new_stamp)

    needs_receipt = True


@dataclass
class Take(Operation[Taken | NoJob]):
    """A repeat with the same token gets the same job."""

    queue: str
    token: str
    lease: float | None
    max_attempts: int | None = None

    returns_payloads = True
    waits_for_lock = False  # The caller has its own timeout.

    def read_reply(self, reply: Any) -> Taken | NoJob:
        return Taken(*reply) if isinstance(reply[0], str) else NoJob(*reply)


@dataclass
class Finish(Operation[bool]):
    """Replies whether `token` held the job, as Fail and Release do."""

    queue: str
    id: str
    token: str
    result: bytes | None
    lifetime: float

    needs_receipt = True


@dataclass
class Fail(Operation[bool]):
    """A `final` failure kills the job, whatever attempts it has left."""

    queue: str
    id: str
    token: str
    text: str
    type: str = ""
    message: str = ""
    final: bool = False

    needs_receipt = True


@dataclass
class Release(Operation[bool]):
    queue: str
    token: str

    needs_receipt = True


@dataclass
class Renew(Operation[None]):
    """Restart the leases of takes and subscriptions, as of `age` seconds ago."""

    queue: str
    tokens: list[str]
    age: float = 0


@dataclass
class ExtendLeases(Operation[None]):
    """Make up for `outage` seconds in which nobody could renew a lease, in any queue.

    Each lease gains that time. If it was a whole lease or more, the lease starts afresh.
    """

    outage: float


@dataclass
class ReportProgress(Operation[None]):
    queue: str
    token: str
    payload: bytes


@dataclass
class Cancel(Operation[Literal["cancelled", "stopping"] | None]):
    """Replies None if the job has ended, or was tried and `only_untried` is set."""

    queue: str
    id: str
    only_untried: bool = False
    stamp: int | None = None  # None matches any job with the id.

    needs_receipt = True


@dataclass
class AskedToStop(Operation[list[str]]):
    """Replies with the tokens whose jobs have been cancelled while held."""

    queue: str
    tokens: list[str]


@dataclass
class Unstale(Operation[int]):
    """Put back the jobs that zaku clients took at least `age` seconds ago. Replies how many."""

    queue: str
    age: float

    needs_receipt = True


@dataclass
class Requeue(Operation[int]):
    queue: str
    dead_id: str | None

    needs_receipt = True


@dataclass
class Discard(Operation[bool]):
    queue: str
    id: str
    only_untried: bool = False

    needs_receipt = True


@dataclass
class Clear(Operation[int]):
    queue: str

    needs_receipt = True


@dataclass
class GetStats(Operation[Stats | None]):
    """Replies None for a queue that nobody made."""

    queue: str

    def read_reply(self, reply: Any) -> Stats | None:
        return Stats(*reply) if reply else None


@dataclass
class ListJobs(Operation[list[StoredJob]]):
    queue: str
    state: JobState
    limit: int
    skip: int = 0

    def read_reply(self, reply: Any) -> list[StoredJob]:
        return [StoredJob(*row) for row in reply]


@dataclass
class Inspect(Operation[StoredJob | None]):
    queue: str
    id: str
    with_payload: bool = False

    returns_payloads = True

    def read_reply(self, reply: Any) -> StoredJob | None:
        return StoredJob(*reply) if reply else None


@dataclass
class GetStatus(Operation[JobOutcome]):
    """Replies with all that is known of whichever job has the id."""

    queue: str
    id: str

    returns_payloads = True

    def read_reply(self, reply: Any) -> JobOutcome:
        return JobOutcome(*reply)


@dataclass
class GetOutcomes(Operation[OutcomePage]):
    """Replies with the outcomes of the jobs that have ended or reported progress.

    The reply has no errors but a dead job's last.
    """

    queue: str
    ids: list[str]
    stamps: list[int]

    returns_payloads = True

    def read_reply(self, reply: Any) -> OutcomePage:
        return OutcomePage([JobOutcome(*row) for row in reply[0]], *reply[1:])


@dataclass
class Forget(Operation[None]):
    """Delete outcomes that have been collected."""

    queue: str
    ids: list[str]
    stamps: list[int]


@dataclass
class Subscribe(Operation[None]):
    queue: str
    topic: str
    token: str


@dataclass
class Unsubscribe(Operation[None]):
    queue: str
    token: str


@dataclass
class Publish(Operation[int]):
    """Replies with the number of subscribers."""

    queue: str
    topic: str
    payload: bytes

    needs_receipt = True


@dataclass
class Receive(Operation[list[bytes] | None]):
    """Replies with the messages after the first `received`, or None if the subscription is over."""

    queue: str
    token: str
    received: int

    returns_payloads = True
