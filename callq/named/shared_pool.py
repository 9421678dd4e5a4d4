"""A pool whose clients come and go, and hold things together.

`step` filters requests before the base pool gets them, and routes its notices afterwards, all on
the pool's thread.

The pool's own client never closes, which keeps the workers while no other is there. Output that is
for a client who has gone, as from its set-up on a later worker, goes to the oldest present one.

A swap lasts as long as the pool. If its resource is freed, the swap is shelved, and a client that
asks for that resource again gets the swapped version, since the client may only have been idle. The
resources that its factory takes are shelved in their turn, so workers keep none of them meanwhile.

The subclasses are in `recorded_pool.py` (a named queue) and `served_pool.py` (`callq pool`).
"""

import itertools
import os
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from callq.backend import Backend, Event
from callq.named.holdings import Holdings
from callq.named.messages import Hello, KeyChanges, Plan, Step, Welcome, relabel
from callq.named.slow_readers import Readers
from callq.pool import Pool
from callq.wire import notices, requests
from callq.wire.messages import BUILD, LOG, WARNING
from callq.wire.notices import Cause, Ended, Reply
from callq.wire.requests import Join, Request, SetUp, Submit, Swap
from callq.worker.memory import with_memory

_REVIEW_SECONDS = 1.0  # between checks for things to free or save, and for stuck readers


class SharedPool(Pool):
    def __init__(self, backend: Backend, plan: Plan, project: str) -> None:
        # Workers have no client's streams to inherit, so each client writes the output to its own.
        output = "discard" if plan.output == "discard" else "prefix"
        limits = plan.variables, plan.max_memory, plan.preload
        super().__init__(backend, plan.policy, output, *limits)
        self.ids = itertools.count(1)  # for clients
        self.owner = next(self.ids)
        self.clients: dict[int, Any] = {}  # each present client's settings, the oldest client first
        self._plan, self._project = plan, project
        self._holdings, self._readers = Holdings(), Readers()
        self._unfinished: dict[int, SetUp | Swap] = {}
        self._repeaters: dict[int, list[int]] = {}  # by set-up id: other clients that sent it too
        self._settings_for: dict[int, Any] = {}  # by the id of a set-up, to be saved with it
        self._seen: set[Hashable] = set()  # ids of past set-ups, and keys of swapped resources
        self._resize: requests.Resize | None = None
        self._shelved: dict[Hashable, SetUp] = {}  # by resource
        # The set-ups at the last `_note_setups`. None forces another call.
        self._noted: list[SetUp] | None = []
        self._changed_keys: KeyChanges = {}  # in this step
        self._review_at = 0.0
        self._opening: list[Request] = []  # requests that the first step begins with

    def _restoring(self, setups: Sequence[SetUp]) -> list[Request]:
        """Requests that rerun set-ups, each as the initializer of a client that leaves at once."""
        joining, leaving, last = list[Request](), list[requests.Close](), None
        for setup in setups:
            if (settings := self._settings_for[setup.task.id]) != last or not leaving:
                leaving.append(requests.Close(next(self.ids)))
            client, last = leaving[-1].client, settings
            joining.append(Join(client, settings, relabel(setup, client)))
        return [*joining, *leaving]

    def seconds_until_due(self) -> float | None:
        due = 0.0 if self._opening else super().seconds_until_due()
        if self._holdings.unheld or self._needs_review():
            return _REVIEW_SECONDS if due is None else min(due, _REVIEW_SECONDS)
        return due

    def _needs_review(self) -> bool:
        return bool(self._readers.behind)

    def step(self, reported: Iterable[Event], incoming: Iterable[Request]) -> list[Any]:
        outgoing: list[Any] = []
        admitted, self._opening = self._opening, []
        for request in incoming:
            if type(request) is Submit:
                admitted.append(request)
            else:
                admitted += self._admit(request, outgoing)
        self._pass_on(super().step(reported, admitted), outgoing)
        if self._holdings.unheld and (unwanted := self._holdings.find_unwanted(self._find_used)):
            self._pass_on(super().step((), self._freeing(unwanted)), outgoing)
        if self._changed_keys:
            self._note_keys(self._changed_keys, outgoing)
            self._changed_keys = {}
        if self._scheduler.setups != self._noted:
            self._note_setups()  # before any client learns that its swap has ended
        if self._needs_review() and self._clock() >= self._review_at:
            self._review(outgoing)
        return outgoing

    def _review(self, outgoing: list[Any]) -> None:
        self._review_at = self._clock() + _REVIEW_SECONDS / 2
        for client in self._readers.find_stuck(self._clock()):
            if self._scheduler.is_in_the_way(client):
                outgoing.append(self._readers.mute(client))
                self._pass_on(super().step((), [requests.Congested(client, False)]), outgoing)

    # Requests.

    def _admit(self, request: Any, outgoing: list[Any]) -> list[Any]:
        """Returns the requests to pass to the base pool in place of this one."""
        client = request.client
        match request:
            case Hello():
                return self._welcome(request, outgoing)
            case SetUp() | Swap():
                return self._admit_setup(request, outgoing)
            case requests.Configure():
                self.clients[client] = request.settings
            case requests.Congested():
                self._readers.update(request, self._clock())
            case requests.Share():
                self._holdings.hold(request.id, client)
                self._shared[request.id] = request  # now, for a set-up that is saved with it
            case requests.Unshare(_, thing) | requests.Release(_, thing):
                self._holdings.let_go(thing, client)
                return []
            case requests.Resize():
                self._resize, self._noted = request, None
            case requests.Close(failed=True) if not self._plan.policy.prompt:
                return [requests.Leave(client)]  # giving up on workers would end every client
        return [request]

    def _welcome(self, hello: Hello, outgoing: list[Any]) -> list[Any]:
        client, settings, shares, *_ = hello
        missing = [id for id in shares if id not in self._holdings]
        outgoing.append(self._describe(client, missing))
        if settings is None:
            return []
        self.clients[client] = settings
        for id in set(shares).difference(missing):
            self._holdings.hold(id, client)
        return [Join(client, settings)]

    def _describe(self, client: int, missing: list[int]) -> Welcome:
        size = (self._resize or self._plan.policy).size
        others = len(self.clients.keys() - {self.owner})
        return Welcome(client, self._plan.name, self._project, os.getpid(), size, others, missing)

    def _admit_setup(self, request: SetUp | Swap, outgoing: list[Any]) -> list[Any]:
        client, id = request.client, request.task.id
        is_resource = isinstance(request, SetUp) and request.task.kind == BUILD
        if is_resource:
            self._holdings.hold(request.key, client)
            if shelved := self._unshelve(request.key):
                return [*self._restoring(shelved), request]
            if any(each.key == request.key for each in self._live()):
                return [request]
        if id in self._unfinished:  # a fork and its parent have both sent it, in either order
            self._repeaters.setdefault(id, []).append(client)
        elif id in self._seen:
            outgoing.append(Ended(client, id, None))
        elif self._is_in_conflict(request):
            outgoing += [Ended(client, id, Cause.IN_USE), notices.Released(client, id)]
        elif not is_resource and (failure := self._write_ahead(request)):
            outgoing += [
                Ended(client, id, Cause.SETUP_FAILED, failure),
                notices.Released(client, id),
            ]
        else:
            self._unfinished[id], self._settings_for[id] = request, self.clients.get(client)
            if isinstance(request, Swap):
                return [*self._freeing({user.key for user in self._users_of(request.key)}), request]
            self._seen |= set() if is_resource else {id}
            return [request]
        return []

    def _is_in_conflict(self, request: SetUp | Swap) -> bool:
        """A resource is either used by set-ups or being swapped, and never both."""
        users = self._users_of(request.key) if isinstance(request, Swap) else ()
        if any(isinstance(user, Swap) or user.key not in self._holdings.unheld for user in users):
            return True
        return any(type(each) is Swap and each.key in request.task.uses for each in self._live())

    # What is kept.

    def _live(self) -> list[SetUp | Swap]:
        return [*self._scheduler.setups, *self._unfinished.values()]

    def _users_of(self, resource: Hashable) -> Iterator[SetUp | Swap]:
        """The set-ups and swaps that use a resource, directly or through another resource."""
        waiting, found = [resource], {resource}
        for key in waiting:
            for user in (each for each in self._live() if key in each.task.uses):
                yield user
                if user.key not in found:
                    found.add(user.key)
                    waiting.append(user.key)

    def _find_used(self) -> set[Hashable]:
        used: set[Hashable] = {id for each in self._shelved.values() for id in each.task.shared}
        for each in self._live():
            used.update(each.task.shared, each.task.uses, [each.key] if type(each) is Swap else ())
        return used

    def _freeing(self, things: Collection[Hashable]) -> list[Request]:
        freeing: list[Request] = []
        for thing in things:
            self._holdings.forget_unheld(thing)
            if type(thing) is int:
                freeing.append(requests.Unshare(self.owner, thing))
                continue
            freeing.append(requests.Release(self.owner, thing))
            self._holdings.reconsider()
        for setup in (each for each in reversed(self._scheduler.setups) if each.key in things):
            users = (each for each in self._shelved.values() if setup.key in each.task.uses)
            if setup.key in self._seen or any(users):
                self._shelved[setup.key] = setup
        return freeing

    def _unshelve(self, key: Hashable) -> list[SetUp]:
        """A shelved resource, after the shelved ones that it takes. Empty if it is not shelved."""
        if (setup := self._shelved.pop(key, None)) is None:
            return []
        self._adopt(key)
        return [*(each for used in setup.task.uses for each in self._unshelve(used)), setup]

    def _adopt(self, thing: Hashable) -> bool:
        """Keep a thing for as long as a set-up uses it. Returns False if the pool had it."""
        if thing in self._holdings:
            return False
        self._holdings.hold(thing, self.owner)
        self._holdings.let_go(thing, self.owner)
        return True

    def _step_of(self, setup: SetUp | Swap, settings: Any) -> Step:
        shares = [self._shared[id] for id in setup.task.shared if id in self._shared]
        if isinstance(setup, Swap):  # the next process builds it as it would any resource
            setup = SetUp(setup.client, setup.task, setup.key)
        return Step(settings, setup, shares)

    def _write_ahead(self, request: SetUp | Swap) -> Reply | None:
        """Record a set-up or swap before it begins. Returns the failure, if that cannot be done."""
        return None

    def _note_keys(self, changes: KeyChanges, outgoing: list[Any]) -> None:
        """Keep the keys of sessions for the pool's next process."""

    def _note_setups(self) -> None:
        self._noted = self._scheduler.setups
        kept = {each.task.id for each in (*self._live(), *self._shelved.values())}
        self._settings_for = {id: each for id, each in self._settings_for.items() if id in kept}

    # Notices.

    def _pass_on(self, produced: list[Any], outgoing: list[Any]) -> None:
        for notice in produced:
            if type(notice) is not Ended:
                if type(notice) is notices.KeyChanged:
                    self._changed_keys[notice.name] = notice.session
                elif not self._readers.drops(notice := self._route(notice)):
                    outgoing.append(notice)
                continue
            if (request := self._unfinished.pop(notice.id, None)) is not None:
                if type(request) is Swap and notice.cause is None:
                    self._note_swap(request, outgoing)
                self._holdings.reconsider()
                outgoing += [replace(notice, client=c) for c in self._repeaters.pop(notice.id, ())]
            outgoing.append(notice)

    def _note_swap(self, swap: Swap, outgoing: list[Any]) -> None:
        self._seen.add(swap.key)

    def _route(self, notice: Any) -> Any:
        is_present, oldest = notice.client in self.clients, next(iter(self.clients), 0)
        match notice:
            case notices.Closed() if is_present:
                del self.clients[notice.client]
                self._holdings.let_go_of_all(notice.client)
            case notices.Answer(value=notices.Status() as status) if self.backend.local:
                return notice._replace(value=with_memory(status))
            case notices.WorkerChanged():
                return notice._replace(is_first=notice.client == oldest)
            case notices.Output() | notices.Logged() if not is_present:
                return notice._replace(client=oldest)
            case notices.Reported(kind=kind) if not is_present and kind in (LOG, WARNING):
                return notice._replace(client=oldest, id=0)
        return notice
