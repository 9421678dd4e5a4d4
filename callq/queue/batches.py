"""A map's items, captured and ready to be cut into chunks."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from callq.backend import Frame
from callq.errors import SerializationError
from callq.queue.failures import Loss, Raised, explain
from callq.queue.jobs import UnwatchedJob
from callq.scheduler.model import Cause
from callq.wire import messages
from callq.wire.calls import Sender
from callq.wire.messages import LARGE, SCALARS, TEXTS
from callq.wire.replies import seal_error, unseal_error

if TYPE_CHECKING:
    from callq.queue.map import Inbox

_CHUNK_BYTES = 1 << 20


class Batch:
    """Immutable items are kept as they are, and any others as one pickle each."""

    def __init__(self, sender: Sender, fn: Any, columns: list[Sequence[Any]], seeded: bool) -> None:
        self.size = len(columns[0])
        self.columns = columns
        self.item_frames: dict[int, list[Frame]] = {}
        sizes = [_plain_size(column) for column in columns]
        self.pickled = None in sizes
        needs: list[Any] = []
        total = self._pickle(sender, needs) if self.pickled else sum(filter(None, sizes))
        self.most = max(1, _CHUNK_BYTES * self.size // total)
        self.packed = sender.pack_call(fn, (), {}, seeded, needs)

    def _pickle(self, sender: Sender, needs: list[Any]) -> int:
        items: list[Any] = []
        total = self.size
        for position, row in enumerate(zip(*self.columns, strict=True)):
            try:
                body, frames = sender.pack(row, needs, "the item")
            except SerializationError as error:
                items.append(seal_error(error))  # its worker raises this, in the item's turn
                continue
            items.append((body, len(frames)))
            total += len(body) if isinstance(body, bytes) else 0
            if frames:
                self.item_frames[position] = frames
                total += sum(map(len, frames))
        self.columns = [items]
        return total


def _plain_size(column: Sequence[Any]) -> int | None:
    """About how many bytes a column takes, or None unless all of it is immutable and small."""
    if isinstance(column, range):
        return 5 * len(column)
    kinds = set(map(type, column))
    if kinds == {tuple}:
        inner = _plain_size(list(chain.from_iterable(column)))
        return None if inner is None else inner + len(column)
    if kinds <= SCALARS:
        return 9 * len(column)
    if not kinds <= SCALARS | TEXTS:
        return None
    lengths = [len(value) for value in column if type(value) in TEXTS]
    return sum(lengths) + 9 * len(column) if max(lengths) < LARGE else None


class ChunkJob(UnwatchedJob):
    """Some items of a batch. `items` counts from the start of the whole map."""

    kind = messages.CHUNK
    counts_as_pending = False
    items: range
    batch: Batch
    first: int  # the batch's first item
    inbox: "Inbox"

    def order(self, worker: int) -> tuple[bytes, Sequence[Frame]]:
        batch, start = self.batch, self.items.start - self.first
        stop = start + len(self.items)
        frames = list(self.frames)
        if batch.item_frames:
            for position in range(start, stop):
                frames += batch.item_frames.get(position, ())
        columns = [_cut(column, start, stop) for column in batch.columns]
        whole = self.pace is not None and self.pace.fixed is not None
        seed = self.seed and (*self.seed[:2], self.seed[2] + start)
        return self.head(seed, (self.call, len(self.frames), columns, batch.pickled, whole)), frames

    def complete(self, worker: int, reply: tuple[Any, ...], frames: Sequence[Frame]) -> None:
        outcome = reply[4]
        if type(outcome) is dict:
            self._deliver(lambda: unseal_error(outcome))
        else:
            self._deliver((*outcome, frames))

    def mark_cancelled(self) -> None:
        self.inbox.put(self.items, None)

    def after_cancelling(self) -> None:
        if self.scope is not None:
            self.scope.leave(len(self.items))

    def end(self, cause: Cause | None, detail: Loss | Raised | None) -> None:
        assert cause is not None
        self.settle(None, explain(self, cause, detail))

    def settle(self, value: Any, error: BaseException | None) -> None:
        self._deliver(lambda: error)

    def _deliver(self, outcome: Any) -> None:
        self.inbox.put(self.items, outcome)
        if self.scope is not None:
            self.scope.leave(len(self.items))


def _cut(column: Sequence[Any], start: int, stop: int) -> Any:
    """A range goes as a tuple of its three numbers, and anything else as a list."""
    part = column[start:stop]
    return (part.start, part.stop, part.step) if isinstance(part, range) else part
