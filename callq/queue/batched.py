"""Submitting single items to a function that takes a list. The scheduler forms the batches."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from time import monotonic
from typing import Any, Generic, TypeVar

from callq import shipping
from callq._compat import FINISHED
from callq.errors import SerializationError
from callq.queue.calls import FutureCall
from callq.queue.failures import without_frames
from callq.queue.future import Future
from callq.queue.submitter import Submitter, name_of
from callq.wire import messages
from callq.wire.requests import Batching, Terms

Item = TypeVar("Item")
T = TypeVar("T")


class ItemCall(FutureCall):
    kind = messages.BATCH


class Batched(Generic[Item, T]):
    """A function of a list, to which items are submitted one at a time. See `View.batched`."""

    def __init__(self, view: Submitter, fn: Any, batching: Batching) -> None:
        self._view, self._fn, self._batching, self._name = view, fn, batching, name_of(fn)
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
        view, sender = self._view, self._view._client.sender
        call = ItemCall(view._client)
        call.name, call.expires = (
            self._name,
            view._terms.deadline and monotonic() + view._terms.deadline,
        )
        try:
            function, frames, shared, kept = sender.pack_call(self._fn, (), {}, takes_futures=False)
            # Pack the item as an argument of a dummy call, so that its classes travel with it.
            value, own_frames, own_shared, own_kept = sender.pack_call(tuple, (item,), {})
        except SerializationError as error:
            view._refuse_if_closed()
            call.settle(FINISHED, None, without_frames(error))
            return call.future
        terms, body = self._terms_for(function, frames), (function, len(frames), value)
        packed = body, [*frames, *own_frames], [*shared, *own_shared], [*kept, *own_kept]
        view._post(call, packed, terms if refusable else replace(terms, refusable=False))
        return call.future

    def _terms_for(self, function: Any, frames: Any) -> Terms:
        """Items share a batch if the function, its globals and the options that matter agree."""
        last, terms = self._last
        if function != last or frames:
            base = self._view._terms
            options = self._batching[1:], base.session, base.timeout, base.affinity
            key = b"".join(
                map(shipping.fingerprints.digest, [messages.encode((function, options)), *frames])
            )
            terms = replace(base, batching=self._batching._replace(key=key))
            self._last = function, terms
        return terms


def _next_result(unread: list[Future[T]]) -> T:
    try:
        return unread.pop().result()
    except StopIteration as error:  # it would silently cut the results short
        raise RuntimeError("an item of the map raised StopIteration") from error
