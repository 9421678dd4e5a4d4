"""What every way of submitting goes through: packing a call, giving it its seed, and posting it."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from types import FunctionType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from callq import forks
from callq._compat import FINISHED
from callq.errors import SerializationError
from callq.locks import holding
from callq.queue import tracing
from callq.queue.calls import Call, FutureCall, Scope
from callq.queue.client import CLOSED, Client
from callq.queue.failures import without_frames
from callq.shipping import resources
from callq.shipping.handles import Inputs
from callq.wire.messages import SeedSource, derive_seed
from callq.wire.notices import Cause
from callq.wire.requests import Items, Submit, Terms

if TYPE_CHECKING:
    from callq.shipping.calls import Packed


class Seeds:
    """Hands out the positions in one family of streams."""

    def __init__(self, base: int, family: str) -> None:
        self.lock = threading.RLock()  # only callers take it
        self.next: SeedSource = base, family, 0
        _all_seeds.add(self)

    def advance(self, count: int) -> None:
        self.next = *self.next[:2], self.next[2] + count

    def skip(self, count: int) -> int:
        first = derive_seed(*self.next)
        self.advance(count)
        return first


def _free_locks() -> None:
    """Renew the locks in a fork, which may use a named queue that another thread had locked."""
    for seeds in _all_seeds:
        seeds.lock = threading.RLock()


_all_seeds: WeakSet[Seeds] = WeakSet()
forks.on_fork(_free_locks)


class Submitter:
    """The private half of a view: its options, and the path from a call to its request."""

    def __init__(self, parent: "Submitter | Client", terms: Terms) -> None:
        self._terms = terms
        self._parent = parent  # dropping a queue or a session must not end it while views remain
        self._client: Client = parent if isinstance(parent, Client) else parent._client
        self._seeds: Seeds | None = None if isinstance(parent, Client) else parent._seeds
        self._scopes: Sequence[Scope] = ()
        if isinstance(parent, Submitter):
            self._scopes = Scope(), *parent._scopes

    def _run(self, call: FutureCall, fn: Any, args: Any, kwargs: Any) -> None:
        call.name = name_of(fn)
        if self._terms.deadline is not None:
            call.expires = monotonic() + self._terms.deadline
        try:
            packed = self._client.sender.pack_call(fn, args, kwargs)
        except SerializationError as error:
            call.future.seed = self._skip(1)
            call.settle(FINISHED, None, without_frames(error))
            return
        if self._seeds is None:
            self._post(call, packed, self._terms)
        else:
            self._submit(call, packed)

    def _skip(self, count: int) -> int | None:
        """Use up seeds for tasks that could not be pickled. Returns the first of those seeds."""
        self._refuse_if_closed()
        if (seeds := self._seeds) is None:
            return None
        return holding(seeds.lock, seeds.skip, count)

    def _submit(self, call: Call, packed: "Packed", items: Items | None = None) -> None:
        if (seeds := self._seeds) is None:
            self._post(call, packed, self._terms, None, items)
        else:
            holding(seeds.lock, self._post_seeded, call, packed, seeds, items)

    def _post_seeded(self, call: Call, packed: "Packed", seeds: Seeds, items: Items | None) -> None:
        """Post a task with the next seed. A task that is refused does not use up the seed."""
        if isinstance(call, FutureCall):
            call.future.seed = derive_seed(*seeds.next)
        self._post(call, packed, self._terms, seeds.next, items)
        seeds.advance(1 if items is None else items.size)

    def _post(
        self,
        call: Call,
        packed: "Packed",
        terms: Terms,
        seed: SeedSource | None = None,
        items: Items | None = None,
    ) -> None:
        client, trace = self._client, None
        body, frames, shared, call.kept = packed
        call.terms, call.scopes = terms, self._scopes
        if client.dormant or client.interpreter.may_have_changed():
            client.prepare()
        if client.max_pending is not None and terms.refusable and items is None:
            client.refuse_if_stalled_and_full()
        if tracing.MODULE in sys.modules:
            self._refuse_if_closed()
            call.span, trace = tracing.start(call.name)
        request = Submit(
            client.id, call.id, body, frames, shared, terms, call.kind, call.name, monotonic(),
            seed, items, call.expires, trace, call.kept and resources.keys_among(call.kept),
        )  # fmt: skip
        if call.kept and type(inputs := call.kept[-1]) is Inputs:
            self._refuse_if_closed()
            call.kept = call.kept[:-1]
            client.dependents.submit(call, request, inputs, self)
        elif client.dependents.by_session and client.dependents.is_session_blocked(terms):
            client.dependents.submit(call, request, (), self)
        else:
            call.post(request)
        if client.max_pending is not None and isinstance(call, FutureCall) and terms.refusable:
            call.ask(patient=False)
            if call.ended is not None and call.ended.cause is Cause.REFUSED:
                raise client.full()

    def _refuse_if_closed(self) -> None:
        self._client.refuse_a_fork()
        if self._is_closed():
            raise RuntimeError(CLOSED)

    def _is_closed(self) -> bool:
        return self._client.closing or any(scope.closed for scope in self._scopes)


def name_of(fn: Callable[..., Any]) -> str:
    """As `status`, events and spans show it: with its class, but no enclosing function."""
    if type(fn) is FunctionType and "." not in (name := fn.__qualname__):
        return name
    if type(fn) is resources.Handle:
        return resources.name_of(fn)
    if isinstance(fn, partial):
        return name_of(fn.func)
    found = getattr(fn, "__qualname__", None) or getattr(fn, "__name__", None)
    return (found if type(found) is str else type(fn).__qualname__).rpartition("<locals>.")[2]
