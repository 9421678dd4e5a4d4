"""Moving tasks between the backlogs and the workers.

A worker that holds nothing is given the next thing for it: a control task, else the first waiting
task that it may run, else the set-up that leads to the next stage. If there is none, it is idle.

A worker whose tasks are short is also sent some ahead, so that it never waits for a round trip.
Those are revoked whenever they might be in the wrong place: another worker has fallen idle, a more
urgent task has come, one of them is cancelled, or the worker has met a long task. The backend then
says exactly which had started. Until it has, nothing is sent to anyone.
"""

from collections.abc import Collection, Iterable

from callq.scheduler.events import Action, Interrupt, Revoke, Send
from callq.scheduler.model import (
    DELAYED,
    LEAVING,
    NEVER,
    READY,
    SENT,
    SETUP,
    STARTING,
    UPKEEP,
    USER,
    WAITING,
    Policy,
    Task,
    Worker,
    control_task,
)
from callq.scheduler.roster import Roster
from callq.scheduler.stages import Stage, Stages
from callq.scheduler.tasks import FAILURES, Tasks
from callq.scheduler.timers import Alarm, Timers
from callq.wire.notices import Cause, Loss, Reply
from callq.wire.requests import Submit

# A worker is sent about this many seconds of work ahead, so long tasks are never sent ahead.
AHEAD_SECONDS = 0.005
# If it then finishes nothing for this long, it has met a long task, and the rest is taken back.
STALL_SECONDS = 0.02
# A timeout counts from when the function starts. Its imports and arguments get this long.
LOADING_SECONDS = 300.0


class Dispatcher:
    def __init__(
        self,
        policy: Policy,
        tasks: Tasks,
        stages: Stages,
        roster: Roster,
        timers: Timers,
        actions: list[Action],
    ) -> None:
        self._policy, self._tasks, self._stages = policy, tasks, stages
        self._roster, self._timers, self._actions = roster, timers, actions
        self.halted = False  # nothing more may start
        self.touched: dict[Worker, None] = {}  # these need a decision
        self.idle: dict[Worker, None] = {}  # these would take a shared task; the newest goes first
        self.parked: set[Worker] = set()  # these wait for a set-up to be settled
        self.ahead: dict[Worker, bool] = {}  # these hold tasks sent ahead; are any of them shared?
        self.revoking: set[Worker] = set()
        self._lowest_ahead = NEVER  # of the priorities of those tasks

    # Into the backlog.

    def enqueue(self, task: Task) -> None:
        """A task waits for a worker, for the first time or again, unless it must end instead."""
        terms = task.request.terms
        if self.halted or task.withdrawn is not None:
            return self._tasks.end(task, Cause.CANCELLED)
        if terms.session is not None and self._tasks.is_lost(task):
            return self._tasks.end(task, Cause.STATE_LOST)
        stage = self._stages[task.stage]
        if task.state is DELAYED:
            stage.delayed.remove(task)
        task.move(WAITING)
        task.worker = None
        stage.add(task)
        if terms.pin is None:
            if terms.priority > self._lowest_ahead:
                self._make_way(task, list(self.ahead))
        elif worker := self._roster.at.get(terms.pin):
            self.touched[worker] = None
            self._make_way(task, [worker])
        return None

    def _make_way(self, task: Task, workers: list[Worker]) -> None:
        for worker in workers:
            if worker in self.ahead and worker.last.place > task.place:
                self.revoke(worker)

    def add_upkeep(self, worker: Worker, request: Submit) -> None:
        if worker.state in (STARTING, READY):
            worker.steps.append(control_task(request, UPKEEP))
            self.touched[worker] = None

    # Out to the workers.

    def dispatch(self) -> None:
        """Give every worker that holds nothing something to do, if there is anything."""
        for worker in self.touched:
            if not worker.sent and not self.revoking:
                self._direct(worker)
        idle, shared = self.idle, self._stages.last.shared
        while idle and shared.size and not self.revoking:
            self._give(idle.popitem()[0], shared.take(self._roster.size))
        if idle and self.ahead and not self.revoking:
            for holder, holds_shared in self.ahead.items():
                if holds_shared and holder.stage == self._stages.last.number:
                    self.revoke(holder)
                    break

    def _direct(self, worker: Worker) -> None:
        if worker.state != READY:
            if worker.state != STARTING:
                return
            if not worker.steps and not worker.draining:
                self._roster.move(worker, READY)
        was_idle = self.idle.pop(worker, False) is None
        stages, most = self._stages, self._policy.most_tasks
        stage, surplus = stages[worker.stage], worker.index >= self._roster.size
        if worker.draining:
            self.stop(worker)
        elif worker.steps:
            self._give(worker, worker.steps.popleft())
        elif stage is not stages.first:
            self.parked.add(worker)  # it must not run tasks on a set-up that may yet fail
        elif most is not None and worker.finished >= most and not worker.sessions:
            self.stop(worker)
        elif backlog := stage.backlog_for(worker.index, not surplus):
            self._give(worker, backlog.take(self._roster.size if backlog is stage.shared else 1))
            if stage.pinned:
                stage.tidy(worker.index)
        elif stage is not stages.last:
            self._advance(worker, stage)
        elif not surplus:
            self.idle[worker] = None
            if self._policy.idle_timeout is not None and not was_idle:
                self._timers.set(worker, Alarm.IDLE, self._policy.idle_timeout)
        elif not worker.sessions:
            self.stop(worker)

    def _advance(self, worker: Worker, stage: Stage) -> None:
        """Take a worker past a set-up, unless a task from before it may still need that worker."""
        holders = [other for other in stage.workers if self.ahead.get(other)]
        if holders:
            self.revoke(holders[0])
        elif any(task.last_index == worker.index for task in stage.delayed):
            self.parked.add(worker)
        elif stage.setup is not None:
            self._give(worker, control_task(stage.setup.task, SETUP, stage.number))
        else:
            self._stages.enter(worker, self._stages[stage.number + 1])
            self._direct(worker)

    def _give(self, worker: Worker, task: Task) -> None:
        self.assign(worker, task)
        self._actions.append(Send(worker.identity, [task]))

    def assign(self, worker: Worker, task: Task) -> None:
        self._hand_over(worker, (task,))
        if (timeout := task.request.terms.timeout) is not None:
            self._timers.set(task, Alarm.TIMEOUT, timeout + LOADING_SECONDS)

    def _hand_over(self, worker: Worker, tasks: Iterable[Task]) -> None:
        sent, number = worker.sent, worker.last_number
        for task in tasks:
            task.move(SENT)
            task.worker = worker
            task.number = number = number + 1
            sent[number] = task
        worker.last_number = number

    def send_ahead(self) -> None:
        """Top up the busy workers, in batches, each with no more than its share of the backlog."""
        for worker in self.touched:
            if 0 < len(worker.sent) * 2 <= worker.window:
                self._top_up(worker)
        self.touched.clear()

    def _top_up(self, worker: Worker) -> None:
        stage, size = self._stages[worker.stage], self._roster.size
        backlog = stage.backlog_for(worker.index, worker.index < size)
        if backlog is None or worker.steps or worker.draining or worker.state != READY:
            return
        if worker.first.exclusive or worker.last.stopping:
            return
        room, is_shared = worker.window - len(worker.sent), backlog is stage.shared
        if is_shared:
            room = min(room, (backlog.size + backlog.extra_items) // size)
        if worker.index in stage.pinned and stage.shared.size:
            room = min(room, 1)  # the one after may be in the other backlog
        if tasks := backlog.take_ahead(room):
            stage.tidy(worker.index)
            lowest = self._lowest_ahead if self.ahead else NEVER
            self._lowest_ahead = min(lowest, tasks[-1].request.terms.priority)
            self.ahead[worker] = is_shared or self.ahead.get(worker, False)
            self._hand_over(worker, tasks)
            self._actions.append(Send(worker.identity, tasks))
            if not self._timers.is_set(worker, Alarm.STALL):
                self._timers.set(worker, Alarm.STALL, STALL_SECONDS)

    def is_well_supplied(self) -> bool:
        """Whether every worker holds enough short tasks to go unheard for a moment."""
        if len(self.ahead) < self._roster.size or not self._stages.first.shared.size:
            return False
        return all(len(worker.sent) * 3 > worker.window >= 16 for worker in self.ahead)

    # Back from the workers.

    def finish(self, worker: Worker, task: Task, reply: Reply) -> None:
        """A task of the user's has replied."""
        worker.finished += 1
        window = self._policy.window
        fits = reply.seconds * window < AHEAD_SECONDS
        worker.window = window if fits else int(AHEAD_SECONDS / reply.seconds) or 1
        if task.stopping is not None:
            self.fail(task, task.stopping, reply)
        elif reply.failure is not None and self._retried(task, reply.failure):
            pass
        elif task.map is None or task.items is None:
            self._tasks.end(task, None, reply)
        else:
            done = reply.done or len(task.items)
            task.map.seconds = reply.seconds / done
            if done < len(task.items):  # it ran out of time, and handed back the rest
                self._tasks.end(task.split(done), None, reply)
                self.enqueue(task)
            else:
                self._tasks.end(task, None, reply)

    def fail(self, task: Task, cause: Cause, detail: Reply | Loss) -> None:
        if not self._retried(task, FAILURES.get(cause, ())):
            self._tasks.end(task, cause, detail)

    def _retried(self, task: Task, failure: Collection[str]) -> bool:
        if self.halted or (delay := self._tasks.retry_delay(task, failure)) is None:
            return False
        assert task.worker is not None
        task.attempt, task.started, task.last_index = task.attempt + 1, True, task.worker.index
        task.worker = task.stopping = task.withdrawn = None
        self._timers.clear(task)
        if delay:
            task.move(DELAYED)
            self._stages[task.stage].delayed.add(task)
            self._timers.set(task, Alarm.RETRY, delay)
        else:
            self.enqueue(task)
        return True

    def check_stall(self, worker: Worker) -> None:
        quiet = self._timers.now - worker.last_reply
        if worker in self.ahead and quiet < STALL_SECONDS:
            self._timers.set(worker, Alarm.STALL, max(STALL_SECONDS - quiet, 1e-3))
        else:
            self.revoke_ahead(worker)

    def revoke_ahead(self, worker: Worker) -> None:
        if worker in self.ahead:
            self.revoke(worker)

    def revoke(self, worker: Worker) -> None:
        self.ahead.pop(worker, None)
        worker.window = 1  # until it next finishes a task
        if worker not in self.revoking:
            self.revoking.add(worker)
            self._actions.append(Revoke(worker.identity))

    def take_back(self, worker: Worker, last_started: int | None) -> None:
        self.revoking.discard(worker)
        self.touched[worker] = None
        while worker.sent and last_started is not None and worker.last.number > last_started:
            task = worker.sent.popitem()[1]
            self._timers.clear(task)
            if task.role is USER:
                self.enqueue(task)
            elif task.role is not SETUP:  # which its stage still holds
                worker.steps.appendleft(control_task(task.request, task.role))

    # Stopping.

    def interrupt(self, task: Task, cause: Cause) -> None:
        """Tell a running task to stop. Its worker is killed if it does not."""
        assert task.worker is not None
        if task.stopping is None and task.worker.state != LEAVING:
            self._actions.append(Interrupt(task.worker.identity, task.number))
            self._timers.clear(task)
            self._timers.set(task, Alarm.DEAF, self._policy.grace)
        task.stopping = cause

    def drain(self, worker: Worker) -> None:
        """Replace a worker once its running task has ended."""
        worker.draining = True
        self.touched[worker] = None
        self.revoke_ahead(worker)

    def stop(self, worker: Worker) -> None:
        self.forget(worker)
        self._stages.leave(worker)
        self._roster.stop(worker)

    def kill(self, worker: Worker, gently: bool = False) -> None:
        self.forget(worker)
        self._roster.kill(worker, gently)

    def forget(self, worker: Worker) -> None:
        """It will be given nothing more."""
        self.idle.pop(worker, None)
        self.ahead.pop(worker, None)
        self.parked.discard(worker)
