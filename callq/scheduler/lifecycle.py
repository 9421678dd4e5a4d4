"""Decisions about the pool as a whole: launching, retiring, set-ups, readiness and closing."""

from typing import Any

from callq.scheduler.dispatch import Dispatcher, Policy
from callq.scheduler.model import (
    ENDED,
    LAUNCHING,
    LEAVING,
    READY,
    SETUP,
    USER,
    WAITING,
    Cause,
    End,
    Session,
    Start,
    Task,
    Worker,
)


class Lifecycle(Dispatcher):
    unfinished = 0  # tasks, and items of maps
    dormant = False  # no worker is launched
    closing = False
    halted = False  # closing, and nothing more may start

    def __init__(self, policy: Policy, replay: list[Task]) -> None:
        super().__init__(policy, replay)
        self.awaiting_ready: list[Task] = []
        self.delayed: set[Task] = set()  # between attempts
        self.unbound: dict[int, set[Session]] = {}  # by index: sessions that await a worker

    @property
    def closed(self) -> bool:
        return self.closing and not self.roster.workers and not self._has_work()

    def _has_work(self) -> bool:
        return bool(self.unfinished or self.setups.pending or self.awaiting_ready)

    def is_saturated(self) -> bool:
        """Whether one more task of priority 0 for the shared backlog would lead to no action."""
        if not self.shared.size or (self.ahead and self._lowest_ahead < 0):
            return False
        return not (self.closing or self.roster.vacant or self.roster.failures)

    def can_coast(self) -> bool:
        """Whether every worker holds enough short tasks to go unheard for a moment."""
        if len(self.ahead) < self.roster.size:
            return False
        return all(len(worker.sent) * 3 > worker.window >= 16 for worker in self.ahead)

    def waiting(self) -> list[Task]:
        """The user's tasks that no worker holds."""
        tasks = [
            task for backlog in (*self.pinned.values(), self.shared) for task in backlog.tasks()
        ]
        held = [task for task in self.setups.held if task.role is USER and task.state is WAITING]
        return [*tasks, *self.delayed, *held]

    def first_for_booting_workers(self) -> set[Task]:
        """Tasks that only an interpreter's start-up keeps from running.

        The standard pools count these as started, so `cancel_futures` leaves them.
        """
        if not self.policy.prompt or len(self.setups.replay) > 1 or self.roster.ready:
            return set()
        first = self.shared.tasks()[: len(self.roster.coming)]
        return {task for task in first if task.items is None}

    def in_flight(self) -> list[Task]:
        workers = self.roster.workers.values()
        return [task for worker in workers for task in worker.sent if task.role is USER]

    def count_pending(self) -> int:
        """Tasks that have not started. What is left of a map counts as one."""
        queued = self.shared.size + sum(backlog.size for backlog in self.pinned.values())
        ahead = sum(len(worker.sent) - 1 for worker in self.ahead)
        held = sum(task.role is USER and task.state is WAITING for task in self.setups.held)
        return queued + ahead + held + len(self.delayed)

    def admit(self, task: Task) -> None:
        if self.setups.pending is not None:
            self.setups.held.append(task)
        elif task.role is SETUP:
            self.setups.pending = task
        elif task.session is not None and task.session.lost:
            self.end(task, Cause.STATE_LOST)
        else:
            self.enqueue(task)

    def put_back(self, task: Task) -> None:
        """A task that had been admitted waits for a worker again."""
        withdrawn = task.withdrawn if task.attempt == 1 else None
        if task.withdrawn is Cause.INTERRUPTED and task.attempt > 1:
            self.end(task, Cause.INTERRUPTED)
        elif withdrawn or self.halted:
            self.end(task, Cause.CANCELLED if task.attempt == 1 else Cause.INTERRUPTED)
        elif task.session is not None and task.session.lost:
            self.end(task, Cause.STATE_LOST)
        else:
            self.enqueue(task)

    def end(self, task: Task, cause: Cause | None, detail: Any = None) -> None:
        self.dequeue(task)
        self.delayed.discard(task)
        if task.role is USER:
            self.unfinished -= 1 if task.items is None else len(task.items)
        task.state, task.worker = ENDED, None
        self.actions.append(End(task, cause, detail))

    def retire(self, worker: Worker) -> None:
        """Replace a worker once its running task has ended."""
        worker.unwanted = True
        self.touched[worker] = None
        self.recall(worker)

    def consider_retiring(self, worker: Worker) -> None:
        """It has been idle for the idle timeout."""
        wait = self.policy.idle_timeout
        if (
            wait is None
            or worker.sessions
            or not (worker in self.idle or worker.state == LAUNCHING)
        ):
            return
        needed = self.awaiting_ready or self.setups.pending or self.shared.size
        if needed or self.is_named(worker.index) or worker.steps:
            self.timers.watch(worker, self.now + max(wait, 0.01))
        elif len(self.roster.ready) + (worker.state == LAUNCHING) > self.policy.minimum:
            self.dismiss(worker)

    def lose_sessions(self, worker: Worker) -> None:
        for session in worker.sessions:
            session.lost, session.worker = True, None
        if worker.sessions and worker.index in self.pinned:
            for task in self.pinned[worker.index].tasks():
                if task.session in worker.sessions:
                    self.end(task, Cause.STATE_LOST)
        worker.sessions.clear()

    def is_named(self, index: int) -> bool:
        return index in self.pinned or index in self.unbound

    def wind_down(self) -> None:
        """Finish what was submitted, then dismiss the workers."""
        self.closing = True

    def close(self) -> None:
        """The same, without waiting for workers that may never come just to say they are ready."""
        self.wind_down()
        if not self.policy.prompt:
            self._end_readiness(Cause.CANCELLED)

    def halt(self, cause: Cause = Cause.CANCELLED, detail: Any = None) -> None:
        """Close, and start nothing more."""
        self.closing = self.halted = True
        self._end_readiness(cause, detail)
        for task in self.waiting():
            started = task.attempt > 1 and cause is Cause.CANCELLED
            self.end(task, Cause.INTERRUPTED if started else cause, detail)
        while self.setups.pending is not None:
            self.conclude_setup(cause, detail)
        for worker in self.roster.workers.values():
            if worker.sent and worker.sent[-1].role is USER:
                self.revoke(worker)

    def terminate(self, gently: bool) -> None:
        self.halt()
        for worker in self.roster.workers.values():
            self.kill(worker, gently)

    def needs_review(self) -> bool:
        roster = self.roster
        return bool(
            roster.vacant
            or self.pinned
            or self.closing
            or self.awaiting_ready
            or self.setups.pending
            or roster.failures
        )

    def review(self) -> None:
        while not self.revoking and (self._fail_the_hopeless() or self._advance_setup()):
            if not self.revoking:
                self.dispatch()
        if self.awaiting_ready:
            self._check_readiness()
        if self.closing and not self._has_work():
            for worker in list(self.roster.workers.values()):
                if worker.state != LEAVING:
                    self.dismiss(worker)
        elif not self.halted and not self.dormant:
            self._launch()

    def _launch(self) -> None:
        roster = self.roster
        demand = self.shared.size + self.shared.extra_items
        if self.setups.pending is not None and not roster.ready:
            demand = max(demand, 1)
        on_demand = (self.closing or roster.minimum is not None) and not self.awaiting_ready
        for index in roster.to_launch(demand, [*self.pinned, *self.unbound], on_demand):
            self.actions.append(Start(worker := roster.add(index)))
            if self.policy.idle_timeout is not None and not self.policy.prompt:
                # It may wait in a batch system for longer than the demand lasts.
                self.timers.watch(worker, self.now + self.policy.idle_timeout)

    def _fail_the_hopeless(self) -> bool:
        """End what waits for workers that will never start. Returns whether that was a set-up."""
        roster = self.roster
        if not roster.failures:
            return False
        for index in list(self.pinned):
            if index not in roster.at and (failure := roster.failure(index)):
                for task in self.pinned[index].tasks():
                    self.end(task, Cause.NOT_STARTED, failure)
        if not roster.is_hopeless():
            return False
        for task in self.shared.tasks():
            self.end(task, Cause.NOT_STARTED, roster.failure(0))
        if self.setups.pending is None:
            return False
        self.conclude_setup(Cause.NOT_STARTED, roster.failure(0))
        return True

    def _check_readiness(self) -> None:
        self.awaiting_ready = [task for task in self.awaiting_ready if task.state is not ENDED]
        if self.roster.failures:
            self._end_readiness(Cause.NOT_STARTED, next(iter(self.roster.failures.values())))
        elif self.setups.pending is None and self.roster.is_complete():
            self._end_readiness(None)

    def _end_readiness(self, cause: Cause | None, detail: Any = None) -> None:
        tasks, self.awaiting_ready = self.awaiting_ready, []
        for task in tasks:
            if task.state is not ENDED:
                self.end(task, cause, detail)

    def _advance_setup(self) -> bool:
        """Run the pending set-up where it can run. Returns whether it is now on every worker."""
        setups, roster = self.setups, self.roster
        if setups.pending is None or self._earlier_tasks_may_come():
            return False
        if self.dormant:
            setups.commit()
            self.conclude_setup(None)
            return True
        for worker in roster.ready - setups.begun:
            if not worker.sent and not worker.unwanted:
                setups.begun.add(worker)
                self.give(worker, setups.pending.part(alone=True))
        joining = (w for w in roster.coming if self.policy.prompt or w.state != LAUNCHING)
        if not setups.done or not setups.done >= roster.ready or any(joining):
            return False
        setups.commit()
        self.conclude_setup(None)
        return True

    def _earlier_tasks_may_come(self) -> bool:
        """They must run on the old set-up, so no worker may leave it yet."""
        if self.setups.begun:
            return False
        if self.shared.size or self.pinned or self.ahead or self.delayed:
            return True
        running = (worker.sent[0] for worker in self.roster.ready if worker.sent)
        return any(task.retry is not None or task.items is not None for task in running)

    def conclude_setup(self, cause: Cause | None, detail: Any = None) -> None:
        setup = self.setups.pending
        assert setup is not None
        for worker in self.setups.begun:
            self.touched[worker] = None
            if cause is not None and worker.state == READY:
                self.retire(worker)
        self.actions.append(End(setup, cause, detail))
        for task in self.setups.clear():
            if task.state is not ENDED:
                self.admit(task)
