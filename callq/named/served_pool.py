"""The pool of `callq pool`. Its own client is the queue that the file made.

That client decides all that workers start from: the folder, the environment and the modules. Of
another client's settings, only its script and its logging count.

Nothing is written to disk. Each client is told of every resource's last swap, and tells the next
pool. The latest swap that any client replays is built in place of the file's version, and the tasks
that use the resource wait for it. The ids of dropped set-ups go the same way, so none comes back.
"""

import logging
import os
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from callq.backend import Backend, Event
from callq.errors import WorkerStartError
from callq.named.messages import (
    About,
    Back,
    Dropped,
    Hello,
    Imported,
    KeyChanges,
    Plan,
    Silent,
    Step,
    Swapped,
    Welcome,
)
from callq.named.session_keys import KeysInClients
from callq.named.shared_pool import SharedPool
from callq.pool.handle import WorkerHandle
from callq.shipping import sources
from callq.shipping.importable import is_own
from callq.shipping.objects.fingerprints import digest
from callq.shipping.resources import IN_USE
from callq.shipping.sources import Source
from callq.wire import notices, requests
from callq.wire.messages import BUILD
from callq.wire.requests import Request, SetUp, Submit, Swap

_CLIENTS_OWN = "script", "levels", "log_hook"


class ServedPool(SharedPool):
    # Only then does silence mean that a client is stopped. Over TCP the link may just be slow, and
    # a stopped client is dropped when its heartbeats cease.
    has_local_clients = False

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        seed: int | None,
        env: Callable[[int], Mapping[str, str]],
    ) -> None:
        """`env` gives the variables of any worker, since a client may resize the pool."""
        super().__init__(backend, plan, os.getcwd())
        self.grace, self._seed, self._env = plan.policy.grace, seed, cache(env)
        self._owners_settings: dict[str, Any] = {}
        self._swaps: dict[Hashable, Swapped] = {}  # by resource, the oldest first
        self._dropped: set[int] = set()
        self._modules: dict[str, Source] = {}  # the user's modules, as workers last loaded them
        self._keys = KeysInClients()
        self._is_draining = False

    def introduce(self, name: str) -> None:
        self._plan = self._plan._replace(name=name)

    def _variables_of(self, index: int) -> Mapping[str, str]:
        """`sources.VARIABLE` makes a worker report its modules by their contents."""
        given = self._variables[index] if index < len(self._variables) else self._env(index)
        return {**given, sources.VARIABLE: "callq pool"}

    def step(self, reported: Iterable[Event], incoming: Iterable[Request]) -> list[Any]:
        if not self._is_draining:
            return super().step(reported, incoming)
        error = WorkerStartError(f"the pool {self._plan.name!r} is stopping, and takes no new task")
        admitted, refused = [], []
        for request in incoming:
            if type(task := getattr(request, "task", request)) is Submit:
                refused.append(notices.Aborted(task.client, [task.id], error))
            else:
                admitted.append(request)
        return [*refused, *super().step(reported, admitted)]

    # Requests.

    def _admit(self, request: Any, outgoing: list[Any]) -> list[Any]:
        if request.client == self.owner:
            return self._admit_owners(request, outgoing)
        match request:
            case Swapped():
                return self._restore(request, outgoing)
            case Dropped():
                self._drop(request.ids, outgoing)
                return []
            case Silent(client):
                self._keys.unfollow(client)  # or the changes would pile up without limit
                # Its unread streams must not keep the workers from the others.
                if self.has_local_clients and self._scheduler.is_in_the_way(client):
                    return [requests.Hurry(client, self._scheduler.tasks_of(client))]
                return []
            case Back(client):
                if client in self.clients:
                    self._keys.follow(client, outgoing)
                return []
            case Hello() if request.settings is not None:
                request = request._replace(settings=self._settings_from(request.settings))
            case requests.Configure(client, settings):  # its reloaded modules are left out
                request = requests.Configure(client, self._settings_from(settings))
            case requests.Resize():
                request = request._replace(variables=self._variables)
        return super()._admit(request, outgoing)

    def _settings_from(self, settings: dict[str, Any]) -> dict[str, Any]:
        return self._owners_settings | {name: settings[name] for name in _CLIENTS_OWN}

    def _admit_owners(self, request: Any, outgoing: list[Any]) -> list[Any]:
        match request:
            case requests.Join() | requests.Configure():
                self.clients[self.owner] = self._owners_settings = request.settings
                return [request]
            case requests.Release():  # the file's resources stay, even with no variable
                return []
            case requests.Close(failed=is_late):  # once late, unread streams are stopped
                self._is_draining = True
                closing = [requests.Close(client) for client in self.clients]
                late = [requests.Hurry(c, self._scheduler.tasks_of(c)) for c in self.clients]
                return [request, *closing, *(late if is_late else ())]
        return super()._admit(request, outgoing)

    def _welcome(self, hello: Hello, outgoing: list[Any]) -> list[Any]:
        admitted = super()._welcome(hello, outgoing)
        if not admitted:  # an observer
            return []
        admitted.append(self._keys.find_lost(hello.client, hello.keys))
        self._keys.follow(hello.client, outgoing)
        outgoing += [each._replace(client=hello.client) for each in self._swaps.values()]
        if self._dropped:
            outgoing.append(Dropped(hello.client, list(self._dropped)))
        if self._modules:
            outgoing.append(Imported(hello.client, [*self._modules.values()]))
        if self._is_draining:
            admitted.append(requests.Close(hello.client))
        return admitted

    def _describe(self, client: int, missing: list[int]) -> Welcome:
        policy, output = self._plan.policy, self._plan.output
        about = About(policy.most_pending, output, self._seed, policy.can_interrupt, self._clock())
        return super()._describe(client, missing)._replace(about=about)

    def _admit_setup(self, request: SetUp | Swap, outgoing: list[Any]) -> list[Any]:
        is_resource = type(request) is SetUp and request.task.kind == BUILD
        if is_resource and request.key not in self._holdings:
            self._holdings.give_up_spares()
        return super()._admit_setup(request, outgoing)

    # What clients keep for the next pool.

    def _tell_clients(self, notice: Swapped | Dropped, outgoing: list[Any]) -> None:
        outgoing += [notice._replace(client=each) for each in self.clients if each != self.owner]

    def _drop(self, ids: Iterable[int], outgoing: list[Any]) -> None:
        if new := set(ids) - self._dropped:
            self._dropped |= new
            self._seen |= new
            self._tell_clients(Dropped(0, list(new)), outgoing)

    def _note_swap(self, swap: Swap, outgoing: list[Any]) -> None:
        """The wall clock orders swaps across restarts, since a new pool may not know the last."""
        super()._note_swap(swap, outgoing)
        last = self._swaps.get(swap.key)
        serial = max(time.time_ns(), last.serial + 1 if last else 0)
        steps = [self._step_of(swap, self._settings_for[swap.task.id])]
        wanted = set(swap.task.uses)
        for setup in reversed(self._scheduler.setups):
            if setup.task.kind == BUILD and setup.key in wanted:
                steps.insert(0, self._step_of(setup, self._settings_for[setup.task.id]))
                wanted.update(setup.task.uses)
        self._publish(swap.key, Swapped(0, serial, steps[-1], steps[:-1]), outgoing)

    def _publish(self, key: Hashable, swapped: Swapped, outgoing: list[Any]) -> None:
        self._swaps.pop(key, None)
        self._swaps[key] = swapped
        self._tell_clients(swapped, outgoing)

    def _restore(self, swapped: Swapped, outgoing: list[Any]) -> list[Any]:
        setup = swapped.step.setup
        assert setup is not None
        last = self._swaps.get(key := setup.key)
        if last and last.serial >= swapped.serial:
            return []
        if any(type(each) is Swap and each.key == key for each in self._live()):
            return []  # the swap under way is newer
        users = {each.task.id: each for each in self._users_of(key)}
        if any(type(each) is Swap or each.task.kind != BUILD for each in users.values()):
            message = f"the last swap of {setup.task.name} is not restored: the resource {IN_USE}"
            told = {self.owner, swapped.client}
            outgoing += [notices.Logged(client, 0, logging.ERROR, message) for client in told]
            return []
        self._publish(key, swapped, outgoing)
        self._seen.add(key)
        self._holdings.reconsider()  # what an older swap took may now be unused
        for step in swapped.needs:
            needed = step.setup and step.setup.key
            if needed not in self._shelved and needed not in self._holdings:
                self._shelve(step)
        self._shelve(swapped.step)
        if key not in self._holdings:
            return []
        # What was built on the other version is built again, in the same order.
        again = [self._renewed(each) for each in self._live() if users.pop(each.task.id, None)]
        releases = [requests.Release(self.owner, each.key) for each in (setup, *again)]
        return [*releases, *self._restoring([*self._unshelve(key), *again])]

    def _shelve(self, step: Step) -> None:
        assert step.setup is not None
        self._shelved[step.setup.key] = step.setup
        self._settings_for[step.setup.task.id] = self._settings_from(step.settings)
        self._shared |= {share.id: share for share in step.shares if self._adopt(share.id)}

    def _renewed(self, build: SetUp | Swap) -> SetUp:
        """The resource's latest build under a new id, so that no reply to the old one counts."""
        id, task = next(self.ids), build.task
        self._settings_for[id] = self._settings_for[task.id]
        # Its own swap may have been restored in this very step, and not be live yet.
        if (swapped := self._swaps.get(build.key)) and swapped.step.setup:
            task = swapped.step.setup.task
            self._settings_for[id] = self._settings_from(swapped.step.settings)
        task = replace(task, id=id, call=(build.key, id, task.call[2]))
        return SetUp(build.client, task, build.key)

    # Notices.

    def _note_keys(self, changes: KeyChanges, outgoing: list[Any]) -> None:
        self._keys.publish(changes, outgoing)

    def _take_sources(self, worker: WorkerHandle, outgoing: list[Any]) -> None:
        shipped = self._owners_settings["shipped"]
        new = []
        for name, path, stamp in (each for each in worker.sources if is_own(each[1])):
            stamp = digest(shipped[name][1]).hex() if name in shipped else stamp
            if self._modules.get(name) != (found := Source(name, path, stamp)):
                self._modules[name] = found
                new.append(found)
        outgoing += [Imported(client, new) for client in self.clients if new]
        super()._take_sources(worker, outgoing)

    def _pass_on(self, produced: list[Any], outgoing: list[Any]) -> None:
        for notice in produced:
            # `_seen` has no ids of builds, which a client that holds the resource must replay.
            if type(notice) is notices.Released and notice.id in self._seen:
                self._drop([notice.id], outgoing)
        super()._pass_on(produced, outgoing)

    def _route(self, notice: Any) -> Any:
        routed = super()._route(notice)
        if type(notice) is notices.Closed:
            self._holdings.keep_as_spares(notice.client)
            self._keys.unfollow(notice.client)
        return routed
