"""Decisions about the pool as a whole: launching, set-ups, readiness and closing.

`review` looks at all of these after each round of events. Each is a question about the present
state, so none depends on the order in which things happened.
"""

from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.events import Action
from callq.scheduler.model import (
    LAUNCHING,
    LEAVING,
    REPLAY,
    STARTING,
    USER,
    Policy,
    Task,
    Worker,
    control_task,
)
from callq.scheduler.roster import Roster
from callq.scheduler.stages import Stage, Stages
from callq.scheduler.tasks import Tasks
from callq.scheduler.timers import Alarm, Timers
from callq.wire.notices import Cause, Closed, Loss, Released, Reply
from callq.wire.requests import Submit


class Lifecycle:
    def __init__(
        self,
        policy: Policy,
        tasks: Tasks,
        stages: Stages,
        roster: Roster,
        dispatcher: Dispatcher,
        timers: Timers,
        actions: list[Action],
    ) -> None:
        self._policy, self._tasks, self._stages, self._roster = policy, tasks, stages, roster
        self._dispatcher, self._timers, self._actions = dispatcher, timers, actions
        self.dormant = policy.dormant
        self.clients: dict[int, Submit] = {}  # each one's settings, as a task for new workers
        self.closing: dict[int, list[int]] = {}  # by client: tasks that may not have ended
        self.awaiting_ready: dict[Task, None] = {}
        self.over = False  # the last client has closed, and the last worker has gone

    def needs_review(self) -> bool:
        roster, stages = self._roster, self._stages
        return bool(
            roster.vacant
            or stages.first.pinned
            or stages.first is not stages.last
            or self.closing
            or self.awaiting_ready
            or roster.failures
        )

    def review(self) -> None:
        dispatcher = self._dispatcher
        while not dispatcher.revoking and (self._fail_the_hopeless() or self._settle_setup()):
            dispatcher.touched.update(dict.fromkeys(dispatcher.parked))
            dispatcher.parked.clear()
            dispatcher.dispatch()
        if self.awaiting_ready:
            self._check_readiness()
        if self.closing:
            self._close_finished_clients()
        if self._is_wanted() and not dispatcher.halted and not self.dormant:
            self._launch()

    # Workers coming and going.

    def _is_wanted(self) -> bool:
        return bool(self._tasks.by_id) or len(self.closing) < len(self.clients)

    def _launch(self) -> None:
        roster, first, last = self._roster, self._stages.first, self._stages.last
        demand = sum(stage.shared.size + stage.shared.extra_items for stage in {first, last})
        if first is not last and not roster.ready:
            demand = max(demand, 1)
        all_closing = len(self.closing) == len(self.clients)
        elastic = all_closing or self._policy.idle_timeout is not None
        named = [*first.pinned, *last.pinned, *roster.unbound]
        roster.launch(demand, named, on_demand=elastic and not self.awaiting_ready)
        stranded = first is not last and first.shared.size and not first.workers
        if stranded and roster.ready and len(roster.ready) == len(roster.workers):
            # Its worker is gone for good, and the others are past the set-up that it precedes.
            self._dispatcher.drain(min(roster.ready, key=lambda worker: worker.index))
            self._dispatcher.dispatch()

    def welcome(self, worker: Worker, pid: int) -> None:
        self._roster.move(worker, STARTING)
        self._roster.bind_sessions(worker)
        self._stages.enter(worker, self._stages.first)
        steps = [*self.clients.values(), *(setup.task for setup in self._stages.replay)]
        worker.pid = pid
        worker.steps.extend(control_task(request, REPLAY) for request in steps)
        self._dispatcher.touched[worker] = None

    def is_named(self, index: int) -> bool:
        """Whether some task or session waits for a worker at this very index."""
        first, last = self._stages.first, self._stages.last
        return index in first.pinned or index in last.pinned or index in self._roster.unbound

    def check_idle(self, worker: Worker) -> None:
        """The idle timeout has passed since it was launched, or last fell idle."""
        roster, stages, absent = self._roster, self._stages, worker.state == LAUNCHING
        if worker.sessions or not (absent or worker in self._dispatcher.idle):
            return
        needed = self.awaiting_ready or stages.first is not stages.last or stages.last.shared.size
        if needed or self.is_named(worker.index) or worker.steps:
            self._timers.set(worker, Alarm.IDLE, max(self._policy.idle_timeout or 0, 0.01))
        elif len(roster.ready) + absent > self._policy.minimum:
            self._dispatcher.stop(worker)

    def _fail_the_hopeless(self) -> bool:
        """End what waits for workers that will never start. Returns whether that was a set-up."""
        roster, first = self._roster, self._stages.first
        if not roster.failures:
            return False
        for index in list(first.pinned):
            if index not in roster.at and (failure := roster.failure(index)):
                for task in first.pinned[index].tasks():
                    self._tasks.end(task, Cause.NOT_STARTED, failure)
        if not roster.is_hopeless():
            return False
        for task in first.shared.tasks():
            self._tasks.end(task, Cause.NOT_STARTED, roster.failure(0))
        if first.setup is None:
            return False
        self.fail_setup(first, Cause.NOT_STARTED, roster.failure(0))
        return True

    # Set-ups.

    def _settle_setup(self) -> bool:
        """Drop the first stage if nothing needs it any more. Returns whether it did."""
        stage, roster = self._stages.first, self._roster
        if stage is self._stages.last or stage.has_tasks or stage.workers:
            return False
        if stage.setup is not None:
            expected = self._policy.prompt and any(w.state == LAUNCHING for w in roster.coming)
            if expected or not (stage.proven or self.dormant):
                return False
            self._tasks.end(self._tasks.by_id[stage.setup.task.id], None)
        for replaced in self._stages.drop_first():
            self._actions.append(Released(replaced.client, replaced.task.id))
        return True

    def fail_setup(self, stage: Stage, cause: Cause, detail: Reply | Loss | None) -> None:
        """Every worker that has run it, or begun to, is replaced: there is never a mix."""
        if (setup := stage.setup) is None:
            return
        stage.setup = None
        for worker in self._roster.ready:
            runs_it = worker.sent and worker.first.request is setup.task
            if runs_it or worker.stage > stage.number:
                self._dispatcher.drain(worker)
        self._tasks.end(self._tasks.by_id[setup.task.id], cause, detail)
        self._actions.append(Released(setup.client, setup.task.id))

    # Readiness.

    def _check_readiness(self) -> None:
        roster = self._roster
        if roster.failures:
            self.end_readiness(Cause.NOT_STARTED, next(iter(roster.failures.values())))
        elif self._stages.first is self._stages.last and roster.is_complete():
            self.end_readiness(None)

    def end_readiness(self, cause: Cause | None, detail: Reply | Loss | None = None) -> None:
        tasks, self.awaiting_ready = self.awaiting_ready, {}
        for task in tasks:
            self._tasks.end(task, cause, detail)

    # Closing.

    def spared(self) -> set[Task]:
        """Tasks that only an interpreter's start-up keeps from running.

        The standard pools count these as started, so `cancel_futures` leaves them.
        """
        if not self._policy.prompt or self._stages.replay or self._roster.ready:
            return set()
        first = self._stages.first.shared.tasks()[: self._roster.size]
        return {task for task in first if task.map is None}

    def close(self, client: int) -> None:
        if client in self.clients and client not in self.closing:
            self.closing[client] = [task.request.id for task in self._tasks.of_client(client)]

    def is_open(self, client: int) -> bool:
        return client in self.clients and client not in self.closing

    def halt(self) -> None:
        """Close every client, and start nothing more."""
        for client in self.clients:
            self.close(client)
        self._dispatcher.halted = True
        self.end_readiness(Cause.CANCELLED)
        for stage in self._stages.values():
            for task in list(stage):
                self._tasks.end(task, Cause.CANCELLED)
            self.fail_setup(stage, Cause.CANCELLED, None)
        for worker in self._roster.workers.values():
            if worker.sent and worker.last.role is USER:
                self._dispatcher.revoke(worker)

    def _close_finished_clients(self) -> None:
        """The last one to finish takes the workers with it, and hears only once they are gone."""
        roster = self._roster
        if not self._is_wanted():
            for worker in list(roster.workers.values()):
                if worker.state != LEAVING:
                    self._dispatcher.stop(worker)
            self.over = not roster.workers
            return
        for client, ids in list(self.closing.items()):
            while ids and ids[-1] not in self._tasks.by_id:
                ids.pop()
            if not ids and len(self.clients) > 1:
                del self.closing[client], self.clients[client]
                self._actions.append(Closed(client, roster.crashes))
