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

`model.py` has the records of tasks and workers, and the table of the states that each may pass
through. Each part uses only those listed before it:

    Timers      the time and the alarms
    Stages      the waiting tasks, and the set-ups between them
    Tasks       every unfinished task, and the one way for it to end
    Roster      the workers
    Dispatcher  which worker holds which task
    Rollout     swaps, restarts and recycling, one worker at a time
    Rebuilds    factories that failed on some workers only
    Lifecycle   clients, launching, settling set-ups, readiness and closing
    Outcomes    what follows from a reply or a lost worker
    Admission   taking tasks in, and withdrawing them
    Questions   what clients ask
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from callq.backend import Joined, Leaving
from callq.scheduler import events
from callq.scheduler.admission import Admission
from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.events import Action, Event
from callq.scheduler.lifecycle import Lifecycle
from callq.scheduler.model import GONE, READY, Policy, Task
from callq.scheduler.outcomes import Outcomes
from callq.scheduler.questions import Questions
from callq.scheduler.rebuilds import Rebuilds
from callq.scheduler.records import new_records
from callq.scheduler.rollout import Rollout
from callq.scheduler.timers import Alarm
from callq.wire import requests
from callq.wire.notices import Cause, Loss, Reply
from callq.wire.requests import Submit


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        records = new_records(policy)
        self._policy, self._timers, self._stages, self._tasks, self._roster, self._actions = records
        dispatcher = self._dispatcher = Dispatcher(records)
        rollout = self._rollout = Rollout(records, dispatcher)
        lifecycle = self._lifecycle = Lifecycle(records, dispatcher, rollout)
        rebuilds = Rebuilds(records, dispatcher, rollout)
        outcomes = Outcomes(records, dispatcher, rollout, rebuilds, lifecycle)
        admission = self._admission = Admission(records, dispatcher, rollout, lifecycle, outcomes)
        questions = self._questions = Questions(records, admission)
        self._handlers: dict[type | Alarm, Callable[[Any], None]] = {
            Submit: admission.submit,
            requests.SetUp: admission.set_up,
            requests.Swap: admission.swap,
            requests.AwaitReady: admission.await_ready,
            requests.Withdraw: admission.withdraw,
            requests.Abandon: admission.abandon,
            requests.Taken: admission.taken,
            requests.Hurry: admission.hurry,
            requests.CloseSession: admission.close_session,
            requests.Close: admission.close,
            requests.Leave: admission.leave,
            requests.Join: lifecycle.join,
            requests.Configure: lifecycle.configure,
            requests.Release: lifecycle.release,
            requests.Resize: lifecycle.resize,
            requests.Restart: lifecycle.restart,
            requests.Terminate: lifecycle.terminate,
            requests.GetTask: questions.unanswered.append,
            requests.GetStatus: questions.unanswered.append,
            requests.ListWorkers: questions.unanswered.append,
            requests.OpenSession: questions.unanswered.append,
            Joined: lifecycle.welcome,
            Leaving: outcomes.leaving,
            Reply: outcomes.replied,
            Loss: outcomes.lost,
            events.Began: outcomes.began,
            events.Detached: outcomes.detached,
            events.Grown: outcomes.grown,
            events.Revoked: outcomes.revoked,
            events.Yielded: admission.yielded,
            events.Lent: admission.lent,
            events.Probed: questions.probed,
            events.Upkeep: dispatcher.upkeep,
            Alarm.RETRY: dispatcher.retry,
            Alarm.TIMEOUT: lambda task: dispatcher.interrupt(task, Cause.TIMED_OUT),
            Alarm.UNREAD: lambda task: dispatcher.interrupt(task, Cause.INTERRUPTED),
            Alarm.DEADLINE: admission.expire,
            Alarm.DEAF: outcomes.deaf,
            Alarm.OVERDUE: dispatcher.kill,
            Alarm.AGAIN: lambda worker: self._actions.append(events.Kill(worker.identity, True)),
            Alarm.STALL: dispatcher.check_stall,
            Alarm.IDLE: lifecycle.check_idle,
            Alarm.RIPE: lambda _: dispatcher.touch_all(),
            Alarm.REBUILD: rebuilds.retry,
            Alarm.GIVE_UP: admission.give_up,
            Alarm.TURN: lambda _: None,  # these two only prompt a review
            Alarm.RELAUNCH: lambda _: None,
        }

    def handle(self, happened: Iterable[Event], now: float) -> list[Action]:
        """If the actions include a `Revoke` or a `Probe`, call again with the answers alone."""
        timers, dispatcher, handlers = self._timers, self._dispatcher, self._handlers
        timers.now = now
        for event in happened:
            handlers[type(event)](event)
        if timers.next <= now:
            for alarm, subject in timers.expired():
                handlers[alarm](subject)
        while self._tasks.emptied_sessions:
            self._admission.free_session(self._tasks.emptied_sessions.pop())
        if self._rollout.active and not dispatcher.revoking:
            self._rollout.review(self._lifecycle.dormant)
        dispatcher.dispatch()
        if not dispatcher.revoking and self._lifecycle.needs_review():
            self._lifecycle.review()
        if not dispatcher.revoking:
            dispatcher.send_ahead()
            if self._questions.unanswered and not self._questions.probing:
                self._questions.answer()
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    # What the pool may read.

    @property
    def next_alarm(self) -> float:
        """When to call `handle` even if nothing has happened."""
        return self._timers.now if self._tasks.emptied_sessions else self._timers.next

    @property
    def is_over(self) -> bool:
        return self._lifecycle.over

    @property
    def crashes(self) -> int:
        return self._roster.crashes

    @property
    def replay(self) -> list[requests.SetUp]:
        """What a new worker would run."""
        return self._stages.replay

    def has_only_failed(self, resource: Hashable) -> bool:
        has_failed = any(resource in worker.failed_builds for worker in self._roster.ready)
        return has_failed and resource not in self._stages.built

    def is_well_supplied(self) -> bool:
        return bool(self._dispatcher.ahead) and self._dispatcher.is_well_supplied()

    def count_wanted(self) -> int:
        """How many more tasks with no options could change what the workers are given next."""
        wanted = 2 * self._roster.size * max(self._policy.window, self._policy.concurrency)
        return wanted - self._stages.last.shared.count_unyielding(wanted)

    def next_taker(self) -> tuple[int, int] | None:
        """The worker that a task for the shared backlog would go to now, and its number there."""
        if not self._dispatcher.idle or self._lifecycle.closing:
            return None
        worker = self._dispatcher.next_taker()
        return worker.identity, worker.last_number + 1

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
        new._stages.replay, new._stages.built = self._stages.replay, self._stages.built
        new._dispatcher.halted, new._tasks.sessions = self._dispatcher.halted, self._tasks.sessions
        new._lifecycle.clients = self._lifecycle.clients
        new._lifecycle.closing = self._lifecycle.closing
        new._roster.inherit(self._roster)
        for session in self._tasks.sessions.values():
            session.unfinished = 0
        settled = len(self._stages) == 1 and not self._rollout.swaps
        for worker in filter(None, map(self._roster.workers.get, launched)):
            if worker.state != GONE:
                worker.sent.clear()
                new._roster.add(worker)
                new._stages.enter(worker, new._stages.first)
                new._dispatcher.touched[worker] = None
                new._actions.append(events.Interrupt(worker.identity, worker.last_number))
                if worker.state != READY or not settled:  # a set-up may be half done
                    new._dispatcher.kill(worker)
        return new
