"""Running a batch, so that one bad item fails alone.

If the function raises, each half of the batch is run again, and so on down to the items that raise
by themselves. Every run unpickles its items afresh, in case an earlier one changed them.
"""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from inspect import iscoroutinefunction
from itertools import islice
from typing import Any

from callq.backend import Frame
from callq.errors import BatchError, SerializationError
from callq.shipping.objects.replies import encode_error, encode_result
from callq.wire.buffers import snapshot
from callq.worker.context import Context
from callq.worker.control import Interrupt
from callq.worker.runner import Result, failure_of

Outcome = tuple[tuple[str, ...] | None, Any, Sequence[Frame]]


class Batch:
    def __init__(
        self,
        items: list[tuple[int, Any, int]],
        frames: Sequence[Frame],
        isolate: bool,
        context: Context,
        load: Callable[[int, Any, Sequence[Frame]], Any],
    ) -> None:
        """Each item is its client, its packed value and how many of the frames are its own."""
        unread = iter(frames)
        self._items = [(client, call, list(islice(unread, n))) for client, call, n in items]
        self._isolate, self._context, self._load = isolate, context, load
        self._outcomes: dict[int, Outcome] = {}

    async def run(self, call: Callable[[list[Any]], Awaitable[Any]]) -> Result:
        """Run the batch. This awaits only if `call` does, so a plain function needs no loop."""
        await self._run(call, range(len(self._items)))
        outcomes = [self._outcomes[position] for position in range(len(self._items))]
        summary = [(failure, outcome, len(frames)) for failure, outcome, frames in outcomes]
        return None, 0, summary, [frame for _, _, frames in outcomes for frame in frames]

    async def _run(
        self, call: Callable[[list[Any]], Awaitable[Any]], wanted: Sequence[int]
    ) -> None:
        if not (values := self._loaded(wanted)):
            return
        positions = list(values)
        try:
            results = await call(list(values.values()))
        except BaseException as error:
            if self._context._is_stopping() or isinstance(error, Interrupt | KeyboardInterrupt):
                raise
            if len(positions) == 1 or not self._isolate:
                self._outcomes.update(dict.fromkeys(positions, _failed(error)))
                return
        else:
            # A later run may write to the memory of these results.
            self._keep(
                positions, results, copy=len(self._outcomes) + len(values) < len(self._items)
            )
            return
        # Outside the handler, or each item's error would have another's as its context.
        del values
        await self._run(call, positions[: len(positions) // 2])
        await self._run(call, positions[len(positions) // 2 :])

    def _loaded(self, positions: Sequence[int]) -> dict[int, Any]:
        values = {}
        for position in positions:
            client, call, frames = self._items[position]
            if self._isolate and len(positions) > 1:
                frames = [snapshot(frame) for frame in frames]
            try:
                values[position] = self._load(client, call, frames)
            except Exception as error:
                self._outcomes[position] = _failed(error)
        return values

    def _keep(self, positions: list[int], results: Any, copy: bool) -> None:
        try:
            results = _as_list(results, len(positions))
        except BatchError as error:
            self._outcomes.update(dict.fromkeys(positions, _failed(error)))
            return
        for position, result in zip(positions, results, strict=True):
            try:
                if isinstance(result, BaseException):
                    self._outcomes[position] = _failed(result)
                else:
                    encoded, frames = encode_result(_without_shared_storage(result))
                    self._outcomes[position] = (
                        None,
                        encoded,
                        [*map(snapshot, frames)] if copy else frames,
                    )
            except SerializationError as error:
                self._outcomes[position] = _failed(error)


def is_async(fn: Any) -> bool:
    return iscoroutinefunction(fn) or iscoroutinefunction(type(fn).__call__)


def drive(batch: Coroutine[Any, Any, Result]) -> Result:
    """Run a batch's coroutine that never waits, without an event loop."""
    try:
        batch.send(None)
    except StopIteration as end:
        result: Result = end.value
        return result
    raise AssertionError("a plain batch waited")


def _failed(error: BaseException) -> Outcome:
    return failure_of(error), encode_error(error), ()


def _as_list(results: Any, count: int) -> list[Any]:
    kind, wanted = type(results), f"a batched function must return a sequence of {count} results"
    ordered = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    # Text has a length too, and a frame has that of its rows but iterates over its columns.
    if not ordered or isinstance(results, str | bytes | Mapping) or hasattr(kind, "columns"):
        raise BatchError(f"{wanted}, one for each item, and not a {kind.__name__}")
    try:
        listed = list(results)
    except TypeError:  # an array with no dimensions
        raise BatchError(f"{wanted}, and not a single {kind.__name__}") from None
    if len(listed) != count:
        raise BatchError(f"{wanted}, one for each item, but returned {len(listed)}")
    return listed


def _without_shared_storage(result: Any) -> Any:
    """Clone a tensor, or a row would be pickled with the storage of all the batch's results."""
    is_tensor = type(result).__module__ == "torch" and type(result).__name__ == "Tensor"
    return result.detach().clone() if is_tensor else result
