"""A pool whose clients come and go, and hold things together.

It looks at requests before the pool does, and at notices after, all on the pool's thread.

Clients that make the same call have one resource, and a fork has its parent's shared objects. Each
is freed once no client holds it and no set-up uses it. A resource waits a little longer, for the
web process that is about to replace the last one.

The pool's own client never closes, which keeps the workers while no other is there. Output that is
for a client who has gone, as from its set-up on a later worker, goes to the oldest present one.
"""

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from callq.backend import Backend, Event
from callq.named.messages import Hello, Plan, Step, Welcome, relabel
from callq.named.state import State
from callq.pool import Pool
from callq.wire import notices, requests
from callq.wire.messages import BUILD, LOG, WARNING
from callq.wire.notices import Cause, Ended, Reply
from callq.wire.requests import Join, Request, SetUp, Submit, Swap

LINGER_SECONDS = 5.0


class SharedPool(Pool):
    def __init__(
        self,
        backend: Backend,
        state: State,
        plan: Plan,
        project: str,
        first: Step,
        failure: Reply | None,
    ) -> None:
        # This process has no streams to inherit, so each client writes the output to its own.
        output = "discard" if plan.output == "discard" else "prefix"
        super().__init__(
            backend, plan.policy, output, plan.variables, plan.max_memory, plan.preload
        )
        self.ids = itertools.count(1)  # for clients
        self.owner = next(self.ids)
        self._state, self._about, self._size = (
            state,
            (plan.name, project, os.getpid()),
            plan.policy.size,
        )
        self._clients: dict[int, Any] = {}  # those present, the oldest first, with their settings
        self._holders: defaultdict[Hashable, set[int]] = defaultdict(set)  # of shares and resources
        self._unheld: dict[Hashable, float] = {}  # when each may be freed
        self._unfinished: dict[int, SetUp | Swap] = {}
        self._settings_for: dict[int, Any] = {}  # by the id of a set-up, until it is saved
        self._saved: list[SetUp] = []
        self._has_changed = False
        self._seen: set[Hashable] = set()  # set-ups' ids, and the resources that were ever swapped
        self._resize: requests.Resize | None = None
        self._opening: list[Any] = [Join(self.owner, first.settings, None, failure)]
        self._resume(first)

    def _resume(self, first: Step) -> None:
        """Each set-up comes as the initializer of a client who leaves at once."""
        steps, client, last = [first], 0, None
        if (saved := self._state.load()) is not None:
            (_, self._seen, resize), steps = saved
            self._opening += [] if resize is None else self._admit(resize, [])
        leaving = []
        for settings, setup, shares in steps:
            if setup is not None:
                if settings != last:
                    client, last = next(self.ids), settings
                    leaving.append(requests.Close(client))
                self._settings_for[setup.task.id] = settings
                self._opening += [*shares, Join(client, settings, relabel(setup, client))]
                held = [each.id for each in shares] + [setup.key] * (setup.task.kind == BUILD)
                self._unheld |= dict.fromkeys(held, self._clock() + LINGER_SECONDS)
        self._opening += leaving

    def seconds_until_due(self) -> float | None:
        due = 0.0 if self._opening else super().seconds_until_due()
        if self._unheld:  # something that is in use by a set-up is looked at again now and then
            return min(1.0, 1.0 if due is None else due)
        return due

    def step(self, reported: Iterable[Event], asked: Iterable[Request]) -> list[Any]:
        told: list[Any] = []
        admitted, self._opening = self._opening, []
        for request in asked:
            if type(request) is Submit:
                admitted.append(request)
            else:
                admitted += self._admit(request, told)
        for notice in super().step(reported, admitted):
            if type(notice) is not Ended:
                told.append(self._route(notice))
            else:
                told.append(notice)
                if self._unfinished:
                    self._unfinished.pop(notice.id, None)
        if self._unheld and (freed := self._free()):
            told += super().step((), freed)
        if self._has_changed or self._scheduler.replay != self._saved:
            self._save()  # before any client hears that its swap has ended
        return told

    # Requests.

    def _admit(self, request: Any, told: list[Any]) -> list[Any]:
        client = request.client
        match request:
            case Hello(_, settings, shares):
                missing = [
                    id for id in shares if id not in self._shared and not self._holders.get(id)
                ]
                told.append(Welcome(client, *self._about, self._size, len(self._clients), missing))
                if settings is None:
                    return []
                self._clients[client] = settings
                for id in set(shares).difference(missing):
                    self._hold(id, client)
                return [Join(client, settings)]
            case requests.Configure():
                self._clients[client] = request.settings
            case requests.Share():
                self._hold(request.id, client)
            case requests.Unshare():
                self._let_go(request.id, client)
                return []
            case requests.Release():
                self._let_go(request.key, client)
                return []
            case requests.Resize():
                self._resize, self._size, self._has_changed = request, request.size, True
            case SetUp() | Swap():
                return self._admit_setup(request, told)
        return [request]

    def _admit_setup(self, request: SetUp | Swap, told: list[Any]) -> list[Any]:
        client, id, key, live = request.client, request.task.id, request.key, self._live()
        cause = None
        if isinstance(request, Swap):
            is_admitted = not any(key in each.uses for each in live)
            cause = Cause.IN_USE
            self._seen.add(key)
        elif request.task.kind == BUILD:
            self._hold(key, client)
            # One that has never worked is tried again, since a restart is how users ask for that.
            is_coming = any(each.key == key for each in self._unfinished.values())
            retries = (
                self._scheduler.has_only_failed(key) and not is_coming and key not in self._seen
            )
            is_admitted = retries or not any(each.key == key for each in live)
            request = request._replace(replaces=True)
        else:
            is_admitted = id not in self._seen  # a fork repeats its parent's
            self._seen.add(id)
        swapping = {each.key for each in self._unfinished.values() if isinstance(each, Swap)}
        if is_admitted and not swapping.isdisjoint(request.uses):
            is_admitted, cause = False, Cause.IN_USE
        if not is_admitted:
            told += [Ended(client, id, cause), *[notices.Released(client, id)] * bool(cause)]
            return []
        self._unfinished[id], self._settings_for[id] = request, self._clients.get(client)
        return [request]

    # What is held.

    def _live(self) -> list[SetUp | Swap]:
        return [*self._scheduler.replay, *self._unfinished.values()]

    def _hold(self, thing: Hashable, client: int) -> None:
        self._holders[thing].add(client)
        self._unheld.pop(thing, None)

    def _let_go(self, thing: Hashable, client: int) -> None:
        if client in (holders := self._holders.get(thing, set())):
            holders.remove(client)
            if not holders:
                del self._holders[thing]
                self._unheld[thing] = self._clock() + (0 if type(thing) is int else LINGER_SECONDS)

    def _free(self) -> list[Request]:
        now, freed = self._clock(), []
        if not (due := [thing for thing, when in self._unheld.items() if when <= now]):
            return []
        used: set[Hashable] = set()
        for each in self._live():
            used.update(each.task.shared, each.uses, [each.key] * isinstance(each, Swap))
        for thing in due:
            if thing in used:
                self._unheld[thing] = now + LINGER_SECONDS
            else:
                del self._unheld[thing]
                kind: Any = requests.Unshare if type(thing) is int else requests.Release
                freed.append(kind(self.owner, thing))
        return freed

    def _save(self) -> None:
        def step_of(setup: SetUp) -> Step:
            shares = [self._shared[id] for id in setup.task.shared if id in self._shared]
            return Step(self._settings_for[setup.task.id], setup, shares)

        self._saved, self._has_changed = self._scheduler.replay.copy(), False
        live = {each.task.id for each in self._live()}
        self._settings_for = {id: each for id, each in self._settings_for.items() if id in live}
        try:
            self._state.save(self._saved, step_of, self._seen, self._resize)
        except OSError:
            logging.getLogger("callq").exception("the pool's set-ups could not be saved")

    # Notices.

    def _route(self, notice: Any) -> Any:
        client, oldest = notice.client, next(iter(self._clients), 0)
        match notice:
            case notices.Closed() if client in self._clients:
                del self._clients[client]
                for thing in list(self._holders):
                    self._let_go(thing, client)
            case notices.WorkerChanged():
                return notice._replace(is_first=client == oldest)
            case notices.Output() | notices.StartFailed() if client not in self._clients:
                return notice._replace(client=oldest)
            case notices.Reported() if client not in self._clients and notice.kind in (
                LOG,
                WARNING,
            ):
                return notice._replace(client=oldest, id=0)
        return notice
