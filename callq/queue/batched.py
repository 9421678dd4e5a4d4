"""Submitting single items to a function that takes a list. The scheduler forms the batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

from callq.queue.calls import FutureCall
from callq.queue.client import Client
from callq.queue.future import Future
from callq.shipping.calls import Packed
from callq.shipping.changes import digest
from callq.wire import messages
from callq.wire.requests import Batching, Terms

Item = TypeVar("Item")
T = TypeVar("T")


class Submitter(Protocol):
    """The view that the batches are made on."""

    _client: Client
    _terms: Terms

    def _submit_item(self, call: FutureCall, pack: Callable[[], tuple[Packed, Terms]]) -> None: ...


class ItemCall(FutureCall):
    kind = messages.BATCH


class Batched(Generic[Item, T]):
    """A function of a list, to which items are submitted one at a time. See `View.batched`."""

    def __init__(self, view: Submitter, fn: Any, batching: Batching) -> None:
        self._view, self._fn, self._batching = view, fn, batching
        self._last: tuple[Any, Terms] = None, view._terms

    def submit(self, item: Item, /) -> Future[T]:
        """A future for this item's own result. It joins whatever else is waiting."""
        return self._submit(item, refusable=True)

    def map(self, items: Iterable[Item], /) -> Iterator[T]:
        """Submit every item, and return their results in order.

        An item's error is raised in its turn, and the results after it can still be read.
        """
        futures = [self._submit(item, refusable=False) for item in items]
        return map(_next_result, [futures[::-1]] * len(futures))

    def _submit(self, item: Item, refusable: bool) -> Future[T]:
        def pack() -> tuple[Packed, Terms]:
            sender = self._view._client.sender
            function, frames, shared, kept = sender.pack_call(self._fn, (), {})
            # As the argument of a call that is never made, so that it brings the classes it needs.
            value, *rest = sender.pack_call(tuple, (item,), {})
            terms = self._terms_for(function, frames)
            packed: Any = (
                (function, len(frames), value),
                *(
                    [*first, *second]
                    for first, second in zip((frames, shared, kept), rest, strict=True)
                ),
            )
            return packed, terms if refusable else replace(terms, refusable=False)

        call = ItemCall(self._view._client)
        self._view._submit_item(call, pack)
        return call.future

    def _terms_for(self, function: Any, frames: Any) -> Terms:
        """Items share a batch if the function, its globals and the options that matter agree."""
        last, terms = self._last
        if function != last or frames:
            base = self._view._terms
            options = self._batching[1:], base.session, base.timeout
            key = b"".join(map(digest, [messages.encode((function, options)), *frames]))
            terms = replace(base, batching=self._batching._replace(key=key))
            self._last = function, terms
        return terms


def _next_result(unread: list[Future[T]]) -> T:
    try:
        return unread.pop().result()
    except StopIteration as error:  # it would silently cut the results short
        raise RuntimeError("an item of the map raised StopIteration") from error
