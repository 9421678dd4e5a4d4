"""What follows when a worker replies, answers a revocation, or is lost."""

from collections.abc import Collection
from dataclasses import replace

from callq.backend import Recalled
from callq.scheduler import events
from callq.scheduler.builds import Builds
from callq.scheduler.dispatch import AHEAD_TRIPS, Dispatcher
from callq.scheduler.lifecycle import Lifecycle
from callq.scheduler.model import (
    CARRIER,
    DELAYED,
    LEAVING,
    READY,
    REPLAY,
    SENT,
    SETUP,
    STARTING,
    SWAP,
    USER,
    Task,
    Worker,
)
from callq.scheduler.rollout import Rollout
from callq.scheduler.sessions import Sessions
from callq.scheduler.state import State
from callq.scheduler.tasks import FAILURES, STOPS
from callq.scheduler.timers import Alarm
from callq.wire.messages import BUILD, DECLINED
from callq.wire.notices import Cause, Reply, Retrying, WorkerExit

# A worker is sent about this many seconds of work ahead, so long tasks are never sent ahead.
AHEAD_SECONDS = 0.005


class Outcomes:
    def __init__(
        self,
        state: State,
        dispatcher: Dispatcher,
        rollout: Rollout,
        builds: Builds,
        lifecycle: Lifecycle,
        sessions: Sessions,
    ) -> None:
        self._policy, self._timers, self._stages, self._tasks, self._roster, self._actions = state
        self._dispatcher, self._rollout, self._lifecycle = dispatcher, rollout, lifecycle
        self._builds, self._sessions = builds, sessions

    # While a task runs.

    def began(self, event: events.Began) -> None:
        task = self._roster.workers[event.identity].find(event.number)
        if task is not None and task.stopping is None and task.request.terms.timeout is not None:
            elapsed = 0.0 if event.at is None else self._timers.now - event.at
            self._timers.set(task, Alarm.TIMEOUT, task.request.terms.timeout - elapsed)

    def timed_out(self, order: Task) -> None:
        """Interrupt the order. If the backend cannot, fail its tasks now and let it run on."""
        tasks = [] if self._policy.can_interrupt else order.live()
        if tasks:
            self._timers.clear(order)
            order = self._dispatcher.stand_in_for(order)
        self._dispatcher.interrupt(order, Cause.TIMED_OUT)
        for task in tasks:
            self._fail(task, Cause.TIMED_OUT, None)

    def detached(self, event: events.Detached) -> None:
        worker = self._roster.workers[event.identity]
        if task := worker.sent.pop(event.number, None):
            worker.concurrent[event.number] = task
            self._dispatcher.touched[worker] = None
            for running in task.live():
                running.started = True
                running.note_wait(self._timers.now)

    def over_memory(self, event: events.OverMemory) -> None:
        self._rollout.recycle(self._roster.workers[event.identity], "it grew past max_memory")

    def unresponsive(self, task: Task) -> None:
        """A task was told to stop, and has had its grace."""
        worker = task.worker
        assert worker is not None and task.stopping is not None
        if not worker.sent or task.number in worker.sent or not worker.first.live():
            self._dispatcher.kill(worker, is_unresponsive=True)
        elif task.role is USER:  # the coroutine is not to blame: a plain function blocks the loop
            self._dispatcher.end_early(task, task.stopping)
        else:
            self._timers.set(task, Alarm.UNRESPONSIVE, max(self._policy.grace, 0.1))

    # Replies.

    def replied(self, reply: Reply) -> None:
        worker, dispatcher = self._roster.workers[reply.identity], self._dispatcher
        if (task := worker.sent.pop(reply.number, None)) is None:
            if (task := worker.concurrent.pop(reply.number, None)) is None:
                return None
            dispatcher.idle.pop(worker, None)  # so that its idle time starts now
            worker.coroutine_seconds = reply.seconds
        dispatcher.touched[worker] = None
        if len(worker.sent) < 2:
            dispatcher.ahead.pop(worker, None)
        policy = self._policy
        if policy.distant and reply.number == worker.lone_number:
            self._time_link(worker, reply)
        if task.role is USER:
            seconds = AHEAD_SECONDS + AHEAD_TRIPS * worker.round_trip
            fits = reply.seconds * policy.window < seconds
            worker.window = policy.window if fits else int(seconds / reply.seconds) or 1
            if policy.distant:
                (worker.short.add if worker.window > 1 else worker.short.discard)(task.request.name)
            if task.stopping is None and reply.failure is None and task.map is None:
                self._tasks.end(task, None, reply)
            else:
                self._finish(task, reply)
        else:
            self._timers.clear(task)
            if task.role is not CARRIER:
                return self._finish_step(worker, task, reply)
            self._finish_batch(task, reply)
        worker.finished += reply.failure != DECLINED
        if policy.concurrency == 1:  # the next task that was sent ahead has now begun
            worker.since = self._timers.now
        if worker.finished == policy.most_tasks:
            self._rollout.recycle(worker, "it had run max_tasks_per_child tasks")
        return None

    def _time_link(self, worker: Worker, reply: Reply) -> None:
        """Update the round trip. Large data and a busy caller inflate it, so it rises slowly."""
        seconds = max(self._timers.now - worker.since - reply.seconds, 1e-6)
        worker.round_trip = min(seconds, 1.25 * worker.round_trip or seconds)

    def _finish(self, task: Task, reply: Reply) -> None:
        if task.stopping is not None:
            self._fail(task, task.stopping, reply)
        elif reply.failure == DECLINED:
            self._dispatcher.decline(task)
        elif reply.failure is not None and self._retried(task, reply.failure):
            pass
        elif task.map is None or task.items is None:
            self._tasks.end(task, None, reply)
        else:
            done = reply.done or len(task.items)
            task.map.seconds = reply.seconds / done
            if done < len(task.items):  # the chunk ran out of time, and handed back the rest
                self._tasks.end(task.split(done), None, reply)
                self._dispatcher.enqueue(task)
            else:
                self._tasks.end(task, None, reply)

    def _finish_batch(self, carrier: Task, reply: Reply) -> None:
        """Split a batch's reply. Its outcome has (failure, outcome, frame count) for each item."""
        start = 0
        for position, member in enumerate(carrier.members or ()):
            own = reply
            if reply.failure is None:
                failure, outcome, count = reply.outcome[position]
                frames, start = reply.frames[start : start + count], start + count
                own = replace(reply, failure=failure, outcome=outcome, frames=frames)
            if member.state is SENT:
                member.stopping = carrier.stopping
                self._finish(member, own)

    def _finish_step(self, worker: Worker, step: Task, reply: Reply) -> None:
        if step.role is SWAP:
            self._dispatcher.touch_all()  # a build may have been waiting for its turn
            if reply.failure is None and step.stopping is None:
                self._rollout.built(worker, step)
            else:
                self._rollout.fail_swap(step.request, step.stopping or Cause.SETUP_FAILED, reply)
            return
        if is_build := step.request.kind == BUILD:
            self._builds.ended(worker, step, reply)
        if not is_build and (step.stopping is not None or reply.failure is not None):
            self._fail_step(worker, step, reply)
        elif step.role is SETUP and worker.state == READY and not worker.draining:
            self._stages[step.stage].proven = True
            self._stages.enter(worker, self._stages[step.stage + 1])
        elif worker.state == STARTING and not worker.steps and not worker.draining:
            self._roster.move(worker, READY)
            self._lifecycle.announce(worker, None, None)
            self._rollout.active |= bool(worker.due)

    def _fail_step(self, worker: Worker, step: Task, reply: Reply) -> None:
        if step.role is SETUP and step.stage in self._stages:
            cause = step.stopping or Cause.SETUP_FAILED
            self._lifecycle.fail_setup(self._stages[step.stage], cause, reply)
        elif step.role is REPLAY and worker.state == STARTING and reply.failure is not None:
            worker.failure = reply
            self._roster.fail_start(worker.index, reply)
            if self._roster.ready or worker.index in self._roster.outages:
                message = f"worker {worker.index} could not start: {reply.outcome['summary']}"
                self._dispatcher.log_error(step.request.client, worker, message)
        self._dispatcher.drain(worker, "a set-up failed in it, or its code was stale")

    def _fail(self, task: Task, cause: Cause, detail: Reply | WorkerExit | None) -> None:
        if not self._retried(task, FAILURES.get(cause, ())):
            self._tasks.end(task, cause, detail)

    def _retried(self, task: Task, failure: Collection[str]) -> bool:
        if self._dispatcher.halted or (delay := self._tasks.retry_delay(task, failure)) is None:
            return False
        assert task.worker is not None
        request, error = task.request, next(iter(failure))
        notice = Retrying(
            request.client, request.name, task.attempt, task.worker.index, error, delay
        )
        self._actions.append(notice)
        task.note_wait(self._timers.now)
        task.attempt, task.started, task.last_index = task.attempt + 1, True, task.worker.index
        task.worker = task.stopping = task.withdrawn = None
        self._timers.clear(task)
        if delay:
            task.move(DELAYED)
            self._stages[task.stage].delayed.add(task)
            self._timers.set(task, Alarm.RETRY, delay)
        else:
            self._dispatcher.enqueue(task)
        return True

    # Revocations and exits.

    def revoked(self, event: events.Revoked | Recalled) -> None:
        if (worker := self._roster.workers.get(event.identity)) is None:
            return
        self._dispatcher.take_back(worker, event.last_started)
        for order in list(worker.sent.values()):  # these have started; all but the last have ended
            for task in order.live():
                task.count_as_started()
                if task.withdrawn in STOPS and order is worker.last:
                    self.stop(task)

    def recalled(self, event: Recalled) -> None:
        self._dispatcher.end_recall(worker := self._roster.workers[event.identity])
        self.revoked(event)
        if worker.sent and worker.last.stopping is not None:
            self._dispatcher.send_interrupt(worker.last)

    def stop(self, task: Task) -> None:
        """Stop a running task that has been withdrawn."""
        assert task.withdrawn is not None
        if task.withdrawn is Cause.EXPIRED or task.request.terms.batching is not None:
            self._dispatcher.end_early(task, task.withdrawn)
        else:
            self._dispatcher.interrupt(task, task.withdrawn)

    def lost(self, worker_exit: WorkerExit) -> None:
        """Requeue the orders that a dead worker had not started, and fail or retry the rest."""
        worker = self._roster.workers[worker_exit.identity]
        self._lifecycle.announce(
            worker, worker_exit, worker.why if worker.state == LEAVING else None
        )
        self._dispatcher.forget(worker)
        self._dispatcher.end_recall(worker)
        self._roster.remove(worker, worker_exit)
        self._stages.leave(worker)
        self._dispatcher.take_back(worker, worker_exit.last_started)
        orders = [*worker.sent.values(), *worker.concurrent.values()]
        self._sessions.lose(worker, orders)
        for holder in (worker.sent, worker.concurrent, worker.steps):
            holder.clear()
        for order in orders:
            cause = order.stopping or Cause.CRASHED
            self._timers.clear(order)
            for task in order.live():
                self._fail(task, cause, worker_exit)
            if order.role is SWAP:
                self._rollout.fail_swap(order.request, cause, worker_exit)
            elif order.role is SETUP and (stage := self._stages.get(order.stage)):
                self._lifecycle.fail_setup(stage, cause, worker_exit)
            elif order.request.kind == BUILD:
                self._builds.crashed(worker, order, worker_exit)
        self._sessions.fail_waiting(worker)
