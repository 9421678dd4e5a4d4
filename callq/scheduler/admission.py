"""Admits and withdraws clients' tasks, and keeps each stream within reach of its reader."""

from callq.scheduler import events
from callq.scheduler.builds import Builds
from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.lifecycle import Lifecycle
from callq.scheduler.model import (
    READINESS,
    SETUP,
    SWAP,
    StreamRecord,
    Task,
)
from callq.scheduler.outcomes import Outcomes
from callq.scheduler.rollout import Rollout
from callq.scheduler.sessions import Sessions
from callq.scheduler.state import State
from callq.scheduler.tasks import STOPS
from callq.scheduler.timers import Alarm
from callq.wire import requests
from callq.wire.messages import BUILD, STREAM_WINDOW
from callq.wire.notices import Cause
from callq.wire.requests import Submit

# A stream that holds up a shutdown is stopped once its reader has taken nothing for this long.
UNREAD_SECONDS = 1.0
# After an error has ended the program, tasks wait this long for workers that may never come.
GIVE_UP_SECONDS = 5.0


class Admission:
    def __init__(
        self,
        state: State,
        dispatcher: Dispatcher,
        builds: Builds,
        rollout: Rollout,
        lifecycle: Lifecycle,
        sessions: Sessions,
        outcomes: Outcomes,
    ) -> None:
        self._policy, self._timers, self._stages, self._tasks, self._roster, self._actions = state
        self._dispatcher, self._builds, self._rollout = dispatcher, builds, rollout
        self._lifecycle, self._sessions, self._outcomes = lifecycle, sessions, outcomes

    # Admitting.

    def submit(self, request: Submit) -> None:
        limit, lifecycle = self._policy.most_pending, self._lifecycle
        may_be_late = lifecycle.closing or request.terms.session
        if (may_be_late or request.client not in lifecycle.clients) and self._is_too_late(request):
            return
        if (terms := request.terms).key is not None:
            self._sessions.join(request, terms.key)
        elif terms.affinity is not None and terms.pin is None:
            request.home = self._dispatcher.affinities.home_of(terms.affinity)
        if request.expires is not None and request.expires <= self._timers.now:
            self._tasks.end(self._tasks.add(request), Cause.EXPIRED)  # at once, so it takes no room
        elif limit and request.terms.refusable and request.items is None and self._is_full(request):
            self._tasks.reject(request, Cause.REFUSED)
        else:
            lifecycle.dormant = False
            self._dispatcher.enqueue(self._tasks.add(request))

    def lent(self, event: events.Lent) -> None:
        worker = self._roster.workers[event.identity]
        del self._dispatcher.idle[worker]
        self._dispatcher.assign(worker, self._tasks.add(event.request))
        worker.since = event.request.at

    def set_up(self, request: requests.SetUp) -> None:
        if self._is_too_late(request.task):
            return
        task = self._tasks.add(request.task, SETUP)
        if request.task.kind == BUILD:  # no future awaits a resource; its tasks get the error
            self._builds.add(request, task.place)
            self._rollout.active = True
            self._tasks.end(task, None)
        else:
            self._dispatcher.flush_batches()
            self._stages.append(request)
            self._dispatcher.idle.clear()

    def swap(self, request: requests.Swap) -> None:
        if not self._is_too_late(request.task):
            self._tasks.add(request.task, SWAP)
            self._rollout.add_swap(request)

    def await_ready(self, request: requests.AwaitReady) -> None:
        if not self._is_too_late(task := Submit(request.client, request.id, at=self._timers.now)):
            self._lifecycle.awaiting_ready[self._tasks.add(task, READINESS)] = None
            self._lifecycle.dormant = False

    def _is_too_late(self, request: Submit) -> bool:
        """A request can lose a race with the closing of its queue or its session.

        A session may also be from an earlier pool, whose process was lost.
        """
        is_open, session = self._lifecycle.is_open(request.client), request.terms.session
        if is_open and (not session or session in self._tasks.sessions):
            return False
        self._tasks.reject(request, Cause.STATE_LOST if is_open else Cause.CANCELLED)
        return True

    def _is_full(self, request: Submit) -> bool:
        """A task that a worker is free for does not wait, so it is never refused."""
        if len(self._tasks.by_id) < (limit := self._policy.most_pending or 0):
            return False
        self._dispatcher.dispatch()
        if self.count_pending() < limit:
            return False
        backlog = self._stages.last.backlog_of(request)  # a batch may be waiting to fill up
        is_crowded = backlog is not None and backlog.size >= limit
        return is_crowded or not self._dispatcher.has_worker_for(request)

    def count_pending(self) -> int:
        """The user's tasks that have not started. What is left of a map counts as one."""
        chunks = sum(len(run.parts) - 1 for run in self._tasks.maps)
        setups = sum(stage.setup is not None for stage in self._stages.values())
        control = setups + len(self._rollout.swaps) + len(self._lifecycle.awaiting_ready)
        running = sum(len(worker.running()) for worker in self._roster.workers.values())
        return len(self._tasks.by_id) + chunks - control - running

    # Withdrawing.

    def withdraw(self, request: requests.Withdraw) -> None:
        for task in self._tasks.parts(request.client, request.ids):
            self._withdraw(task, Cause.INTERRUPTED if request.interrupt else Cause.CANCELLED)

    def abandon(self, request: requests.Abandon) -> None:
        if request.id not in self._tasks.by_id:
            self._tasks.reject(Submit(request.client, request.id), Cause.CANCELLED)
        self.withdraw(requests.Withdraw(request.client, [request.id], interrupt=True))

    def expire(self, request: Submit) -> None:
        for task in self._tasks.parts(request.client, [request.id]):
            self._withdraw(task, Cause.EXPIRED)

    def _withdraw(self, task: Task, cause: Cause) -> None:
        # Any backend can stop a stream, between two items, and any can give up on a late task.
        is_stoppable = self._policy.can_interrupt or task.stream is not None
        can_stop = cause is Cause.EXPIRED or (cause in STOPS and is_stoppable)
        if task.role is SWAP or task.role is SETUP:
            if can_stop and task.role is SWAP:
                self._rollout.fail_swap(task.request, cause)
            elif can_stop:
                self._lifecycle.fail_setup(self._stages[task.stage], cause)
        elif task.worker is None:
            if cause in STOPS or not task.started:
                self._lifecycle.awaiting_ready.pop(task, None)
                self._tasks.end(task, cause if cause is Cause.EXPIRED else Cause.CANCELLED)
                if task.last_index is not None:  # a worker may have been waiting for its retry
                    self._dispatcher.touch_all()
        elif can_stop or not task.started:
            task.withdrawn = cause if can_stop else task.withdrawn or Cause.CANCELLED
            is_given_up = cause is Cause.EXPIRED and not self._policy.can_interrupt
            if task.number in task.worker.sent and not is_given_up:
                # The answer shows whether the task has started.
                self._dispatcher.revoke(task.worker)
                if can_stop and task.worker in self._dispatcher.recalled:  # that answer may be slow
                    self._outcomes.stop(task)
            else:
                self._outcomes.stop(task)

    def close(self, request: requests.Close) -> None:
        self._lifecycle.close(request.client)
        prompt = self._policy.prompt
        if request.cancel or not (prompt or request.dropped):
            self._dispatcher.dispatch()
            spared = self._spared()
            for task in self._tasks.of_client(request.client):
                # Cancel `ready()` too, if the workers may never come.
                if (
                    not prompt if task.role is READINESS else request.cancel
                ) and task not in spared:
                    self._withdraw(task, Cause.CANCELLED)
        if request.failed and not prompt:
            self._timers.set(request.client, Alarm.GIVE_UP, GIVE_UP_SECONDS)

    def leave(self, request: requests.Leave) -> None:
        self._lifecycle.close(request.client)
        for task in self._tasks.of_client(request.client):
            if task.role is not SETUP and task.role is not SWAP:
                self._withdraw(task, Cause.INTERRUPTED)

    def _spared(self) -> set[Task]:
        """Tasks that only an interpreter's start-up keeps from running.

        The standard pools count these as started, so `cancel_futures` leaves them.
        """
        if not self._policy.prompt or self._stages.replay or self._roster.ready:
            return set()
        first = self._stages.first.shared.tasks()[: self._roster.size]
        return {task for task in first if task.map is None}

    def give_up(self, client: int) -> None:
        if all(worker.is_free for worker in self._roster.workers.values()):
            self._lifecycle.halt()
        else:
            self._timers.set(client, Alarm.GIVE_UP, GIVE_UP_SECONDS)

    # Streams.

    def taken(self, request: requests.Taken) -> None:
        if (task := self._tasks.by_id.get(request.id)) and task.worker and (stream := task.stream):
            stream.taken = max(stream.taken, request.items)
            if stream.taken - stream.granted >= STREAM_WINDOW // 2:
                stream.granted, limit = stream.taken, stream.taken + STREAM_WINDOW
                self._actions.append(events.Allow(task.worker.identity, task.number, limit))
            self._watch_reader(task, stream)

    def yielded(self, event: events.Yielded) -> None:
        task = self._roster.workers[event.identity].find(event.number)
        if task is not None and task.stream is not None:
            task.stream.made += 1
            self._watch_reader(task, task.stream)

    def hurry(self, request: requests.Hurry) -> None:
        self._dispatcher.flush_batches()
        for task in self._tasks.parts(request.client, request.ids):
            if task.stream is not None and not task.stream.hurried:
                task.stream.hurried = True
                self._watch_reader(task, task.stream)

    def _watch_reader(self, task: Task, stream: StreamRecord) -> None:
        if stream.hurried and stream.made >= stream.granted + STREAM_WINDOW:
            # An inline stream's reader can only be the thread that is waiting for it.
            self._timers.set(task, Alarm.UNREAD, 0.0 if self._policy.inline else UNREAD_SECONDS)
        elif stream.hurried:
            self._timers.clear(task, Alarm.UNREAD)
