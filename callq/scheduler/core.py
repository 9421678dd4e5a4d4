"""The facts that the scheduler is told, and what follows from each."""

from collections.abc import Collection
from typing import Any

from callq.errors import TaskTimeout, WorkerCrashed
from callq.scheduler.dispatch import AHEAD_SECONDS, STALL_SECONDS
from callq.scheduler.lifecycle import Lifecycle
from callq.scheduler.model import (
    CHORE,
    ENDED,
    LAUNCHING,
    LEAVING,
    NEVER,
    READINESS,
    READY,
    SENT,
    SETUP,
    STARTING,
    STARTUP,
    USER,
    WAITING,
    Action,
    Cause,
    Interrupt,
    Session,
    Task,
    Worker,
)
from callq.wire.replies import class_names

_FAILURES = {Cause.TIMED_OUT: class_names(TaskTimeout), Cause.CRASHED: class_names(WorkerCrashed)}
_PRIORITY_STEP = 1 << 48


class Scheduler(Lifecycle):
    """Set `now`, tell it facts, then carry out `plan()`; plan again after answering a Revoke."""

    crashes = 0
    _places = 0
    _sessions = 0

    def plan(self) -> list[Action]:
        if self.timers.next <= self.now:
            for subject in self.timers.expired(self.now):
                self._expire(subject)
        if not self.revoking:
            self.dispatch()
            if self.needs_review():
                self.review()
        if self.touched and not self.revoking:
            for worker in self.touched:
                if worker.window > 1:
                    self.send_ahead(worker)
            self.touched.clear()
        actions, self.actions = self.actions, []
        return actions

    # What callers do.

    def submit(self, task: Task) -> None:
        """Take a task, a map, a set-up or a wish to know when the workers are ready."""
        task.state = WAITING
        if task.role is USER:
            task.place = self._places - task.priority * _PRIORITY_STEP
            self._places += 1 if task.items is None else len(task.items)
            self.unfinished += 1 if task.items is None else len(task.items)
            self.admit(task)
        elif task.role is READINESS:
            self.awaiting_ready.append(task)
        else:
            self.admit(task)

    def withdraw(self, task: Task, cause: Cause) -> None:
        """Cancel a task unless it has started. With Cause.INTERRUPTED, stop it if it has."""
        if task.state is SENT and task.worker is not None:
            task.withdrawn = Cause.INTERRUPTED if task.withdrawn is Cause.INTERRUPTED else cause
            self.revoke(task.worker)
        elif task.state is WAITING and task.attempt == 1:
            self.end(task, Cause.CANCELLED)
        elif task.state is WAITING and cause is Cause.INTERRUPTED:
            self.end(task, cause)

    def present(self, also_launching: bool) -> list[int]:
        """The indices that have a worker, or soon will."""
        roster = self.roster
        here = {
            worker.index for worker in roster.ready | roster.coming if worker.state != LAUNCHING
        }
        if also_launching and roster.minimum is None:
            here.update(range(roster.size))
        elif also_launching:
            here.update(worker.index for worker in roster.coming)
        return sorted(here)

    def open_session(self) -> Session:
        def load(index: int) -> tuple[bool, int, bool]:
            worker, backlog = self.roster.at.get(index), self.pinned.get(index)
            count = len(self.unbound.get(index, ())) + (backlog.size if backlog else 0)
            if worker is None or worker.unwanted or worker.state in (LAUNCHING, LEAVING):
                absent = worker is None or worker.state == LAUNCHING
                doubtful = absent and (not self.policy.prompt or self.roster.failure(index))
                return bool(doubtful), count, True
            busy = sum(task.role is USER for task in worker.sent)
            return False, count + len(worker.sessions) + busy, False

        self._sessions += 1
        session = Session(self._sessions, min(range(self.roster.size), key=load))
        self.unbound.setdefault(session.index, set()).add(session)
        worker = self.roster.at.get(session.index)
        if worker is not None and worker.state in (STARTING, READY) and not worker.unwanted:
            self._bind_sessions(worker)
        return session

    def _bind_sessions(self, worker: Worker) -> None:
        for session in self.unbound.pop(worker.index, ()):
            session.worker = worker
            worker.sessions.add(session)

    def close_session(self, session: Session, forget: Task) -> None:
        """Its tasks have ended."""
        if session.worker is not None:
            session.worker.sessions.discard(session)
            self.idle.pop(session.worker, None)
            self.add_chore(session.worker, forget)
        elif session in (unbound := self.unbound.get(session.index, set())):
            unbound.remove(session)
            if not unbound:
                del self.unbound[session.index]

    def add_chore(self, worker: Worker, chore: Task) -> None:
        """A worker that fails a chore is replaced."""
        if worker.state in (STARTING, READY):
            worker.steps.append(chore.part(role=CHORE, alone=True))
            self.touched[worker] = None

    def resize(self, size: int) -> None:
        self.roster.resize(size)
        self.roster.forgive()
        for worker in list(self.roster.workers.values()):
            self.touched[worker] = None
            if worker.index >= size:
                self.recall(worker)
                if worker.state == LAUNCHING and not self.is_named(worker.index):
                    self.dismiss(worker)

    def restart(self) -> None:
        self.roster.forgive()
        for worker in self.roster.workers.values():
            if worker.state != LAUNCHING:
                self.retire(worker)

    # What workers do.

    def joined(self, worker: Worker) -> None:
        if worker.state == LAUNCHING:
            self.roster.move(worker, STARTING)
            worker.steps.extend(s.part(role=STARTUP, alone=True) for s in self.setups.replay)
            self._bind_sessions(worker)
            self.touched[worker] = None

    def started(self, worker: Worker) -> None:
        """A task with a timeout has loaded, and its function begins."""
        task = worker.sent[0]
        if task.timeout is not None and task.stopping is None and worker.state != LEAVING:
            self.timers.watch(worker, self.now + task.timeout)

    def finished(
        self,
        worker: Worker,
        seconds: float,
        failure: Collection[str] | None,
        done: int,
        detail: Any = None,
    ) -> Task | None:
        """The worker's first task has replied. Returns it if the reply is its outcome."""
        sent = worker.sent
        task = sent.popleft()
        task.worker = None
        self.touched[worker] = None
        if worker in self.ahead:
            worker.due = self.now + STALL_SECONDS
            if len(sent) < 2:
                del self.ahead[worker]
        if task.role is not USER:
            self._step_finished(worker, task, failure is not None, detail)
            return None
        worker.finished += 1
        if seconds * self.policy.window < AHEAD_SECONDS:
            worker.window = self.policy.window
        else:
            worker.window = int(AHEAD_SECONDS / seconds) or 1
        if task.stopping is not None:
            self._fail(task, task.stopping, detail)
            return None
        if failure is not None and self._retried(task, failure):
            return None
        if task.items is None:
            self.unfinished -= 1
        else:
            task = self._chunk_finished(task, seconds, done or len(task.items))
        task.state = ENDED
        return task

    def _chunk_finished(self, task: Task, seconds: float, done: int) -> Task:
        assert task.items is not None and task.pace is not None
        task.pace.seconds = seconds / done
        self.unfinished -= done
        if done == len(task.items):
            return task
        ran = task.part(items=task.items[:done])
        task.items = task.items[done:]
        task.place += done
        self.put_back(task)
        return ran

    def _step_finished(self, worker: Worker, step: Task, failed: bool, detail: Any) -> None:
        if not failed:
            if step.role is SETUP and worker in self.setups.begun:
                self.setups.done.add(worker)
            return
        if step.role is STARTUP and worker.state == STARTING:
            self.roster.failures[worker.index] = detail
        elif step.role is SETUP and worker in self.setups.begun:
            self.conclude_setup(Cause.SETUP_FAILED, detail)
        self.retire(worker)

    def revoked(self, worker: Worker, last_started: int | None) -> None:
        self.revoking.discard(worker)
        self._take_back(worker, last_started)
        for task in worker.sent:
            if task.withdrawn is Cause.INTERRUPTED:
                if task is worker.sent[-1] or last_started is None:
                    self._stop(worker, task, Cause.INTERRUPTED)
                task.retry = None
            if task.items is None:  # what a chunk hands back is still to be cancelled
                task.withdrawn = None

    def _take_back(self, worker: Worker, last_started: int | None) -> None:
        sent = worker.sent
        self.touched[worker] = None
        while sent and last_started is not None and sent[-1].number > last_started:
            task = sent.pop()
            if task.role is USER:
                self.put_back(task)
            elif task.role is SETUP:
                self.setups.begun.discard(worker)

    def lost(self, worker: Worker, last_started: int | None, detail: Any) -> None:
        self.crashes += worker.state in (STARTING, READY)
        self.lose_sessions(worker)
        self.ahead.pop(worker, None)
        self.idle.pop(worker, None)
        self.roster.remove(worker, detail)
        worker.state, worker.due = LEAVING, NEVER
        worker.steps.clear()
        self._take_back(worker, last_started)
        while worker.sent:
            task = worker.sent.popleft()
            if task.role is USER:
                self._fail(task, task.stopping or Cause.CRASHED, detail)
            elif task.role is SETUP and worker in self.setups.begun:
                self.conclude_setup(Cause.CRASHED, detail)
        self.setups.begun.discard(worker)
        self.setups.done.discard(worker)

    # What time does.

    def _expire(self, subject: Worker | Task) -> None:
        if isinstance(subject, Task):
            if subject in self.delayed:
                self.delayed.remove(subject)
                self.put_back(subject)
            return
        worker = subject
        if worker.state == LEAVING or (worker.sent and worker.sent[-1].stopping):
            self.kill(worker)
        elif not worker.sent:
            self.consider_retiring(worker)
        elif worker.sent[0].timeout is not None:
            self._stop(worker, worker.sent[0], Cause.TIMED_OUT)
        else:
            self.recall(worker)

    def _stop(self, worker: Worker, task: Task, cause: Cause) -> None:
        if task.stopping is None and worker.state != LEAVING:
            self.actions.append(Interrupt(worker, task.number))
            self.timers.watch(worker, self.now + self.policy.grace)
        task.stopping = cause

    def _fail(self, task: Task, cause: Cause, detail: Any) -> None:
        if not self._retried(task, _FAILURES.get(cause, ())):
            self.end(task, cause, detail)

    def _retried(self, task: Task, failure: Collection[str]) -> bool:
        if task.retry is None or (task.session is not None and task.session.lost):
            return False
        if self.halted or (delay := task.retry.delay(task.attempt, failure)) is None:
            return False
        task.attempt += 1
        task.state, task.worker, task.stopping, task.withdrawn = WAITING, None, None, None
        if delay:
            self.delayed.add(task)
            self.timers.add(self.now + delay, task)
        else:
            self.put_back(task)
        return True
