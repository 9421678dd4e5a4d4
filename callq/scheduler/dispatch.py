"""Moving tasks between the backlogs and the workers.

A worker that can take an order is given the next thing for it: a control task, else a resource to
build, else the first waiting task that it may run, else the set-up that leads to the next stage.
If there is none, it is idle. `Matching` says which resource and which task. Where that is an item
for a batch, the batch is formed then, from what is waiting.

A worker whose tasks are short is also sent some ahead, so that it never waits for a round trip.
Such tasks are revoked whenever they might be in the wrong place: another worker has fallen idle, a
more urgent task has come, one of them is cancelled, or the worker has met a long task. The backend
then says exactly which had started. Until it has, nothing is sent to anyone.

A distant worker is sent enough to cover its link too, but only of functions that it has run and
found short, since a lost machine fails all that it holds. Its tasks are recalled instead. The
answer may take any time, so meanwhile that worker alone is sent nothing ahead.
"""

import logging
import math
from collections.abc import Iterable

from callq.scheduler.affinity import AFFINITY_WAIT_SECONDS, Affinities
from callq.scheduler.backlog import Backlog
from callq.scheduler.events import Interrupt, Recall, Revoke, Send, Upkeep
from callq.scheduler.lanes import Lane
from callq.scheduler.matching import Matching
from callq.scheduler.model import (
    CARRIER,
    DELAYED,
    FACTORY,
    LEAVING,
    NEVER,
    NEW,
    READY,
    SENT,
    SETUP,
    STARTING,
    SWAP,
    UPKEEP,
    USER,
    WAITING,
    Task,
    Worker,
    control_task,
)
from callq.scheduler.stages import Stage
from callq.scheduler.state import State
from callq.scheduler.timers import Alarm
from callq.wire.notices import Cause, Logged
from callq.wire.requests import NO_TERMS, Batching, Submit

# If a worker that was sent work ahead finishes nothing for this long, it has met a long task.
STALL_SECONDS = 0.02
# A worker is topped up when half of its work has gone, and the rest must outlast a slow round trip.
# Each allowance of time for a distant worker is longer by this many.
AHEAD_TRIPS = 4
# A set-up waits this long for the earlier tasks that were recalled from another worker.
RECALL_SECONDS = 0.25
# A timeout counts from when the function starts. Its imports and arguments get this long.
LOADING_SECONDS = 300.0


class Dispatcher:
    def __init__(self, state: State) -> None:
        self._policy, self._timers, self._stages, self._tasks, self._roster, self._actions = state
        self.matching, self.affinities = Matching(state), Affinities(state.roster)
        self.halted = False  # no more tasks may start
        self.touched: dict[Worker, None] = {}  # workers whose state has changed
        self.idle: dict[Worker, None] = {}  # workers that would take a shared task
        # Workers that declined a task, and still run coroutines.
        self._declining: set[Worker] = set()
        # Workers with tasks sent ahead, each with whether any of those tasks is shared.
        self.ahead: dict[Worker, bool] = {}
        self.revoking: set[Worker] = set()  # workers whose `Revoke` the pool has yet to answer
        self.recalled: set[Worker] = set()  # workers that have not answered a recall
        self._underfilled: dict[Worker, None] = {}  # distant workers that may have room for more
        self._lowest_ahead = NEVER  # the lowest priority of any task that was sent ahead

    def touch_all(self) -> None:
        self.touched.update(dict.fromkeys(self._roster.ready))

    def log_error(self, client: int, worker: Worker, message: str) -> None:
        self._actions.append(Logged(client, worker.index, logging.ERROR, message))

    # Into the backlog.

    def enqueue(self, task: Task) -> None:
        """Put a task in its backlog, for the first time or again, unless it must end instead."""
        terms = task.request.terms
        if self.halted or task.withdrawn is not None:
            expired = task.withdrawn is Cause.EXPIRED
            return self._tasks.end(task, Cause.EXPIRED if expired else Cause.CANCELLED)
        if terms.session is not None and self._tasks.is_lost(task):
            return self.end_for_lost_state(task)
        stage, is_new = self._stages[task.stage], task.state is NEW
        if task.state is DELAYED:
            stage.delayed.remove(task)
        task.move(WAITING)
        task.worker = None
        if terms is NO_TERMS and not self._stages.scarce:
            stage.shared.add(task)
        elif (lane := stage.add(task)) and terms.batching is not None:
            self._await_more(lane, terms.batching, is_new)
        if (home := task.request.home) is not None and is_new:
            self._timers.set(task, Alarm.AFFINITY_WAIT, AFFINITY_WAIT_SECONDS)
        if (index := terms.pin if home is None else home) is None:
            if terms.priority > self._lowest_ahead or terms.batching is not None:
                self._revoke_less_urgent(task, list(self.ahead))
        elif worker := self._roster.at.get(index):
            self.touched[worker] = None
            self._revoke_less_urgent(task, [worker])
        return None

    def end_for_lost_state(self, task: Task) -> None:
        """End a task with `StateLost`. In a keyed session, the tasks behind it start afresh."""
        session = self._tasks.sessions[task.request.terms.session or 0]
        if session.key is not None and not session.closed:
            session.closed = session.unfinished == 1
            if not session.closed:
                session.lost = session.has_state = False
                self._roster.place_session(session)
        self._tasks.end(task, Cause.STATE_LOST)

    def _await_more(self, lane: Lane, batching: Batching, is_new: bool) -> None:
        """Let a new item wait for a fuller batch. A requeued item does not wait a second time."""
        count = lane.backlogs[batching.key].size
        if count >= batching.max_size or not (is_new and batching.max_wait):
            lane.flush_batch(batching.key)
        elif count == 1:
            self._timers.set((lane, batching.key), Alarm.BATCH_WAIT, batching.max_wait)

    def flush_batch(self, batch: tuple[Lane, bytes]) -> None:
        batch[0].flush_batch(batch[1])
        self.touch_all()

    def flush_batches(self) -> None:
        """Let every waiting batch go, since no more items can join it."""
        self._stages.last.flush_batches()
        self.touch_all()

    def decline(self, task: Task) -> None:
        """Requeue a task whose globals would have changed under another client's coroutines."""
        assert task.worker is not None
        task.worker.declined.add(task.request.client)
        self._declining.add(task.worker)
        task.started |= task.map is None  # its client may already have been sent `Started`
        self._timers.clear(task)
        self.enqueue(task)

    def _revoke_less_urgent(self, task: Task, workers: list[Worker]) -> None:
        for worker in workers:
            if worker in self.ahead and worker.last.place > task.place:
                self.revoke(worker)

    def retry(self, task: Task) -> None:
        self.enqueue(task)
        # A worker may be held in this stage for the task.
        if task.stage != self._stages.last.number:
            self.touch_all()

    def upkeep(self, event: Upkeep) -> None:
        self.add_step(self._roster.workers[event.identity], event.request)

    def add_step(self, worker: Worker, request: Submit, role: str = UPKEEP) -> None:
        if worker.state in (STARTING, READY):
            worker.steps.append(control_task(request, role))
            self.touched[worker] = None

    # Out to the workers.

    def dispatch(self) -> None:
        """Give every worker that can take an order something to do, if there is anything."""
        for worker in self.touched:
            if not worker.sent and not self.revoking:
                self._decide_for(worker)
        idle, stage = self.idle, self._stages.last
        while idle and (stage.shared.size or None in stage.lanes) and not self.revoking:
            for worker in self.idle_in_order():
                if backlog := self.matching.backlog_for(worker, stage):
                    del idle[worker]
                    self._give_from(worker, stage, backlog)
                    break
            else:
                break
        if idle and stage.lanes:
            self._dispatch_overdue(stage)
        if self._declining:
            self._review_declining()
        if idle and self.ahead and not self.revoking:
            for holder, holds_shared in self.ahead.items():
                # Tasks that only cover a link's delay would finish before a recall arrived.
                is_spare = not self._policy.distant or len(holder.sent) > 2 * holder.window
                if holds_shared and is_spare and holder.stage == stage.number:
                    self.revoke(holder)
                    break

    def _dispatch_overdue(self, stage: Stage) -> None:
        while not self.revoking and (overdue := self.matching.overdue(stage)):
            for worker in self.idle_in_order():
                if backlog := self.matching.overdue_for(worker, overdue):
                    del self.idle[worker]
                    self._give_from(worker, stage, backlog)
                    break
            else:
                break

    def _review_declining(self) -> None:
        """Look again at the workers that declined a task, which another worker may have taken."""
        for worker in sorted(self._declining, key=lambda worker: worker.index):
            if not (worker.concurrent and worker.declined):
                worker.declined.clear()
                self._declining.remove(worker)
            elif not worker.sent and not self.revoking:
                self._decide_for(worker)

    def idle_in_order(self) -> Iterable[Worker]:
        """The newest idle worker first, so that others can time out, or else the least loaded."""
        newest_first = reversed(self.idle)
        if self._policy.concurrency == 1:
            return newest_first
        return sorted(newest_first, key=lambda worker: len(worker.concurrent))

    def has_worker_for(self, request: Submit) -> bool:
        """Whether a new task would start at once. Ask just after `dispatch`."""
        stage, pin = self._stages.last, request.terms.pin
        needs, workers = stage.needs_of(request), list(self.idle)
        if pin is not None:
            worker = self._roster.at.get(pin)
            is_leftover = worker and worker.index >= self._roster.size and worker.is_free
            is_free = worker and (worker in self.idle or is_leftover) and pin not in stage.lanes
            workers = [worker] if worker and is_free else []
        may_run = self.matching.may_run
        return any(may_run(each, needs, pin) and each not in self._declining for each in workers)

    def _decide_for(self, worker: Worker) -> None:
        """Give a worker that holds no order its next one, or else mark it idle or stop it."""
        if worker.state not in (STARTING, READY):
            return
        was_idle = self.idle.pop(worker, False) is None
        stage, surplus = self._stages[worker.stage], worker.index >= self._roster.size
        if worker.draining or (self._policy.most_tasks and self._has_reached_task_limit(worker)):
            self._stop_once_free(worker, "it had run max_tasks_per_child tasks")
        elif worker.steps:
            self._give(worker, worker.steps.popleft())
        elif worker.due and (resource := self.matching.resource_for(worker, stage)):
            del worker.due[resource]
            is_retry = resource.setup.key in worker.failed
            order = resource.setup.task if is_retry else resource.order()
            self._give(worker, control_task(order, FACTORY))
            worker.idle_number = worker.last_number if was_idle else 0
        elif worker.held or len(worker.concurrent) >= self._policy.concurrency:
            pass
        elif backlog := self.matching.backlog_for(worker, stage):
            self._give_from(worker, stage, backlog)
        elif stage is not self._stages.last:
            self._advance(worker, stage)
        elif not surplus:
            self.idle[worker] = None
            if self._policy.idle_timeout is not None and not was_idle:
                self._start_idle_time(worker, self._policy.idle_timeout)
        elif not worker.sessions and worker.index not in stage.lanes:
            self._stop_once_free(worker, "the queue was made smaller")

    def _start_idle_time(self, worker: Worker, timeout: float) -> None:
        """A factory that is tried again and again must not keep an unused worker."""
        if worker.idle_number != worker.last_number or not self._timers.is_set(worker, Alarm.IDLE):
            self._timers.set(worker, Alarm.IDLE, timeout)

    def _has_reached_task_limit(self, worker: Worker) -> bool:
        """Whether a worker has reached `max_tasks_per_child`, and must stop now.

        Where workers have something to load, one serves on until its turn to be replaced, which
        avoids an outage. A limit of one is always kept, because it asks for isolation.
        """
        most = self._policy.most_tasks or 0
        if worker.finished + len(worker.concurrent) < most or worker.sessions:
            return False
        return most == 1 or not self._stages.replay

    def _advance(self, worker: Worker, stage: Stage) -> None:
        """Take a worker past a set-up, unless a task from before it may still need that worker."""
        if holders := [other for other in stage.workers if self.ahead.get(other)]:
            self.revoke(holders[0])
        elif backlog := self.matching.overdue_for(worker, self.matching.overdue(stage)):
            self._give_from(worker, stage, backlog)
        elif (
            worker.concurrent
            or any(self._timers.is_set(w, Alarm.UNANSWERED) for w in self.recalled & stage.workers)
            or worker.index in stage.lanes
            or (worker.unbuilt and self.matching.must_build_in(worker, stage))
            or any(task.last_index == worker.index for task in stage.delayed)
        ):
            pass
        elif stage.setup is not None:
            self._give(worker, control_task(stage.setup.task, SETUP, stage.number))
        else:
            self._stages.enter(worker, self._stages[stage.number + 1])
            self._decide_for(worker)

    def _give_from(self, worker: Worker, stage: Stage, backlog: Backlog) -> None:
        is_shared = backlog is stage.shared or backlog.peek().request.terms.pin is None
        first = task = backlog.take(self._roster.size if is_shared else 1)
        if first.request.home is not None and (key := first.request.terms.affinity):
            self.affinities.note(key, worker.index)
        if worker.declined:
            worker.declined.discard(first.request.client)
        if (batching := task.request.terms.batching) is not None:
            members = [first]
            while backlog.size and len(members) < batching.max_size:
                # An item that is being retried may be what crashed its batch, so it goes alone.
                if batching.isolate and max(first.attempt, backlog.peek().attempt) > 1:
                    break
                members.append(backlog.take(1))
            for member in members:
                member.move(SENT)
                member.worker, member.batch_size = worker, len(members)
            task = Task(first.request, role=CARRIER, exclusive=True, members=members)
        stage.drop_if_empty(first, backlog)
        self._give(worker, task)

    def _give(self, worker: Worker, task: Task) -> None:
        self.assign(worker, task)
        self._actions.append(Send(worker.identity, [task]))

    def assign(self, worker: Worker, task: Task) -> None:
        self._hand_over(worker, (task,))
        worker.since, worker.lone_number = self._timers.now, task.number
        if self._policy.distant:
            self._underfilled[worker] = None
        if (timeout := task.request.terms.timeout) is not None:
            self._timers.set(task, Alarm.TIMEOUT, timeout + LOADING_SECONDS)
        for member in task.members or ():
            member.number = task.number

    def _hand_over(self, worker: Worker, tasks: Iterable[Task]) -> None:
        sent, number = worker.sent, worker.last_number
        for task in tasks:
            task.move(SENT)
            task.worker = worker
            task.number = number = number + 1
            sent[number] = task
        worker.last_number = number

    def send_ahead(self) -> None:
        """Top up the busy workers, each with no more than its share of the backlog."""
        for worker in self.touched:
            if 0 < len(worker.sent) * 2 <= worker.window:
                self._top_up(worker)
        self.touched.clear()
        while self._underfilled and self._stages.last.shared.size:
            if 0 < len((worker := self._underfilled.popitem()[0]).sent) * 2 <= worker.window:
                self._top_up(worker)

    def _top_up(self, worker: Worker) -> None:
        if worker.steps or worker.due or worker.draining or worker.held or worker.state != READY:
            return
        stage = self._stages[worker.stage]  # after the check: a leaving worker's stage may be gone
        backlog = self.matching.backlog_for(worker, stage)
        short = worker.short if self._policy.distant else None
        if short is not None:
            if worker in self.recalled or worker.last.request.name not in short:
                return
            if not self._stages.last.shared.size:
                self._underfilled[worker] = None
        if backlog is None or worker.first.exclusive or worker.last.stopping:
            return
        room, is_shared = worker.window - len(worker.sent), backlog is stage.shared
        if is_shared:
            room = min(room, self._share_of(backlog.size + backlog.extra_items))
        elif backlog.peek().request.terms.pin is None:
            # Only some workers may take this lane's tasks, so no idle worker would cause a
            # revocation.
            return
        if stage.lanes and (worker.outdated or len(self.matching.choices(worker, stage)) > 1):
            room = min(room, 1)  # the task after this one may be in another backlog
        if tasks := backlog.take_ahead(room, short):
            stage.drop_if_empty(tasks[-1], backlog)
            lowest = self._lowest_ahead if self.ahead else NEVER
            self._lowest_ahead = min(lowest, tasks[-1].request.terms.priority)
            self.ahead[worker] = is_shared or self.ahead.get(worker, False)
            self._hand_over(worker, tasks)
            self._actions.append(Send(worker.identity, tasks))
            if not self._timers.is_set(worker, Alarm.STALL):
                self._timers.set(worker, Alarm.STALL, STALL_SECONDS)
            if short is not None and not self._stages.last.shared.size:
                self._underfilled[worker] = None

    def _share_of(self, count: int) -> int:
        """Distant workers may never all come, and a task that is left over costs a round trip."""
        if self._policy.distant:
            return math.ceil(count / len(self._roster.ready))
        return count // self._roster.size

    def is_well_supplied(self) -> bool:
        """Whether every worker holds enough short tasks for the pool to sleep for a moment."""
        if len(self.ahead) < self._roster.size or not self._stages.first.shared.size:
            return False
        return all(len(worker.sent) * 3 > worker.window >= 16 for worker in self.ahead)

    # Back from the workers.

    def check_stall(self, worker: Worker) -> None:
        left = worker.since + STALL_SECONDS + AHEAD_TRIPS * worker.round_trip - self._timers.now
        if worker in self.ahead and left > 0:
            self._timers.set(worker, Alarm.STALL, max(left, 1e-3))
        else:
            self.revoke_ahead(worker)

    def revoke_ahead(self, worker: Worker) -> None:
        if worker in self.ahead:
            self.revoke(worker)

    def revoke(self, worker: Worker) -> None:
        was_ahead = self.ahead.pop(worker, None) is not None
        worker.window = 1  # until it next finishes a task
        if was_ahead and self._policy.distant:
            self.recalled.add(worker)
            self._actions.append(Recall(worker.identity))
            seconds = RECALL_SECONDS + AHEAD_TRIPS * worker.round_trip
            self._timers.set(worker, Alarm.UNANSWERED, seconds)
        elif worker not in self.revoking and worker not in self.recalled:
            self.revoking.add(worker)
            self._actions.append(Revoke(worker.identity))

    def end_recall(self, worker: Worker) -> None:
        if worker in self.recalled and len(self._stages) > 1:
            self.touch_all()  # another worker may have been waiting to pass a set-up
        self.recalled.discard(worker)
        self._timers.clear(worker, Alarm.UNANSWERED)

    def take_back(self, worker: Worker, last_started: int | None) -> None:
        self.revoking.discard(worker)
        self.touched[worker] = None
        while worker.sent and last_started is not None and worker.last.number > last_started:
            task = worker.sent.popitem()[1]
            self._timers.clear(task)
            for waiting in task.live():
                self.enqueue(waiting)
            # Set-ups and swaps are given again anyway.
            if task.role not in (USER, CARRIER, SETUP, SWAP):
                worker.steps.appendleft(control_task(task.request, task.role))

    # Stopping.

    def interrupt(self, task: Task, cause: Cause) -> None:
        """Tell a running task to stop. Its worker is killed if it does not."""
        if task.stopping is None:
            self.send_interrupt(task)
        task.stopping = task.stopping or cause

    def send_interrupt(self, task: Task) -> None:
        """During a recall, this waits for the answer, which shows which task is running."""
        assert task.worker is not None
        if task.worker.state != LEAVING and task.worker not in self.recalled:
            self._actions.append(Interrupt(task.worker.identity, task.number))
            self._timers.clear(task)
            self._timers.set(task, Alarm.UNRESPONSIVE, self._policy.grace)

    def end_early(self, task: Task, cause: Cause) -> None:
        """End a running task now, without waiting for its worker, and stop it there.

        If it is in a batch, the batch goes on for as long as any of its items is wanted.
        """
        order = task.worker.find(task.number) if task.worker else None
        assert order is not None
        if order is task:
            order = self.stand_in_for(task)
        self._tasks.end(task, cause)
        if not order.live():
            self.interrupt(order, cause)

    def stand_in_for(self, order: Task) -> Task:
        """Replace an order with a placeholder, so that its task can end before the reply."""
        worker, number = order.worker, order.number
        assert worker is not None
        stand_in = Task(order.request, role=CARRIER, exclusive=True, members=[], state=SENT)
        stand_in.worker, stand_in.number = worker, number
        (worker.sent if number in worker.sent else worker.concurrent)[number] = stand_in
        return stand_in

    def drain(self, worker: Worker, why: str) -> None:
        """Replace a worker once its running tasks have ended."""
        worker.draining, worker.why = True, worker.why or why
        self.touched[worker] = None
        self.revoke_ahead(worker)

    def _stop_once_free(self, worker: Worker, why: str) -> None:
        if not worker.concurrent:
            self.stop(worker, why)

    def stop(self, worker: Worker, why: str) -> None:
        worker.why = worker.why or why
        self.forget(worker)
        self._stages.leave(worker)
        self._roster.stop(worker)

    def kill(self, worker: Worker, gently: bool = False, is_unresponsive: bool = False) -> None:
        why = "its task did not stop within grace" if is_unresponsive else worker.why
        worker.why = "" if self.halted or why is None else why
        self.forget(worker)
        self._roster.kill(worker, gently, is_unresponsive)

    def forget(self, worker: Worker) -> None:
        """Stop offering tasks to this worker."""
        self.idle.pop(worker, None)
        self.ahead.pop(worker, None)
        self._underfilled.pop(worker, None)
