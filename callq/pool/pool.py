"""The pool: it owns the scheduler and the backend, and serves any number of clients.

One thread at a time calls `step`, with what the backend reported and what clients requested. The
pool tells the scheduler, carries out its actions on the backend, and returns the notices for the
clients. Nothing else touches the scheduler, so it needs no lock, and no Ctrl-C in a caller's
thread can find it half changed.

The pool sees only ids, bytes and plain values. It holds no future and unpickles nothing, so it
runs none of the user's code: nothing that a client does can delay a timeout, or another client.
It starts no thread either. A mailbox supplies that, and the way to and from the clients.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

from callq import backend as transport
from callq.backend import Backend, Launch, Lost, Printed, Spoke
from callq.pool import environment, stacks
from callq.pool.handle import WorkerHandle, settings_order
from callq.pool.loan import Loan
from callq.pool.source_versions import SourceVersions
from callq.scheduler import Policy, Scheduler, events
from callq.scheduler.events import Action, Event
from callq.scheduler.model import NEVER
from callq.wire import inheritance, messages, notices, requests
from callq.wire.notices import Notice, WorkerExit
from callq.wire.requests import Request, Share, Submit

# Launching many workers must not hold up the results of others for longer than this.
_LAUNCHING_SECONDS = 0.02
# How long a worker gets to show its stack: when asked, and before it is killed.
_STACK_SECONDS, _LAST_STACK_SECONDS = 5.0, 0.5


class Pool:
    def __init__(
        self,
        backend: Backend,
        policy: Policy,
        output: str = "prefix",
        variables: Sequence[Mapping[str, str]] = (),
        max_memory: int | None = None,
        preload: tuple[str, ...] = (),
        clock: Callable[[], float] = monotonic,
    ) -> None:
        """`variables` is the user's environment for each worker, by index."""
        self.backend, self._output, self._variables, self._clock = backend, output, variables, clock
        self._scheduler = Scheduler(policy)
        self._limits, self._preload = (policy.concurrency, max_memory, preload), preload
        self._workers: dict[int, WorkerHandle] = {}  # by identity
        self._unlaunched: dict[int, events.Start] = {}
        self._shared: dict[int, Share] = {}
        self._lent: list[events.Lent] = []  # loans that the scheduler does not know of yet
        self._congested: set[int] = set()  # the clients that cannot show reports fast enough
        # The client that sent the newest settings, and those settings.
        self._settings: tuple[int, Any] = 0, None
        self._generation = 0  # counts restarts and reloads, after which templates are stale
        self._versions = SourceVersions()
        self._stack_queries: dict[WorkerHandle, stacks.StackQuery] = {}
        self._hash_seed = inheritance.new_hash_seed()

    @property
    def is_over(self) -> bool:
        return self._scheduler.is_over

    @property
    def crashes(self) -> int:
        return self._scheduler.crashes

    def is_well_supplied(self) -> bool:
        return self._scheduler.is_well_supplied()

    def count_wanted(self) -> int:
        return self._scheduler.count_wanted()

    def seconds_until_due(self) -> float | None:
        """How long the backend may be polled before `step` is needed anyway."""
        if self._unlaunched:
            return 0.0
        due = self._scheduler.next_alarm
        if self._stack_queries:
            due = min(due, self._clock() + stacks.STEP_SECONDS)
        return None if due == NEVER else min(max(due - self._clock(), 0.0), 86400.0)

    def lend(self) -> Loan | None:
        """Lend an idle worker. End the loan before taking the requests for the next `step`."""
        if (idle := self._scheduler.next_idle_worker()) and (lender := self.backend.lend(idle[0])):
            return Loan(*idle, lender, self.backend.wake)
        return None

    def end_loan(self, loan: Loan) -> None:
        if (request := loan.end()) is not None:
            self._workers[loan.identity].client = request.client
            self._lent = [events.Lent(loan.identity, loan.number, request)]
            if not loan.finish():  # or the worker would wait for ever for the rest of the order
                self.backend.kill(loan.identity)

    def _requests_of(self, identity: int, number: int | None) -> list[Submit]:
        known = self._scheduler.requests_of(identity, number)
        return known or [
            e.request for e in self._lent if e.identity == identity and number in (None, e.number)
        ]

    def step(self, reported: Iterable[transport.Event], asked: Iterable[Request]) -> list[Notice]:
        new_events: list[Event] = [*self._lent]
        outbox: list[Notice] = []
        for event in reported:
            if (worker := self._workers.get(event[0])) is not None:
                self._on_backend_event(worker, event, new_events, outbox)
        for request in asked:
            if type(request) is Submit:
                new_events.append(request)
            else:
                self._on_request(request, new_events, outbox)
        self._lent = []
        self._decide(new_events, outbox)
        if self._unlaunched:
            self._decide(self._launch_some(), outbox)
        if self._stack_queries:
            self._advance_stack_queries(outbox)
        if self._congested:
            self._resume_for_others()
        return outbox

    def recover(self) -> list[Notice]:
        """Rebuild the scheduler, after an exception cut `step` or the backend short anywhere."""
        outbox: list[Notice] = []
        launched = self._workers.keys() - self._unlaunched.keys()
        self._unlaunched.clear()
        self._scheduler = self._scheduler.recovered(launched)
        self._decide([], outbox)
        return outbox

    def close(self) -> None:
        self._shared.clear()
        self.backend.close()

    # From the backend and the clients.

    def _on_backend_event(
        self, worker: WorkerHandle, event: Any, new_events: list[Event], outbox: list[Notice]
    ) -> None:
        before = len(outbox)
        if type(event) is Spoke:
            worker.receive(event.messages, new_events, outbox)
            if worker.sources:
                self._take_sources(worker, outbox)
        elif type(event) is Printed:
            worker.print(event.stream, event.data, outbox)
        elif type(event) is Lost:
            if event.last_started is None and any(e.identity == event[0] for e in self._lent):
                # A caller may have written its task after the backend found the worker dead.
                event = event._replace(last_started=self.backend.revoke(event.identity))
            self._versions.remove(event.identity)
            new_events.append(self._workers.pop(event.identity).on_lost(event, outbox))
            return
        elif type(event) is transport.Joined and worker.generation not in (None, self._generation):
            new_events.append(transport.Leaving(event.identity))
        else:
            if type(event) is transport.Joined:
                worker.pid = event.pid
                self._versions.add(event.identity)
            new_events.append(event)
        if self._congested:
            worker.throttle(
                [notice for notice in outbox[before:] if notice.client in self._congested]
            )

    def _take_sources(self, worker: WorkerHandle, outbox: list[Notice]) -> None:
        found, worker.sources = worker.sources, []
        if not self.backend.local:  # each machine has its own copies of the files
            return
        self._note_sources(found)
        for path in self._versions.find_changed(worker.identity, found)[:1]:
            message = (
                f"worker {worker.index} has loaded {path}, which has changed on disk since other "
                "workers loaded it. Call restart() to give every worker the same code"
            )
            outbox.append(notices.Logged(worker.client, worker.index, logging.WARNING, message))

    def _note_sources(self, found: Iterable[Sequence[str]]) -> None:
        """A hook for a named pool, which records the files that its workers load."""

    def _on_request(self, request: Request, new_events: list[Event], outbox: list[Notice]) -> None:
        match request:
            case Share():
                self._shared[request.id] = request
            case requests.Unshare(client, id):
                self._shared.pop(id, None)
                forget = Submit(client, 0, ("shared", id), kind=messages.FORGET)
                for worker in self._workers.values():
                    if worker.shared.pop(id, None):
                        new_events.append(events.Upkeep(worker.identity, forget))
            case requests.Congested(client, True):
                self._congested.add(client)
            case requests.Congested(client, _):
                self._congested.discard(client)
                for worker in self._workers.values():
                    worker.set_paused(False)
            case requests.GetStack(client, id, index):
                if found := [each for each in self._workers.values() if each.index == index]:
                    self._query_stack(found[0], _STACK_SECONDS).requests.append(request)
                else:
                    outbox.append(notices.Ended(client, id, None))
            case requests.Join() | requests.Configure():
                self._settings = request.client, request.settings
                if isinstance(request, requests.Configure) and request.reloaded:
                    self._generation += 1
                    self._versions.reload(request.reloaded)
                new_events.append(request)
            case requests.Restart():
                self._versions.restart()
                self._generation += 1
                new_events.append(request)
            case requests.Resize():
                self._variables = request.variables
                new_events.append(request)
            case _:
                new_events.append(request)

    # To the backend and the clients.

    def _decide(self, new_events: list[Event], outbox: list[Notice]) -> None:
        """Run the scheduler and carry out its actions, until none of them gives a new event."""
        while True:
            actions = self._scheduler.handle(new_events, self._clock())
            new_events = []
            for action in actions:
                if type(action) is notices.Ended:
                    outbox.append(action)
                elif type(action) is events.Send:
                    self._workers[action.identity].send(action.tasks, self._shared)
                else:
                    self._carry_out(action, new_events, outbox)
            if not new_events:
                return

    def _carry_out(self, action: Action, answers: list[Event], outbox: list[Notice]) -> None:
        backend = self.backend
        match action:
            case events.Revoke(identity):
                answers.append(events.Revoked(identity, backend.revoke(identity)))
            case events.Recall(identity):
                backend.recall(identity)
            case events.Probe(identity, last_sent):
                answers.append(events.Probed(identity, backend.last_started(identity, last_sent)))
            case events.Interrupt(identity, number):
                if worker := self._workers.get(identity):
                    worker.interrupt(number)
            case events.Allow(identity, number, items):
                backend.signal(identity, messages.SIGNAL.pack(messages.ALLOW, number, items))
            case events.Stop(identity, number):
                backend.send(identity, [(number, messages.encode_bare(messages.STOP), ())])
            case events.Start(identity, index, _):
                shown, requested = self._output != "discard", self._requests_of
                self._workers[identity] = WorkerHandle(
                    identity, index, self._limits, backend, shown, requested, self._settings[0]
                )
                self._unlaunched[identity] = action
            case events.Kill(identity, _, _) if self._unlaunched.pop(identity, None):
                answers.append(self._never_launched(identity, "it was no longer wanted"))
            case events.Kill(identity, _, True) if (
                worker := self._workers.get(identity)
            ) and worker.is_traceable:
                self._query_stack(worker, _LAST_STACK_SECONDS).kills = True
            case events.Kill(identity, gently, _):
                backend.kill(identity, gently)
            case events.Send():
                raise AssertionError("handled on the fast path")
            case _:
                outbox.append(action)

    def _query_stack(self, worker: WorkerHandle, seconds: float) -> stacks.StackQuery:
        deadline = self._clock() + seconds
        if (query := self._stack_queries.get(worker)) is None:
            query = self._stack_queries[worker] = stacks.StackQuery(worker, self.backend, deadline)
        query.deadline = min(query.deadline, deadline)
        return query

    def _advance_stack_queries(self, outbox: list[Notice]) -> None:
        for worker, query in list(self._stack_queries.items()):
            if worker.identity not in self._workers or query.advance(self._clock()):
                del self._stack_queries[worker]
                reply = notices.Reply(worker.identity, worker.index, 0, 0.0, None, 0, worker.stack)
                outbox += [
                    notices.Ended(each.client, each.id, None, reply) for each in query.requests
                ]
                if query.kills:
                    self.backend.kill(worker.identity)

    def _resume_for_others(self) -> None:
        """One client's blocked output must not hold up another's task."""
        for worker in self._workers.values():
            if worker.paused and (tasks := self._requests_of(worker.identity, None)):
                worker.set_paused(tasks[0].client in self._congested)

    def _launch_some(self) -> list[Event]:
        failures: list[Event] = []
        until = self._clock() + _LAUNCHING_SECONDS
        while self._unlaunched and self._clock() < until:
            identity, index, size = self._unlaunched.pop(next(iter(self._unlaunched)))
            try:
                self._launch(identity, index, size)
            except Exception as error:
                failures.append(self._never_launched(identity, error))
        return failures

    def _launch(self, identity: int, index: int, size: int) -> None:
        chosen = self._variables_of(index)
        variables = environment.for_worker(self.backend, chosen, size, self._hash_seed)
        launch = Launch(identity, index, variables, self._output != "inherit", size)
        if self._preload or not self.backend.local:  # `callq worker` has a --preload too
            self._workers[identity].generation = self._generation
            settings = settings_order(*self._settings, index)
            launch = launch._replace(
                preload=self._preload, settings=settings, generation=self._generation
            )
        self.backend.launch(launch)

    def _variables_of(self, index: int) -> Mapping[str, str]:
        return self._variables[index] if index < len(self._variables) else {}

    def _never_launched(self, identity: int, why: object) -> WorkerExit:
        index = self._workers.pop(identity).index
        return WorkerExit(identity, index, reason=f"could not be launched: {why}")
