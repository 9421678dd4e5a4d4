"""Running a chunk of a map's items.

Each item gets its own copy of the callable, as it would from `submit`, unless the caller chose the
chunks. Loading one for each is skipped where no item could tell the difference.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import Context, copy_context
from functools import partial
from itertools import count, islice
from time import perf_counter
from types import CoroutineType
from typing import Any

from callq.backend import Frame
from callq.errors import ResourceError
from callq.shipping.objects import copies
from callq.shipping.objects.pickling import load
from callq.shipping.objects.replies import decode_error, encode_result, unloadable
from callq.shipping.settings import worker_options
from callq.wire.buffers import snapshot
from callq.wire.messages import SCALARS, SeedSource
from callq.worker.control import Interrupt
from callq.worker.runner import Result, Runner

_BUDGET_SECONDS = 0.01  # after this, the rest of the chunk goes back to be shared out


def run(
    worker: Runner, call: Any, frames: Sequence[Frame], seed: SeedSource | None, timed: bool
) -> Result:
    """The outcome is the items' encoded results, and whether all of them are plain."""
    function, own_frames, columns, pickled, whole = call
    columns = [range(*column) if type(column) is tuple else column for column in columns]
    if whole or len(columns[0]) == 1:
        fn, _, _ = worker.load(function, frames[:own_frames], timed)
    else:
        fn = _for_each_item(worker, function, frames[:own_frames], timed)
    worker.seed(None)
    if pickled:
        fn = _unpickling(fn, iter(frames[own_frames:]))
    if seed is not None:
        fn = _seeding(fn, worker, seed)
    chunk = _Chunk(worker, float("inf") if whole else perf_counter() + _BUDGET_SECONDS)
    if len(columns) > 1:
        fn, columns = partial(_spread, fn), [zip(*columns, strict=True)]
    items = iter(columns[0])
    while True:
        try:
            worker.control.call(chunk.run, (fn, items), {})
            break
        except BaseException as error:
            if isinstance(error, Interrupt) or worker.control.requested == worker.control.current:
                raise
            chunk.failure, _, encoded, _ = worker.failure(error)
            chunk.results.append(encoded)
            chunk.plain = False
            if perf_counter() > chunk.deadline:
                break
    return chunk.failure, len(chunk.results), (chunk.results, chunk.plain), chunk.frames


class _Chunk:
    plain = True
    failure: tuple[str, ...] | None = None

    def __init__(self, worker: Runner, deadline: float) -> None:
        self.deadline = deadline
        self.results: list[Any] = []
        self.frames: list[Frame] = []
        self._worker = worker

    def run(self, fn: Callable[..., Any], items: Iterable[Any]) -> None:
        keep, deadline, settings = self.results.append, self.deadline, worker_options.here
        for item in items:
            if not settings.is_settled:  # an item has imported a library
                settings.settle()
            value = (variables := copy_context()).run(fn, item)
            if type(value) in SCALARS:
                keep(value)
            else:
                self._keep_encoded(value, variables)
                deadline = self.deadline
            if perf_counter() > deadline:
                return

    def _keep_encoded(self, value: Any, variables: Context) -> None:
        if type(value) is CoroutineType:
            value = self._worker.event_loop().run(value, variables)
        encoded, frames = encode_result(value)
        self.results.append(encoded)
        if type(encoded) is list:
            self.plain = False
        if frames and self.deadline == float("inf"):
            self.frames += map(snapshot, frames)  # the next item may write to the same memory
        elif frames:
            self.frames += frames
            self.deadline = 0.0  # end the chunk, since the next item could write to these frames


def _for_each_item(worker: Runner, call: Any, frames: Sequence[Frame], timed: bool) -> Any:
    def copy(timed: bool = False) -> Any:
        return worker.load(call, [*map(snapshot, frames)], timed)[0]  # arrays lie in the frames

    first, second = copy(timed), copy()
    if (is_unchanged := copies.watch(first, second)) is copies.never_changes:
        return first
    unused = [second] if is_unchanged else [first, second]

    def call_a_copy(*args: Any) -> Any:
        if is_unchanged and is_unchanged():
            return first(*args)
        return (unused.pop() if unused else copy())(*args)

    return call_a_copy


def _spread(fn: Callable[..., Any], row: tuple[Any, ...]) -> Any:
    return fn(*row)


def _unpickling(fn: Callable[..., Any], frames: Iterator[Frame]) -> Callable[..., Any]:
    """Each item has a pickle of its own, so that it neither shares objects nor spreads faults."""

    def call(item: Any) -> Any:
        if type(item) is dict:
            raise decode_error(item)  # it could not be pickled
        own = list(islice(frames, item[1]))
        try:
            args = load(item[0], own)
        except ResourceError:
            raise
        except Exception as error:
            raise unloadable("the item", error) from error
        return fn(*args)

    return call


def _seeding(fn: Callable[..., Any], worker: Runner, first: SeedSource) -> Callable[..., Any]:
    base, family, start = first
    positions = count(start)

    def call(*args: Any) -> Any:
        worker.seed((base, family, next(positions)))
        return fn(*args)

    return call
