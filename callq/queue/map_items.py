"""Capturing a map's items, so that the pool can cut them into chunks without unpickling any."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from callq import shipping
from callq.backend import Frame
from callq.errors import SerializationError
from callq.shipping.handles import Inputs
from callq.wire.messages import LARGE, SCALARS, TEXTS
from callq.wire.requests import Items

if TYPE_CHECKING:
    from callq.shipping.calls import Sender

_CHUNK_BYTES = 1 << 20


def capture(sender: "Sender", columns: list[Sequence[Any]], needs: list[Any]) -> Items | None:
    """Immutable items are kept as they are, and any others as one pickle each.

    None if some item holds a future.
    """
    count, sizes = len(columns[0]), [_plain_size(column) for column in columns]
    frames: dict[int, list[Frame]] = {}
    total = sum(filter(None, sizes))
    if pickled := None in sizes:
        pickles: list[Any] = []
        total, inputs = count, Inputs()
        for position, row in enumerate(zip(*columns, strict=True)):
            try:
                body, large = sender.pack(row, needs, "the item", inputs)
            except SerializationError as error:
                # The worker raises this error when it reaches the item.
                inputs.clear()
                pickles.append(shipping.replies.encode_error(error))
                continue
            if inputs:
                return None
            pickles.append((body, len(large)))
            total += len(body) if isinstance(body, bytes) else 0
            if large:
                frames[position] = large
                total += sum(map(len, large))
        columns = [pickles]
    return Items(count, columns, pickled, frames, most=max(1, _CHUNK_BYTES * count // total))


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
