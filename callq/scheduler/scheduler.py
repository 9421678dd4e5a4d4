"""The scheduler: events go in, actions come out.

`Scheduler.handle` is the only way in. It is given a list of events and the time, and does three
things in order:

1. Each event updates the records, through the one handler that the table below names for its type.
2. Alarms that are due go off, and the parts decide what follows from the new state.
3. Questions are answered, so that an answer reflects everything that was asked before it.

It returns what should now happen. It does none of that itself, and reads no clock, so the same
events always give the same actions. That is what lets a test drive it through thousands of orders
of events, and what lets a pool run it in any thread or process.

Some decisions need a fact that only the backend has: which of the tasks sent to a worker have
started. The scheduler then returns `Revoke` or `Probe`, and waits for the answer in the next call.
For a distant worker it returns `Recall`, and carries on until that answer comes as an event.

`model.py` has the records of tasks and workers, and the table of the states that each may pass
through. Each part uses only those listed before it:

    Timers      the time and the alarms
    Stages      the waiting tasks, and the set-ups between them
    Tasks       every unfinished task, and the one way for it to end
    Roster      the workers
    Absence     the log of a queue with tasks and no worker
    Affinities  which worker last had each key
    Matching    which task or resource is next for a worker
    Dispatcher  which worker holds which task
    Builds      resources, and factories that fail
    Rollout     swaps, restarts and recycling, one worker at a time
    Sigterms    workers that are sent SIGTERM
    Lifecycle   clients, launching, settling set-ups, readiness and closing
    Sessions    where each one's state is, and when it is freed or lost
    Relocation  tasks that wait for a worker that may never come
    Outcomes    what follows from a reply or a lost worker
    Admission   taking tasks in, and withdrawing them
    Questions   what clients ask
"""

from collections.abc import Callable, Iterable
from typing import Any

from callq.backend import Joined, Leaving, Recalled
from callq.scheduler import events
from callq.scheduler.absence import Absence
from callq.scheduler.admission import Admission
from callq.scheduler.builds import Builds
from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.events import Action, Event
from callq.scheduler.lifecycle import Lifecycle
from callq.scheduler.model import GONE, NEVER, READY, Policy, Task
from callq.scheduler.outcomes import Outcomes
from callq.scheduler.questions import Questions
from callq.scheduler.relocation import Relocation
from callq.scheduler.rollout import Rollout
from callq.scheduler.sessions import Sessions
from callq.scheduler.sigterm import Sigterms
from callq.scheduler.state import new_state
from callq.scheduler.timers import Alarm
from callq.wire import requests
from callq.wire.notices import Cause, Reply, WorkerExit
from callq.wire.requests import Submit


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        state = new_state(policy)
        self._policy, self._timers, self._stages, self._tasks, self._roster, self._actions = state
        self._absence = Absence(state)
        dispatcher = self._dispatcher = Dispatcher(state)
        builds = Builds(state, dispatcher)
        rollout = self._rollout = Rollout(state, dispatcher, builds)
        sigterms = Sigterms(state, dispatcher)
        lifecycle = self._lifecycle = Lifecycle(state, dispatcher, builds, rollout)
        sessions = self._sessions = Sessions(state, dispatcher, lifecycle)
        self._relocation = Relocation(state, dispatcher, sessions)
        outcomes = Outcomes(state, dispatcher, rollout, builds, lifecycle, sessions)
        admission = Admission(state, dispatcher, builds, rollout, lifecycle, sessions, outcomes)
        questions = self._questions = Questions(state, admission, builds, sessions)
        self._handlers: dict[type | Alarm, Callable[[Any], None]] = {
            Submit: self._after_alarms_if_inline(admission.submit),
            requests.SetUp: admission.set_up,
            requests.Swap: admission.swap,
            requests.AwaitReady: admission.await_ready,
            requests.Withdraw: admission.withdraw,
            requests.Abandon: admission.abandon,
            requests.Taken: admission.taken,
            requests.Hurry: admission.hurry,
            requests.CloseSession: sessions.close,
            requests.CloseKey: sessions.close_key,
            requests.KeepKey: sessions.keep_key,
            requests.LostKeys: sessions.restore_as_lost,
            requests.Close: admission.close,
            requests.Leave: admission.leave,
            requests.Join: lifecycle.join,
            requests.Configure: lifecycle.configure,
            requests.Release: builds.release,
            requests.Resize: lifecycle.resize,
            requests.Restart: lifecycle.restart,
            requests.Terminate: lifecycle.terminate,
            requests.Stopping: sigterms.stopping,
            requests.GetTask: questions.unanswered.append,
            requests.GetStatus: questions.unanswered.append,
            requests.ListWorkers: questions.unanswered.append,
            requests.OpenSession: questions.unanswered.append,
            Joined: lifecycle.joined,
            Leaving: sigterms.leaving,
            Reply: self._after_alarms_if_inline(outcomes.replied),
            WorkerExit: outcomes.lost,
            events.Began: outcomes.began,
            events.Detached: outcomes.detached,
            events.OverMemory: outcomes.over_memory,
            events.Revoked: outcomes.revoked,
            Recalled: outcomes.recalled,
            events.Yielded: admission.yielded,
            events.Lent: admission.lent,
            events.Probed: questions.probed,
            events.Upkeep: dispatcher.upkeep,
            Alarm.RETRY: dispatcher.retry,
            Alarm.TIMEOUT: outcomes.timed_out,
            Alarm.UNREAD: lambda task: dispatcher.interrupt(task, Cause.INTERRUPTED),
            Alarm.DEADLINE: admission.expire,
            Alarm.UNRESPONSIVE: outcomes.unresponsive,
            Alarm.EXIT_GRACE: dispatcher.kill,
            Alarm.SECOND_SIGTERM: self._roster.repeat_sigterm,
            Alarm.STALL: dispatcher.check_stall,
            Alarm.UNANSWERED: lambda _: dispatcher.touch_all(),
            Alarm.IDLE: lifecycle.check_idle,
            Alarm.BATCH_WAIT: dispatcher.flush_batch,
            Alarm.REBUILD: lambda subject: builds.retry(subject, bool(rollout.swaps)),
            Alarm.SIGNALLED: sigterms.decide,
            Alarm.ABSENT: self._absence.report,
            Alarm.GIVE_UP: admission.give_up,
            Alarm.UNUSED: sessions.expire,
            Alarm.TURN: lambda _: None,  # these only prompt a review
            Alarm.AFFINITY_WAIT: lambda _: None,
            Alarm.STOP: lambda _: None,
            Alarm.RELAUNCH: lambda _: None,
        }

    def handle(self, new_events: Iterable[Event], now: float) -> list[Action]:
        """If the actions include a `Revoke` or a `Probe`, call again with the answers alone."""
        timers, dispatcher, handlers = self._timers, self._dispatcher, self._handlers
        timers.now = now
        for event in new_events:
            handlers[type(event)](event)
        if timers.next <= now:
            self._fire_alarms()
        while self._tasks.emptied_sessions:
            self._sessions.free(self._tasks.emptied_sessions.pop())
        if self._roster.vacant or self._roster.coming:
            self._relocation.review()
        if self._rollout.active and not dispatcher.revoking:
            self._rollout.review(self._lifecycle.dormant)
        dispatcher.dispatch()
        if not dispatcher.revoking and self._lifecycle.needs_review():
            self._lifecycle.review()
        if not dispatcher.revoking:
            dispatcher.send_ahead()
            if self._questions.unanswered and not self._questions.probing:
                self._questions.answer()
        if not self._policy.prompt:
            self._absence.review()
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _fire_alarms(self) -> None:
        for alarm, subject in self._timers.expired():
            self._handlers[alarm](subject)

    def _after_alarms_if_inline(self, handler: Callable[[Any], None]) -> Callable[[Any], None]:
        """Inline, a task or the caller had the only thread, so fire any overdue alarms first."""

        def handle_late(event: Any) -> None:
            self._fire_alarms()
            handler(event)

        return handle_late if self._policy.inline else handler

    # What the pool may read.

    @property
    def next_alarm(self) -> float:
        """When to call `handle` even if nothing has happened.

        Inline, the caller would sleep until then. That is worth it only for a task's next attempt.
        """
        if self._tasks.emptied_sessions:
            return self._timers.now
        if self._policy.inline and not any(stage.delayed for stage in self._stages.values()):
            return NEVER
        return self._timers.next

    @property
    def is_over(self) -> bool:
        return self._lifecycle.over

    @property
    def crashes(self) -> int:
        return self._roster.crashes

    @property
    def setups(self) -> list[requests.SetUp]:
        """The set-ups that have ended and are in force, and the resources."""
        return self._stages.in_force()

    def tasks_of(self, client: int) -> list[int]:
        """The ids of a client's unfinished tasks."""
        return [task.request.id for task in self._tasks.of_client(client)]

    def is_in_the_way(self, client: int) -> bool:
        """Whether another client's task waits, or shares a worker with one of this client's."""
        tasks = self._tasks.by_id.values()
        places = {None, *(task.worker for task in tasks if task.request.client == client)}
        return any(task.worker in places for task in tasks if task.request.client != client)

    def is_well_supplied(self) -> bool:
        return bool(self._dispatcher.ahead) and self._dispatcher.is_well_supplied()

    def count_wanted(self) -> int:
        """How many more tasks with no options could change what the workers are given next."""
        wanted = 2 * self._roster.size * max(self._policy.window, self._policy.concurrency)
        return wanted - self._stages.last.shared.count_ahead_of_new(wanted)

    def next_idle_worker(self) -> tuple[int, int] | None:
        """The worker that a task for the shared backlog would go to now, and its number there."""
        if not self._dispatcher.idle or self._lifecycle.closing:
            return None
        worker = next(iter(self._dispatcher.idle_in_order()))
        is_restricted = worker.unbuilt or worker.failed or worker.declined
        return None if is_restricted else (worker.identity, worker.last_number + 1)

    def requests_of(self, identity: int, number: int | None = None) -> list[Submit]:
        """The unfinished tasks that a worker has under this number, or else is running."""
        worker = self._roster.workers[identity]
        task: Task | None = (
            worker.first if number is None and worker.sent else worker.find(number or 0)
        )
        if task is None:
            return []
        return [task.request] if task.members is None else [each.request for each in task.live()]

    def recovered(self, launched: Iterable[int]) -> "Scheduler":
        """A scheduler with no tasks, from the few records that are whole at every instruction.

        For when an exception has cut `handle` short. The workers keep their state.
        """
        new = Scheduler(self._policy)
        new._stages.replay = self._stages.in_force()
        new._stages.scarce.update(self._stages.scarce)
        for key, resource in self._stages.resources.items():
            new._stages.resources[key], resource.stage, resource.place = resource, 0, 0
        new._dispatcher.halted, new._tasks.sessions = self._dispatcher.halted, self._tasks.sessions
        new._lifecycle.clients = self._lifecycle.clients
        new._lifecycle.closing = self._lifecycle.closing
        new._roster.inherit(self._roster)
        new._tasks.sessions_by_key, new._timers.now = self._tasks.sessions_by_key, self._timers.now
        for session in self._tasks.sessions.values():
            session.unfinished = 0
            new._tasks.note_if_unused(session)
        settled = len(self._stages) == 1 and not self._rollout.swaps
        for worker in filter(None, map(self._roster.workers.get, launched)):
            if worker.state != GONE:
                worker.sent.clear()
                new._roster.add(worker)
                new._stages.enter(worker, new._stages.first)
                new._dispatcher.touched[worker] = None
                new._actions.append(events.Interrupt(worker.identity, worker.last_number))
                # A set-up or a build may be half done, or its next try forgotten.
                if worker.state != READY or worker.unbuilt or worker.failed or not settled:
                    new._dispatcher.kill(worker)
        return new
