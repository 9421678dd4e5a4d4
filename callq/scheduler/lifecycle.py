"""Decisions about the pool as a whole: its clients, its size, its set-ups, and its end.

`review` looks at all of these after each round of events. Each is a question about the present
state, so none depends on the order in which things happened.
"""

from dataclasses import replace

from callq.backend import Joined
from callq.scheduler.builds import Builds
from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.model import LAUNCHING, LEAVING, REPLAY, STARTING, Task, Worker
from callq.scheduler.rollout import Rollout
from callq.scheduler.stages import Stage
from callq.scheduler.state import State
from callq.scheduler.timers import Alarm
from callq.wire import requests
from callq.wire.messages import BUILD, CONFIGURE, FORGET
from callq.wire.notices import Cause, Closed, Released, Reply, Resized, WorkerChanged, WorkerExit
from callq.wire.requests import Submit


class Lifecycle:
    def __init__(
        self, state: State, dispatcher: Dispatcher, builds: Builds, rollout: Rollout
    ) -> None:
        self._policy, self._timers, self._stages, self._tasks, self._roster, self._actions = state
        self._dispatcher, self._builds, self._rollout = dispatcher, builds, rollout
        self.dormant = self._policy.dormant
        self.clients: dict[int, Submit] = {}  # each client's settings, as a step for new workers
        self._former: dict[int, Submit] = {}  # the same, for former clients whose set-ups remain
        self.closing: dict[int, list[int]] = {}  # by client: tasks that may not have ended
        self.awaiting_ready: dict[Task, None] = {}
        self.over = False  # the last client has closed, and the last worker has gone

    def needs_review(self) -> bool:
        roster, stages = self._roster, self._stages
        return bool(
            roster.vacant
            or stages.first.lanes
            or stages.first is not stages.last
            or self.closing
            or self.awaiting_ready
            or roster.failures
        )

    def review(self) -> None:
        dispatcher = self._dispatcher
        while not dispatcher.revoking and (self._fail_unstartable() or self._settle_setup()):
            self._rollout.review(self.dormant)
            dispatcher.dispatch()
        if self.awaiting_ready:
            self._check_readiness()
        if self.closing:
            self._close_finished_clients()
        if self._is_wanted() and not dispatcher.halted and not self.dormant:
            self._launch()

    # Clients.

    def join(self, request: requests.Join) -> None:
        self.configure(requests.Configure(request.client, request.settings))
        self._roster.reset_failures()  # whatever kept workers from starting may have passed
        if request.failure is not None:
            self._roster.fail_launches(request.failure)
        if (setup := request.initializer) is not None and setup.task.kind == BUILD:
            self._builds.add(setup, 0)  # a resource from a named pool's earlier process
        elif setup is not None:
            self._stages.replay.append(setup)

    def configure(self, request: requests.Configure) -> None:
        step = Submit(request.client, 0, (request.settings, ()), kind=CONFIGURE)
        self.clients[request.client] = step
        self._tell_all(replace(step, call=(request.settings, request.reloaded)))

    def _tell_all(self, step: Submit) -> None:
        for worker in self._roster.workers.values():
            self._dispatcher.add_step(worker, step)

    def is_open(self, client: int) -> bool:
        return client in self.clients and client not in self.closing

    def close(self, client: int) -> None:
        if self.is_open(client):
            self.closing[client] = [task.request.id for task in self._tasks.of_client(client)]
            self._dispatcher.flush_batches()

    def terminate(self, request: requests.Terminate) -> None:
        self.halt()
        for worker in self._roster.workers.values():
            self._dispatcher.kill(worker, request.gently)

    def halt(self) -> None:
        """Close every client, and start nothing more."""
        for client in self.clients:
            self.close(client)
        self._dispatcher.halted = True
        self.end_readiness(Cause.CANCELLED)
        for swap in list(self._rollout.swaps):
            self._rollout.fail_swap(swap.task, Cause.CANCELLED)
        for stage in self._stages.values():
            for task in [*stage.waiting(), *stage.delayed]:
                self._tasks.end(task, Cause.CANCELLED)
            self.fail_setup(stage, Cause.CANCELLED)
        for worker in self._roster.workers.values():
            if worker.sent and worker.last.live():
                self._dispatcher.revoke(worker)

    def _is_wanted(self) -> bool:
        return bool(self._tasks.by_id) or len(self.closing) < len(self.clients)

    def _close_finished_clients(self) -> None:
        """Close the clients that have no tasks left. The last waits until the workers are gone."""
        if not self._is_wanted():
            for worker in list(self._roster.workers.values()):
                if worker.state != LEAVING:
                    self._dispatcher.stop(worker, "")
            self.over = not self._roster.workers
            return
        for client, ids in list(self.closing.items()):
            while ids and ids[-1] not in self._tasks.by_id:
                ids.pop()
            if not ids and len(self.clients) > 1:
                self._remove(client)

    def _remove(self, client: int) -> None:
        del self.closing[client]
        self._former[client] = self.clients.pop(client)
        self._stages.turns.pop(client, None)
        sessions = (each for each in self._tasks.sessions.values() if each.key is None)
        self._tasks.emptied_sessions += [each for each in sessions if each.client == client]
        self._actions.append(Closed(client, self._roster.crashes))
        for former in self._former.keys() - {setup.client for setup in self._stages.in_force()}:
            del self._former[former]
            self._tell_all(Submit(former, 0, ("client", former), kind=FORGET))

    # Workers coming and going.

    def _launch(self) -> None:
        roster, first, last = self._roster, self._stages.first, self._stages.last
        demand = sum(stage.demand(roster.size) for stage in {first, last})
        if (first is not last or self._rollout.swaps) and not roster.ready:
            demand = max(demand, 1)
        elastic = len(self.closing) == len(self.clients) or self._policy.idle_timeout is not None
        if self._timers.is_set(roster, Alarm.STOP):  # the program is probably about to end
            elastic, demand = True, 0 if roster.ready else demand
        pinned = [*self._pinned_indices(), *self._rollout.awaited]
        roster.launch(demand, pinned, on_demand=elastic and not self.awaiting_ready)
        stranded = first is not last and first.demand(1) and not first.workers
        if stranded and roster.ready and len(roster.ready) == len(roster.workers):
            # A task of the first stage has lost its worker, and all the others are past the set-up.
            self._dispatcher.drain(
                min(roster.ready, key=lambda worker: worker.index),
                "a task needed a worker from before a set-up",
            )
            self._dispatcher.dispatch()

    def _pinned_indices(self) -> list[int]:
        """The indices at which some task or session waits for that very worker."""
        return [*self._stages.first.pinned, *self._stages.last.pinned, *self._roster.unbound]

    def joined(self, event: Joined) -> None:
        if (worker := self._roster.workers[event.identity]).state == LAUNCHING:
            worker.pid = event.pid
            self._roster.move(worker, STARTING)
            self._roster.bind_sessions(worker)
            self._stages.enter(worker, self._stages.first)
            for step in (*self.settings(), *self._builds.replay_for(worker)):
                self._dispatcher.add_step(worker, step, REPLAY)

    def settings(self) -> list[Submit]:
        return [*self.clients.values(), *self._former.values()]

    def announce(self, worker: Worker, worker_exit: WorkerExit | None, why: str | None) -> None:
        for position, client in enumerate(self.clients):
            self._actions.append(
                WorkerChanged(client, worker.index, worker.pid, worker_exit, why, not position)
            )

    def resize(self, request: requests.Resize) -> None:
        self._roster.resize(request.size)
        self._actions += [
            Resized(each, request.size) for each in self.clients if each != request.client
        ]
        self._roster.reset_failures()
        for worker in list(self._roster.workers.values()):
            self._dispatcher.touched[worker] = None
            if worker.index >= request.size:
                self._dispatcher.revoke_ahead(worker)
                if worker.state == LAUNCHING and worker.index not in self._pinned_indices():
                    self._dispatcher.stop(worker, "the queue was made smaller")

    def restart(self, _: requests.Restart) -> None:
        self._builds.clear_crashes()
        self._roster.reset_failures()
        self._rollout.restart()

    def check_idle(self, worker: Worker) -> None:
        """Stop a worker that has been idle or launching for `idle_timeout`, unless needed."""
        roster, stages, absent = self._roster, self._stages, worker.state == LAUNCHING
        if worker.sessions or worker.concurrent or not (absent or worker in self._dispatcher.idle):
            return
        needed = self.awaiting_ready or stages.first is not stages.last or stages.last.demand(1)
        if needed or self._rollout.swaps or worker.index in self._pinned_indices() or worker.steps:
            self._timers.set(worker, Alarm.IDLE, max(self._policy.idle_timeout or 0, 0.01))
        elif len(roster.ready) + absent > self._policy.minimum:
            self._dispatcher.stop(worker, "it had been idle for idle_timeout")

    def _fail_unstartable(self) -> bool:
        """End the tasks whose workers will never start. Returns whether a set-up was among them."""
        roster, first = self._roster, self._stages.first
        if not roster.failures:
            return False
        unstartable = roster.is_unstartable()
        failed_indices = {
            index for index in first.pinned if index not in roster.at and roster.failure(index)
        }
        for task in first.waiting() if unstartable or failed_indices else ():
            if unstartable if (pin := task.request.terms.pin) is None else pin in failed_indices:
                self._tasks.end(task, Cause.NOT_STARTED, roster.failure(pin or 0))
        for swap in list(self._rollout.swaps) if unstartable else ():
            self._rollout.fail_swap(swap.task, Cause.NOT_STARTED, roster.failure(0))
        if not unstartable or first.setup is None:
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

    def fail_setup(
        self, stage: Stage, cause: Cause, detail: Reply | WorkerExit | None = None
    ) -> None:
        """Fail a set-up, and replace every worker that has begun it, so that all stay alike."""
        if (setup := stage.setup) is None:
            return
        for worker in self._roster.ready:
            if runs_it := worker.sent and worker.first.request is setup.task:
                self._dispatcher.interrupt(worker.first, Cause.INTERRUPTED)
            if runs_it or worker.stage > stage.number:
                self._dispatcher.drain(worker, "it had run a set-up that failed")
        stage.setup = None
        self._tasks.end(self._tasks.by_id[setup.task.id], cause, detail)
        self._actions.append(Released(setup.client, setup.task.id))

    # Readiness.

    def _check_readiness(self) -> None:
        roster = self._roster
        if roster.failures:
            self.end_readiness(Cause.NOT_STARTED, next(iter(roster.failures.values())))
        elif self._stages.first is self._stages.last and roster.is_complete():
            self.end_readiness(None)

    def end_readiness(self, cause: Cause | None, detail: Reply | WorkerExit | None = None) -> None:
        tasks, self.awaiting_ready = self.awaiting_ready, {}
        for task in tasks:
            self._tasks.end(task, cause, detail)
