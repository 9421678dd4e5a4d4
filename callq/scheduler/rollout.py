"""Changing the workers one at a time, while the others serve: swaps, restarts and recycling.

There is one turn. It goes to whichever worker that needs it is free first, so a long task delays
only its own worker's turn. If none is free, one is held back from new tasks until it is, and after
a second, or as long as its coroutines need, the next is tried instead. A worker whose coroutines
keep it from building a new resource is held in the same way.

In a swap, each worker builds the new version beside the old, and its tasks then use the new one.
Once every worker has built it, they are told to drop the old one. If one fails, they are told to go
back to it.
"""

from collections import deque

from callq.scheduler.builds import Builds
from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.model import LAUNCHING, READY, SWAP, Task, Worker
from callq.scheduler.state import State
from callq.scheduler.timers import Alarm
from callq.wire.messages import SETTLE
from callq.wire.notices import Cause, Released, Reply, WorkerExit
from callq.wire.requests import Submit, Swap

HOLD_SECONDS = 1.0


class Rollout:
    def __init__(self, state: State, dispatcher: Dispatcher, builds: Builds) -> None:
        self._policy, self._timers, self._stages, self._tasks, self._roster, self._actions = state
        self._dispatcher, self._builds = dispatcher, builds
        self.swaps: deque[Swap] = deque()  # the first is under way
        self.active = False  # whether `review` may have anything to do
        self._swapped: set[Worker] = set()
        self._renewing: int | None = None  # the index whose worker is being replaced
        self._held: Worker | None = None
        self._turns = 0

    def add_swap(self, swap: Swap) -> None:
        self.swaps.append(swap)
        self.active = True

    def recycle(self, worker: Worker, why: str) -> None:
        worker.needs_recycling = self.active = True
        worker.why = worker.why or why

    def restart(self) -> None:
        for worker in self._roster.workers.values():
            if worker.state == READY:
                worker.outdated = self.active = True
                self._dispatcher.revoke_ahead(worker)
            elif worker.state != LAUNCHING:
                self._dispatcher.drain(worker, "the queue was restarted")

    @property
    def awaited(self) -> list[int]:
        """The index whose replacement the next turn waits for, even in a queue that is closing."""
        index = self._renewing if self.active and self._policy.idle_timeout is None else None
        return [] if index is None or index >= self._roster.size else [index]

    def review(self, dormant: bool) -> None:
        """Runs before tasks are given out, so it sees each worker that has just become free."""
        while self.swaps and self._is_swap_complete(dormant):
            self._commit()
        renewing = self._is_renewing()
        if self._dispatcher.matching.count_builders() or (renewing and not self.swaps):
            self._hold(None)
            return
        due = [worker for worker in self._roster.ready if self._is_due(worker, renewing)]
        due.sort(key=lambda worker: worker.index)
        free = [worker for worker in due if worker.is_free and not worker.steps]
        if free or self._held not in due:
            self._hold(None)
        if free:
            self._take_turn(free[0])
        elif due and not self._timers.is_set(self, Alarm.TURN):
            self._turns += 1
            # A lone worker is held only half the time, or its one long task would stop the rest.
            rests = len(self._roster.ready) == 1 and not self._turns % 2
            self._hold(held := None if rests else due[self._turns % len(due)])
            # Coroutines overlap, so their worker falls free only if the hold outlasts them all.
            needed = 2 * held.coroutine_seconds if held and held.concurrent else 0.0
            self._timers.set(self, Alarm.TURN, max(HOLD_SECONDS, needed))
        self.active = bool(
            self.swaps or any(w.outdated or w.needs_recycling or w.due for w in self._roster.ready)
        )

    def _is_renewing(self) -> bool:
        roster = self._roster
        if (index := self._renewing) is None:
            return False
        if index in roster.failures:  # the other workers' replacements would fail too
            for worker in roster.ready:
                worker.outdated = worker.needs_recycling = False
                roster.bind_sessions(worker)
            self._dispatcher.touch_all()
            return False
        if (present := roster.at.get(index)) is not None:
            return present.state != READY or present.draining
        return index < roster.size and (
            self._policy.idle_timeout is None or index in roster.outages
        )

    def _is_due(self, worker: Worker, renewing: bool) -> bool:
        if worker.draining:
            return False
        if worker.unbuilt and worker.concurrent:
            return True
        if not self.swaps:
            may_recycle = not (worker.sessions or worker.signalled)
            return worker.outdated or (worker.needs_recycling and may_recycle)
        if self._has_reached_swap(worker):
            return worker not in self._swapped
        # A task that waits for its replacement would keep it from ever reaching the swap.
        return worker.outdated and not renewing

    def _has_reached_swap(self, worker: Worker) -> bool:
        """Whether a worker has run what precedes the swap, which the new version may need."""
        stage = self._tasks.by_id[self.swaps[0].task.id].stage
        return worker.stage >= stage and all(each.stage > stage for each in worker.due)

    def _take_turn(self, worker: Worker) -> None:
        if self.swaps and self._has_reached_swap(worker):
            self._dispatcher.add_step(worker, self.swaps[0].task, SWAP)
        else:
            self._renewing = worker.index
            self._dispatcher.drain(worker, "the queue was restarted")

    def _hold(self, worker: Worker | None) -> None:
        if self._held is not None:
            self._held.held, self._dispatcher.touched[self._held] = False, None
            self._timers.clear(self)
        if worker is not None:
            worker.held, self._dispatcher.touched[worker] = True, None
            self._dispatcher.revoke_ahead(worker)
        self._held = worker

    # The end of a swap.

    def built(self, worker: Worker, run: Task) -> None:
        if self.swaps and run.request is self.swaps[0].task:
            self._swapped.add(worker)

    def _is_swap_complete(self, dormant: bool) -> bool:
        if self._stages.first.number < self._tasks.by_id[self.swaps[0].task.id].stage:
            return False
        # A worker that has yet to join will replay the new version.
        joined = [w for w in self._roster.ready | self._roster.coming if w.state != LAUNCHING]
        staying = {worker for worker in joined if not worker.draining}
        return (dormant or bool(self._swapped)) and staying <= self._swapped

    def _commit(self) -> None:
        self._builds.swapped(swap := self.swaps[0])
        self._conclude(swap, None, None)

    def fail_swap(
        self, request: Submit, cause: Cause, detail: Reply | WorkerExit | None = None
    ) -> None:
        for swap in [swap for swap in self.swaps if swap.task is request]:
            self._conclude(swap, cause, detail)
            self._actions.append(Released(swap.client, request.id))

    def _conclude(self, swap: Swap, cause: Cause | None, detail: Reply | WorkerExit | None) -> None:
        if swap is self.swaps[0]:
            self._swapped = set()
            settle = Submit(swap.client, 0, (swap.key, swap.task.id, cause is None), kind=SETTLE)
            for worker in self._roster.ready:
                worker.steps = deque(step for step in worker.steps if step.role is not SWAP)
                if worker.sent and worker.first.role is SWAP:
                    self._dispatcher.interrupt(worker.first, Cause.INTERRUPTED)
                self._dispatcher.add_step(worker, settle)
                self._dispatcher.revoke_ahead(worker)
        self.swaps.remove(swap)
        self._tasks.end(self._tasks.by_id[swap.task.id], cause, detail)
