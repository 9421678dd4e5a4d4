"""What a client and a named pool say to each other, and how that becomes bytes.

Each message is a pickled list of requests or of notices, in the usual framing. These hold only
plain values and the user's pickles as bytes, so loading one runs none of the user's code.

The two kinds that every task has, `Submit` and `Ended`, go as tuples, which is several times
quicker. Each tuple starts with the task's id and its frames.
"""

import io
import pickle
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from callq.backend import Frame
from callq.pool import Policy
from callq.shipping.sources import Source
from callq.wire import framing
from callq.wire.buffers import SharedMemory
from callq.wire.messages import LARGE
from callq.wire.notices import Ended, Reply
from callq.wire.requests import NO_TERMS, OpenKeys, SetUp, Share, Submit

_ENDED_FIELDS = 5  # the length that tells an `Ended` tuple from a `Submit` tuple
_after_terms = attrgetter(*Submit.__slots__[Submit.__slots__.index("terms") + 1 :])

KeyChanges: TypeAlias = dict[str, tuple[int, float] | None]  # None for a key that has closed


class Plan(NamedTuple):
    """A queue's name and parameters."""

    name: str
    backend: str | bytes  # the backend's name, or its pickle
    policy: Policy
    output: str
    variables: Sequence[Mapping[str, str]]
    max_memory: int | None
    preload: tuple[str, ...]


class Step(NamedTuple):
    """A set-up, with all that it takes to run it once its client has gone."""

    settings: Any
    setup: SetUp | None
    shares: Sequence[Share]


class Founding(NamedTuple):
    """What the first client leaves in a pool's folder, for its process to start from."""

    plan: Plan
    project: str
    settings: Any
    failure: Reply | None  # why there is no initializer


class Keys(NamedTuple):
    """The open keys of a `callq pool`'s sessions, which its clients keep for the next one."""

    client: int
    process: bytes  # tells that pool's process from any other
    version: int  # how many changes that process has published
    open: OpenKeys


class KeysChanged(NamedTuple):
    client: int
    version: int
    changes: KeyChanges


class Hello(NamedTuple):
    """The first request. With no settings it comes from an observer, such as `callq top`."""

    client: int
    settings: Any = None
    shares: Sequence[int] = ()  # shared objects that the client holds already, as after a fork
    lineage: str | None = None  # a newcomer's; see `_lineage` in `joining.py`
    keys: Keys | None = None


class About(NamedTuple):
    """The parameters of a `callq pool`. A named queue's client has these already."""

    max_pending: int | None
    output: str
    seed: int | None
    can_interrupt: bool
    at: float  # the pool's clock


class Welcome(NamedTuple):
    client: int
    name: str
    project: str
    pid: int
    size: int
    clients: int
    missing: Sequence[int]  # the ids in `Hello.shares` that the pool lacks
    unsaved: Sequence[Source] = ()  # what a named pool's record lacks, for want of room
    opened: Mapping[str, Any] | None = None  # the backend's `known_once_open` attributes
    about: About | None = None


class Refusal(NamedTuple):
    """In place of a `Welcome`: the pool is stopping, or is only for its clients' replacements."""

    client: int


class Imported(NamedTuple):
    """A client's modules, for a named pool's record; or those of the workers, for a client."""

    client: int
    sources: Sequence[Source]


class Pulse(NamedTuple):
    """The pool is working through many requests, and has not stalled."""

    client: int


class Tick(NamedTuple):
    """A reading of the pool's clock, which the client sends back with one of its own."""

    client: int
    pools: float
    clients: float = 0.0


class Silent(NamedTuple):
    """From a `Peer` to its pool: the client has stopped answering each `Tick`."""

    client: int


class Back(NamedTuple):
    """From a `Peer` to its pool: a client that was `Silent` has answered."""

    client: int


class Swapped(NamedTuple):
    """The last swap of a resource, which every client keeps for the next `callq pool`."""

    client: int
    serial: int  # higher for a later swap, whichever process of the pool made it
    step: Step
    needs: Sequence[Step]  # the resources that its factory takes, in the order of their builds


class Dropped(NamedTuple):
    """Set-ups that were replaced or failed. An idle fork may bring them to the next pool."""

    client: int
    ids: Sequence[int]


def encode(items: Sequence[Any]) -> list[Frame]:
    if len(items) == 1 and type(row := _row(items[0])) is tuple and not row[1]:
        head = pickle.dumps([row], 5)  # a lone task, whose caller is waiting
        if len(head) < LARGE:
            return [framing.encode_small(0, head)]
        return framing.encode([(0, head, ())])
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffer_callback=buffers.append).dump([*map(_row, items)])
    return framing.encode([(0, file.getvalue(), [buffer.raw() for buffer in buffers])])


def _row(item: Any) -> Any:
    if type(item) is Submit and item.items is None:
        terms = None if item.terms is NO_TERMS else item.terms
        return item.id, item.frames, item.call, item.shared, terms, *_after_terms(item)
    if type(item) is Ended and type(reply := item.detail) is Reply:
        run = reply.worker, 0, reply.seconds, reply.failure, reply.done, reply.outcome
        rest = item.items, item.waited, item.attempt, item.batch_size
        return item.id, reply.frames, item.cause, run, rest
    return item


def decode(head: Frame, frames: Sequence[Frame], client: int) -> list[Any]:
    """Label each item with `client`, so that no client can speak for another."""
    items: list[Any] = []
    for row in pickle.loads(head, buffers=frames):
        if type(row) is not tuple:
            items.append(relabel(row, client))
        elif len(row) == _ENDED_FIELDS:
            id, own, cause, run, rest = row
            items.append(Ended(client, id, cause, Reply(0, *run, own), *rest))  # type: ignore[call-arg]
        else:
            id, own, call, shared, terms = row[:5]
            items.append(Submit(client, id, call, own, shared, terms or NO_TERMS, *row[5:]))
    return items


def relabel(item: Any, client: int) -> Any:
    if type(task := getattr(item, "task", item)) is Submit:
        task.client = client
    return item._replace(client=client) if "client" in getattr(item, "_fields", ()) else item


def _in_memory(*frames: Frame) -> Sequence[Frame] | SharedMemory:
    """Copy into the pool's own shared memory, since the client's ends with its process."""
    return SharedMemory(frames) if SharedMemory.has_room() else frames


class _Pickler(pickle.Pickler):
    dispatch_table: Any = {  # noqa: RUF012
        memoryview: lambda view: (memoryview, (pickle.PickleBuffer(view),)),
        SharedMemory: lambda memory: (_in_memory, tuple(memory.frames())),
    }
