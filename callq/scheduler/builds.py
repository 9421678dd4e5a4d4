"""Resources: which worker is to build which, and what follows when a factory fails.

A new resource is due on every worker. The dispatcher lets a worker build it between two tasks, and
meanwhile keeps the tasks that use it from the workers that lack it.

A factory that fails costs no worker, which would lose its other resources and its sessions too. The
worker keeps the error for the resource's tasks, and tries again after a pause. If the factory kills
its worker, later workers are given that crash as their error, so that they can start.
"""

from collections.abc import Hashable

from callq.errors import crash_error
from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.model import LAUNCHING, READY, Resource, Task, Worker
from callq.scheduler.roster import pause_after
from callq.scheduler.state import State
from callq.scheduler.timers import Alarm
from callq.wire.messages import BUILD, FORGET
from callq.wire.notices import Cause, Released, Reply, ResourceStatus, WorkerExit
from callq.wire.requests import Release, SetUp, Submit, Swap

# A pause is at least this many times as long as the try, so a worker mostly serves other tasks.
PAUSE_PER_SECOND = 3.0
# A factory that has killed a worker is tried after this long, and twice as long each further time.
CRASH_PAUSE, LONGEST_CRASH_PAUSE = 5.0, 600.0


class Builds:
    def __init__(self, state: State, dispatcher: Dispatcher) -> None:
        self._policy, self._timers, self._stages, self._tasks, self._roster, self._actions = state
        self._dispatcher, self._resources = dispatcher, state.stages.resources

    def add(self, setup: SetUp, place: int) -> None:
        """Add a resource. If another client adds a broken one again, its factory is retried now."""
        stages, workers = self._stages, self._roster.workers.values()
        if (resource := self._resources.get(setup.key)) is None:
            resource = Resource(setup, stages.last.number, place, self._is_in_service(setup.client))
            self._resources[setup.key] = resource
            stages.replay += [setup] if stages.last is stages.first else []
            lacking = [worker for worker in workers if worker.state != LAUNCHING]
        else:
            lacking = [w for w in workers if setup.key in w.failed and not resource.is_proven]
        if lacking or not resource.is_proven:
            stages.set_scarce(setup.key, True)
        for worker in lacking:
            worker.unbuilt.add(setup.key)
            self._make_due(worker, resource)

    def _is_in_service(self, client: int) -> bool:
        """Whether the pool has served a task, or has built a resource for another client."""
        roster, resources = self._roster, self._resources.values()
        if any(each.is_proven and each.setup.client != client for each in resources):
            return True
        workers = roster.workers.values()
        return roster.finished > 0 or any(each.finished or each.running() for each in workers)

    def _make_due(self, worker: Worker, resource: Resource) -> None:
        worker.due[resource] = self._dispatcher.touched[worker] = None

    def replay_for(self, worker: Worker) -> list[Submit]:
        """The steps of a worker's start. Untried builds are left out, to follow earlier tasks."""
        replay = self._stages.replay.copy()
        while replay and (last := self._find(replay[-1].task)) and not last.was_tried:
            replay.pop()
        replayed = {setup.key for setup in replay}
        worker.unbuilt = set(self._resources)
        worker.due = {each: None for key, each in self._resources.items() if key not in replayed}
        return [each.order() if (each := self._find(s.task)) else s.task for s in replay]

    def _find(self, request: Submit) -> Resource | None:
        """The resource that this request builds, unless it has been freed or swapped. Else None."""
        resource = self._resources.get(request.call[0]) if request.kind == BUILD else None
        return resource if resource and resource.setup.task.id == request.id else None

    def ended(self, worker: Worker, step: Task, reply: Reply) -> None:
        """A worker has run a factory, other than for a swap."""
        self._dispatcher.touch_all()  # another worker may have been waiting to build
        if (resource := self._find(step.request)) is None:
            return
        key = resource.setup.key
        worker.unbuilt.discard(key)
        if reply.failure is None:
            worker.failed.pop(key, None)
            resource.note_success()
            self.review(resource)
            return
        tries = worker.failed[key] = worker.failed.get(key, 0) + 1
        error = str(reply.outcome["summary"])
        if tries == 1 or error != resource.error:
            message = f"worker {worker.index} could not build {resource.name}, and will try again"
            self._dispatcher.log_error(step.request.client, worker, f"{message}: {error}")
        resource.error = error
        self._stages.set_scarce(key, True)
        pause = max(pause_after(tries), PAUSE_PER_SECOND * reply.seconds)
        self._timers.set((worker, resource), Alarm.REBUILD, pause)

    def crashed(self, worker: Worker, step: Task, worker_exit: WorkerExit) -> None:
        """A factory that has worked is blamed only for a second death, as one may be chance."""
        self._dispatcher.touch_all()
        if (resource := self._find(step.request)) is None:
            return
        if step.stopping is Cause.TIMED_OUT:
            worker_exit = worker_exit._replace(
                reason="was killed, since the factory ran past its time limit"
            )
        resource.deaths[worker.index] += 1
        if not resource.is_proven or resource.deaths[worker.index] > 1 or step.stopping:
            resource.crash, resource.error = worker_exit, str(crash_error(worker_exit))
            pause = CRASH_PAUSE * 2 ** min(resource.deaths.total() - 1, 64)
            resource.retry_at = self._timers.now + min(pause, LONGEST_CRASH_PAUSE)

    def retry(self, subject: tuple[Worker, Resource], is_swapping: bool) -> None:
        worker, resource = subject
        key, now = resource.setup.key, self._timers.now
        if key not in worker.failed or self._resources.get(key) is not resource:
            return
        if worker not in self._roster.ready | self._roster.coming:
            return
        is_risky = resource.crash is not None and (worker.sessions or now < resource.retry_at)
        # During a swap, the worker may already have a newer version.
        if is_swapping or is_risky or worker.state != READY:
            self._timers.set(subject, Alarm.REBUILD, max(resource.retry_at - now, 1.0))
        else:
            resource.retry_at = now + CRASH_PAUSE  # so that only one worker takes the risk
            self._make_due(worker, resource)

    def review(self, resource: Resource) -> None:
        """Move a resource's tasks back to the shared backlog, once every serving worker has it."""
        key = resource.setup.key
        present = (*self._roster.ready, *self._roster.coming)
        if not any(resource in w.due or key in w.failed for w in present) and all(
            worker.has(key) for worker in self._roster.ready
        ):
            self._stages.set_scarce(key, False)

    def swapped(self, swap: Swap) -> None:
        """Replay the new factory last, since it may use any earlier step, and none uses it."""
        if (resource := self._resources.get(swap.key)) is None:
            return
        self._drop_from_replay(resource)
        resource.setup = SetUp(swap.client, swap.task, swap.key)
        self._stages.replay.append(resource.setup)
        resource.note_success()
        for worker in self._roster.workers.values():
            worker.failed.pop(swap.key, None)
        self.review(resource)

    def release(self, request: Release) -> None:
        key: Hashable = request.key
        if (resource := self._resources.pop(key, None)) is None:
            return
        self._drop_from_replay(resource)
        self._stages.set_scarce(key, False)
        forget = Submit(request.client, 0, ("resource", key), kind=FORGET)
        for worker in self._roster.workers.values():
            worker.unbuilt.discard(key)
            worker.failed.pop(key, None)
            worker.due.pop(resource, None)
            # Interrupt a build of this resource, which might otherwise never end.
            if worker.is_building and worker.first.request.call[0] == key:
                self._dispatcher.interrupt(worker.first, Cause.INTERRUPTED)
            self._dispatcher.add_step(worker, forget)

    def _drop_from_replay(self, resource: Resource) -> None:
        old = resource.setup
        self._stages.replay = [setup for setup in self._stages.replay if setup is not old]
        self._actions.append(Released(old.client, old.task.id))

    def clear_crashes(self) -> None:
        for resource in self._resources.values():
            resource.crash = None

    def describe(self) -> list[ResourceStatus]:
        statuses = []
        for key, resource in self._resources.items():
            count = sum(worker.has(key) for worker in self._roster.ready)
            has_failed = any(key in worker.failed for worker in self._roster.workers.values())
            error = resource.error if has_failed or resource.crash else None
            statuses.append(ResourceStatus(resource.name, count, error))
        return statuses
