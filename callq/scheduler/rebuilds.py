"""Trying a resource's factory again, on a worker where it failed although it works on others.

That worker would otherwise fail the resource's tasks for good, and most of them, being so quick
about it. It is not replaced, since that would cost its other resources and its sessions.
"""

from collections.abc import Hashable

from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.model import GONE, LAUNCHING, REBUILD, STARTING, FailedBuild, Worker
from callq.scheduler.records import Records
from callq.scheduler.rollout import Rollout
from callq.scheduler.roster import pause_after
from callq.scheduler.timers import Alarm
from callq.wire.requests import Submit


class Rebuilds:
    def __init__(self, records: Records, dispatcher: Dispatcher, rollout: Rollout) -> None:
        self._timers, self._stages = records.timers, records.stages
        self._workers = records.roster.workers
        self._dispatcher, self._rollout = dispatcher, rollout

    def ended(self, worker: Worker, request: Submit, has_failed: bool) -> None:
        """A worker has run a factory, other than for a swap."""
        key: Hashable = request.call[0]
        if has_failed:
            failed = worker.failed_builds.setdefault(key, FailedBuild(worker, request))
            if key in self._stages.built:
                self._wait(failed)
            return
        worker.failed_builds.pop(key, None)
        request.call = request.call[:3]  # another worker's crash was not the factory's fault
        if key not in self._stages.built:
            self._stages.built.add(key)
            for other in self._workers.values():
                if other.state in (LAUNCHING, STARTING):
                    other.predates.add(key)
                if key in other.failed_builds:
                    self._wait(other.failed_builds[key])

    def _wait(self, failed: FailedBuild) -> None:
        failed.tries += 1
        self._timers.set(failed, Alarm.REBUILD, pause_after(failed.tries))

    def retry(self, failed: FailedBuild) -> None:
        coming = (stage.setup for stage in self._stages.values() if stage.setup)
        if failed.worker.state == GONE or not any(
            setup.task is failed.request for setup in (*self._stages.replay, *coming)
        ):
            failed.worker.failed_builds.pop(failed.request.call[0], None)  # swapped, or freed
        elif self._rollout.swaps:  # the worker may already have a newer version
            self._wait(failed)
        else:
            self._dispatcher.add_step(failed.worker, failed.request, REBUILD)
