"""Which waiting task a worker may run next, and which resource it may build. It changes nothing."""

from collections.abc import Hashable

from callq.scheduler.backlog import PRIORITY_STEP, Backlog
from callq.scheduler.lanes import Lane
from callq.scheduler.model import READY, SWAP, Resource, Task, Worker
from callq.scheduler.stages import Home, Stage
from callq.scheduler.state import State
from callq.scheduler.timers import Alarm


class Matching:
    def __init__(self, state: State) -> None:
        self._policy, self._timers, self._stages, self._tasks, self._roster, _ = state

    # Tasks.

    def backlog_for(self, worker: Worker, stage: Stage) -> Backlog | None:
        """The backlog that holds the worker's next task, or None."""
        if not stage.lanes and not worker.declined:
            return stage.shared if stage.shared.size and worker.index < self._roster.size else None
        backlog = self._stages.next_of(self.choices(worker, stage))
        # A worker that clashes with its next task takes no other, or that task could wait for ever.
        return None if backlog is None or self._clashes(worker, backlog.peek()) else backlog

    def choices(self, worker: Worker, stage: Stage) -> list[Backlog]:
        is_surplus = worker.index >= self._roster.size
        found = [stage.shared] if stage.shared.size and not is_surplus else []
        for owner in (worker.index,) if is_surplus else (worker.index, Home(worker.index), None):
            for lane in stage.lanes.get(owner, {}).values():
                if self.may_run(worker, lane.needs, owner if type(owner) is int else None):
                    found += lane.choices()
        if worker.outdated:
            return [each for each in found if not self._is_for_replacement(worker, each.peek())]
        return found

    def overdue(self, stage: Stage) -> list[tuple[Lane, Backlog]]:
        """The backlogs whose first task need not wait for its home worker any longer.

        No task waits for a worker that is gone, or while a set-up waits behind it.
        """
        found = []
        for home in (owner for owner in stage.lanes if type(owner) is Home):
            is_there = home.worker < self._roster.size and home.worker in self._roster.at
            may_wait = is_there and stage is self._stages.last
            for lane in stage.lanes[home].values():
                found += [
                    (lane, backlog)
                    for backlog in lane.choices()
                    if not (may_wait and self._timers.is_set(backlog.peek(), Alarm.AFFINITY_WAIT))
                ]
        return found

    def overdue_for(self, worker: Worker, overdue: list[tuple[Lane, Backlog]]) -> Backlog | None:
        """The overdue backlog to take from, for a worker that has no task of its own."""
        if worker.index >= self._roster.size or worker.declined:
            return None
        allowed = (backlog for lane, backlog in overdue if self.may_run(worker, lane.needs, None))
        return self._stages.next_of(allowed)

    def may_run(self, worker: Worker, needs: frozenset[Hashable], pin: int | None) -> bool:
        """Where a factory has failed, its tasks fail too, unless another worker can do better."""
        if not needs.isdisjoint(worker.unbuilt):
            return False
        # Another worker may already be past the stage.
        if pin is not None or needs.isdisjoint(worker.failed) or len(self._stages) > 1:
            return True
        serving = (w for w in self._roster.ready if w.index < self._roster.size and not w.draining)
        return not any(all(map(other.has, needs)) for other in serving)

    def _is_for_replacement(self, worker: Worker, task: Task) -> bool:
        """A session that was opened during the restart must not begin its state here."""
        terms = task.request.terms
        if terms.session is None:
            return terms.pin is not None
        return self._tasks.sessions[terms.session].worker is not worker

    def _clashes(self, worker: Worker, task: Task) -> bool:
        client = task.request.client
        running = worker.concurrent.values()
        return client in worker.declined and any(each.request.client != client for each in running)

    # Resources.

    def resource_for(self, worker: Worker, stage: Stage) -> Resource | None:
        """The resource to build now. An outdated worker leaves building to its replacement."""
        resource = next((each for each in worker.due if each.stage <= stage.number), None)
        if resource is None or worker.outdated or worker.state != READY:
            return None
        if resource.setup.key not in worker.unbuilt:  # a retry, which waits for no coroutine
            return resource if self.has_turn_free() else None
        if worker.concurrent or (resource.is_gradual and not self.has_turn_free()):
            return None
        backlog = self.backlog_for(worker, stage)
        is_behind = backlog and backlog.peek().place % PRIORITY_STEP < resource.place
        return None if is_behind else resource

    def has_turn_free(self) -> bool:
        """Whether another worker may build. Up to half may at once, and always at least one."""
        return self.count_builders() < max(1, len(self._roster.ready) // 2)

    def count_builders(self) -> int:
        return sum(
            worker.is_building or any(step.role is SWAP for step in worker.steps)
            for worker in self._roster.ready
        )

    def must_build_in(self, worker: Worker, stage: Stage) -> bool:
        """Whether a worker lacks a resource that this stage's tasks or its set-up use."""
        used = {key for lane in stage.unpinned_lanes() for key in lane.needs}
        used.update(stage.setup.task.uses if stage.setup else ())
        return not used.isdisjoint(worker.unbuilt)
