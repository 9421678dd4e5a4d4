"""A pool whose clients come and go, and hold things together.

It looks at requests before the pool does, and at notices after, all on the pool's thread.

The pool's own client never closes, which keeps the workers while no other is there. Output that is
for a client who has gone, as from its set-up on a later worker, goes to the oldest present one.
"""

import itertools
import logging
import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from callq.backend import Event
from callq.named.holdings import Holdings
from callq.named.messages import Founding, Hello, Step, Welcome, relabel
from callq.named.state import Index, State
from callq.plugins import make_backend
from callq.pool import Pool
from callq.wire import notices, requests
from callq.wire.messages import BUILD, LOG, WARNING
from callq.wire.notices import Cause, Ended
from callq.wire.requests import Join, Request, SetUp, Submit, Swap

_REVIEW_SECONDS = 1.0  # between looks at what waits to be freed, or could not be saved


class SharedPool(Pool):
    def __init__(self, founding: Founding, state: State) -> None:
        plan = founding.plan
        # This process has no streams to inherit, so each client writes the output to its own.
        output = "discard" if plan.output == "discard" else "prefix"
        limits = plan.variables, plan.max_memory, plan.preload
        super().__init__(make_backend(plan.backend), plan.policy, output, *limits)
        self.ids = itertools.count(1)  # for clients
        self.owner = next(self.ids)
        self._plan, self._project, self._state = plan, founding.project, state
        self._clients: dict[int, Any] = {}  # those present, the oldest first, with their settings
        self._holdings = Holdings()
        self._unfinished: dict[int, SetUp | Swap] = {}
        self._repeaters: dict[int, list[int]] = {}  # other clients that have sent one of those
        self._settings_for: dict[int, Any] = {}  # by the id of a set-up, to be saved with it
        self._seen: set[Hashable] = set()  # as in `Index`
        self._resize: requests.Resize | None = None
        self._saved: list[SetUp] = []
        self._save_at: float | None = None  # even if the set-ups stay as they are
        self._opening = self._open(founding)

    def _open(self, founding: Founding) -> list[Request]:
        """The first requests. Each set-up is the initializer of a client who leaves at once.

        Its resources stay until a client has held them, since one that is idle may still do so.
        """
        opening: list[Any] = [
            Join(self.owner, founding.initializer.settings, None, founding.failure)
        ]
        steps, leaving, last = [founding.initializer], list[requests.Close](), None
        if (saved := self._state.load()) is not None:
            (_, self._seen, resize), steps = saved
            opening += [] if resize is None else self._admit(resize, [])
        for settings, setup, shares in steps:
            if setup is not None:
                if not leaving or settings != last:
                    leaving.append(requests.Close(next(self.ids)))
                client, last = leaving[-1].client, settings
                self._settings_for[setup.task.id] = settings
                opening += [*shares, Join(client, settings, relabel(setup, client))]
                for share in shares:
                    self._holdings.hold(share.id, self.owner)
        self._holdings.let_go_of_all(self.owner)
        return [*opening, *leaving]

    def seconds_until_due(self) -> float | None:
        due = 0.0 if self._opening else super().seconds_until_due()
        if self._holdings.unheld or self._save_at is not None:
            return _REVIEW_SECONDS if due is None else min(due, _REVIEW_SECONDS)
        return due

    def step(self, reported: Iterable[Event], asked: Iterable[Request]) -> list[Any]:
        told: list[Any] = []
        admitted, self._opening = self._opening, []
        for request in asked:
            if type(request) is Submit:
                admitted.append(request)
            else:
                admitted += self._admit(request, told)
        self._pass_on(super().step(reported, admitted), told)
        if self._holdings.unheld and (unwanted := self._holdings.find_unwanted(self._find_used)):
            self._pass_on(super().step((), map(self._freeing, unwanted)), told)
        is_due = self._save_at is not None and self._save_at <= self._clock()
        if is_due or self._scheduler.setups != self._saved:
            self._save()  # before any client hears that its swap has ended
        return told

    # Requests.

    def _admit(self, request: Any, told: list[Any]) -> list[Any]:
        """Returns what the pool should hear of it."""
        client = request.client
        match request:
            case Hello():
                return self._welcome(request, told)
            case SetUp() | Swap():
                return self._admit_setup(request, told)
            case requests.Configure():
                self._clients[client] = request.settings
            case requests.Share():
                self._holdings.hold(request.id, client)
            case requests.Unshare(_, thing) | requests.Release(_, thing):
                self._holdings.let_go(thing, client)
                return []
            case requests.Resize():
                self._resize, self._save_at = request, 0.0
            case requests.Close(failed=True) if not self._plan.policy.prompt:
                return [requests.Leave(client)]  # giving up on workers would end every client
        return [request]

    def _welcome(self, hello: Hello, told: list[Any]) -> list[Any]:
        client, settings, shares = hello
        missing = [id for id in shares if id not in self._holdings]
        size = (self._resize or self._plan.policy).size
        about = self._plan.name, self._project, os.getpid(), size, len(self._clients)
        told.append(Welcome(client, *about, missing))
        if settings is None:
            return []
        self._clients[client] = settings
        for id in set(shares).difference(missing):
            self._holdings.hold(id, client)
        return [Join(client, settings)]

    def _admit_setup(self, request: SetUp | Swap, told: list[Any]) -> list[Any]:
        client, id = request.client, request.task.id
        if isinstance(request, SetUp) and request.task.kind == BUILD:
            self._holdings.hold(request.key, client)
            request = request._replace(replaces=True)
        if id in self._unfinished:  # a fork and its parent have both sent it, in either order
            self._repeaters.setdefault(id, []).append(client)
        elif self._is_repeat(request):
            told.append(Ended(client, id, None))
        elif self._is_in_conflict(request):
            told += [Ended(client, id, Cause.IN_USE), notices.Released(client, id)]
        else:
            self._unfinished[id], self._settings_for[id] = request, self._clients.get(client)
            if isinstance(request, Swap):
                self._seen.add(request.key)
                lingering = {user.key for user in self._users_of(request.key)}
                return [*map(self._freeing, lingering), request]
            if request.task.kind != BUILD:
                self._seen.add(id)
            return [request]
        return []

    def _is_repeat(self, request: SetUp | Swap) -> bool:
        if isinstance(request, Swap):
            return False
        if request.task.kind != BUILD:
            return request.task.id in self._seen
        return False

    def _is_in_conflict(self, request: SetUp | Swap) -> bool:
        """A resource is either used by set-ups or being swapped, and never both."""
        users = self._users_of(request.key) if isinstance(request, Swap) else ()
        if any(isinstance(user, Swap) or user.key not in self._holdings.unheld for user in users):
            return True
        return any(
            isinstance(each, Swap) and each.key in request.task.uses for each in self._live()
        )

    # What is kept.

    def _live(self) -> list[SetUp | Swap]:
        return [*self._scheduler.setups, *self._unfinished.values()]

    def _users_of(self, resource: Hashable) -> Iterator[SetUp | Swap]:
        """Also those that use it through another resource."""
        waiting, found = [resource], {resource}
        for key in waiting:
            for user in (each for each in self._live() if key in each.task.uses):
                yield user
                if user.key not in found:
                    found.add(user.key)
                    waiting.append(user.key)

    def _find_used(self) -> set[Hashable]:
        used: set[Hashable] = set()
        for each in self._live():
            used.update(
                each.task.shared, each.task.uses, [each.key] if isinstance(each, Swap) else ()
            )
        return used

    def _freeing(self, thing: Hashable) -> Request:
        self._holdings.unheld.pop(thing, None)
        self._holdings.reconsider()
        if type(thing) is int:
            return requests.Unshare(self.owner, thing)
        self._seen.discard(thing)
        return requests.Release(self.owner, thing)

    def _save(self) -> None:
        def step_of(setup: SetUp) -> Step:
            shares = [self._shared[id] for id in setup.task.shared if id in self._shared]
            return Step(self._settings_for[setup.task.id], setup, shares)

        self._saved = replay = self._scheduler.setups.copy()
        live = {each.task.id for each in self._live()}
        self._settings_for = {id: each for id, each in self._settings_for.items() if id in live}
        index = Index([setup.task.id for setup in replay], self._seen, self._resize)
        try:
            self._state.save(index, replay, step_of)
            self._save_at = None
        except OSError as error:
            if not self._save_at:
                logging.getLogger("callq").error("the set-ups could not be saved: %s", error)
            self._save_at = self._clock() + 5 * _REVIEW_SECONDS

    # Notices.

    def _pass_on(self, said: list[Any], told: list[Any]) -> None:
        for notice in said:
            if type(notice) is not Ended:
                told.append(self._route(notice))
                continue
            told.append(notice)
            if notice.id in self._unfinished:
                del self._unfinished[notice.id]
                self._holdings.reconsider()
                told += [replace(notice, client=c) for c in self._repeaters.pop(notice.id, ())]

    def _route(self, notice: Any) -> Any:
        is_present, oldest = notice.client in self._clients, next(iter(self._clients), 0)
        match notice:
            case notices.Closed() if is_present:
                del self._clients[notice.client]
                self._holdings.let_go_of_all(notice.client)
            case notices.WorkerChanged():
                return notice._replace(is_first=notice.client == oldest)
            case notices.Output() | notices.Logged() if not is_present:
                return notice._replace(client=oldest)
            case notices.Reported(kind=kind) if not is_present and kind in (LOG, WARNING):
                return notice._replace(client=oldest, id=0)
        return notice
