"""Which workers there are, which there should be, and which sessions they hold."""

import itertools
from collections.abc import Hashable, Iterable

from callq.scheduler.events import Action, Kill, Start, Stop
from callq.scheduler.model import (
    GONE,
    LAUNCHING,
    LEAVING,
    READY,
    STARTING,
    Policy,
    SessionRecord,
    Worker,
)
from callq.scheduler.timers import Alarm, Timers
from callq.wire.notices import Reply, WorkerExit

# How often in a row a first worker may die before it is ready. An error in its set-up is final.
MOST_FAILED_LAUNCHES = 5
# A replacement is tried for ever, with these pauses, since its set-ups have worked before. Tasks
# that no other worker can run wait for it only so long.
FIRST_PAUSE, PAUSE_FACTOR, LONGEST_PAUSE, OUTAGE_SECONDS = 0.2, 1.5, 30.0, 10.0


def pause_after(failures: int) -> float:
    return min(FIRST_PAUSE * PAUSE_FACTOR ** min(failures - 1, 64), LONGEST_PAUSE)


def is_going(worker: Worker) -> bool:
    return worker.draining or worker.outdated


class Roster:
    def __init__(self, policy: Policy, timers: Timers, actions: list[Action]) -> None:
        self._policy, self._timers, self._actions = policy, timers, actions
        self.size = policy.size
        self.workers: dict[int, Worker] = {}  # by identity
        self.at: dict[int, Worker] = {}  # by index
        self.coming: set[Worker] = set()  # launching or starting
        self.ready: set[Worker] = set()
        self.vacant = set(range(policy.size))
        self.unbound: dict[int, set[SessionRecord]] = {}  # by index: sessions that await a worker
        self.failures: dict[int, Reply | WorkerExit] = {}  # by index: why launching was given up
        self.last_errors: dict[int, Reply | WorkerExit] = {}  # by index: why the last launch failed
        self.crashes = self.finished = 0  # `finished` counts the tasks of workers that have gone
        self._identities = itertools.count(1)
        self.outages: dict[int, float] = {}  # by index: since when replacements have failed
        self._deaths: dict[int, int] = {}  # by index: how many starts in a row have failed
        self._can_never_start = False
        self._proven: set[int] = set()  # the indices at which a worker has ever been ready

    def inherit(self, other: "Roster") -> None:
        """Take over an earlier roster's identities, failures and unbound sessions."""
        self._identities, self.failures, self.unbound = (
            other._identities,
            other.failures,
            other.unbound,
        )

    # A worker's life.

    def launch(self, demand: int, pinned: Iterable[int], on_demand: bool) -> None:
        """Launch workers at the `pinned` indices, and at the other vacant ones.

        With `on_demand`, fill only enough of the others for `demand` more tasks.
        """
        chosen = {index for index in pinned if self._may_launch(index)}
        chosen.update(i for i in self.outages.keys() & self.vacant if not self._is_backing_off(i))
        count = len(self.vacant)
        if on_demand:
            minimum = 0 if self._policy.idle_timeout is None else self._policy.minimum
            count = max(demand, min(minimum, self.size) - len(self.ready)) - len(self.coming)
        if count > len(chosen):
            free = (index for index in sorted(self.vacant - chosen) if self._may_launch(index))
            chosen.update(itertools.islice(free, count - len(chosen)))
        for index in sorted(chosen):
            self.add(worker := Worker(next(self._identities), index))
            self._actions.append(Start(worker.identity, index, self.size))
            if self._policy.idle_timeout is not None and not self._policy.prompt:
                # The launch may wait in a batch system for longer than the demand lasts.
                self._timers.set(worker, Alarm.IDLE, self._policy.idle_timeout)

    def _may_launch(self, index: int) -> bool:
        return not (index in self.at or self.failure(index) or self._is_backing_off(index))

    def _is_backing_off(self, index: int) -> bool:
        return self._timers.is_set(("index", index), Alarm.RELAUNCH)

    def add(self, worker: Worker) -> None:
        self.workers[worker.identity] = self.at[worker.index] = worker
        self.vacant.discard(worker.index)
        self._index_by_state(worker)

    def move(self, worker: Worker, state: str) -> None:
        worker.move(state)
        self._index_by_state(worker)
        if state == READY:
            self._proven.add(worker.index)
            for record in (self._deaths, self.outages, self.failures, self.last_errors):
                record.pop(worker.index, None)

    def _index_by_state(self, worker: Worker) -> None:
        self.coming.discard(worker)
        self.ready.discard(worker)
        if worker.state == READY:
            self.ready.add(worker)
        elif worker.state in (LAUNCHING, STARTING):
            self.coming.add(worker)

    def stop(self, worker: Worker) -> None:
        """Ask a worker to exit. It must hold no task of the user's."""
        if worker.state == LAUNCHING:
            self.kill(worker)
            return
        self.move(worker, LEAVING)
        worker.last_number += 1
        self._actions.append(Stop(worker.identity, worker.last_number))
        # An initializer whose work nobody will use is not worth the whole grace.
        grace = min(self._policy.grace, 1.0) if worker.sent else max(self._policy.grace, 1.0)
        self._timers.set(worker, Alarm.EXIT_GRACE, grace)

    def kill(self, worker: Worker, gently: bool = False, wants_stack: bool = False) -> None:
        self.move(worker, LEAVING)
        self._actions.append(Kill(worker.identity, gently, wants_stack))
        if gently:
            # A worker takes one SIGTERM as a request to leave after its task. The second ends it.
            self._timers.set(worker, Alarm.SECOND_SIGTERM, 0.05)
            self._timers.set(worker, Alarm.EXIT_GRACE, self._policy.grace)

    def repeat_sigterm(self, worker: Worker) -> None:
        self._actions.append(Kill(worker.identity, gently=True))

    def remove(self, worker: Worker, worker_exit: WorkerExit) -> None:
        index = worker.index
        self.crashes += worker.state in (STARTING, READY)
        self.finished += worker.finished
        if worker.state in (LAUNCHING, STARTING) and worker.failure is None:
            self.fail_start(index, worker_exit)
        self.move(worker, GONE)
        self._timers.clear(worker)
        del self.workers[worker.identity], self.at[index]
        if index < self.size:
            self.vacant.add(index)

    def resize(self, size: int) -> None:
        self.size = size
        self.vacant = set(range(size)) - self.at.keys()

    # Workers that cannot start.

    def fail_start(self, index: int, why: Reply | WorkerExit) -> None:
        self.last_errors[index] = why
        deaths = self._deaths[index] = self._deaths.get(index, 0) + 1
        if index in self._proven and not self._policy.inline:
            self._timers.set(("index", index), Alarm.RELAUNCH, pause_after(deaths))
            since = self.outages.setdefault(index, self._timers.now)
            if self._timers.now - since >= OUTAGE_SECONDS:
                self.failures[index] = why
        elif deaths >= MOST_FAILED_LAUNCHES or isinstance(why, Reply):
            self.failures[index] = why

    def fail_launches(self, why: Reply) -> None:
        """No worker can ever start."""
        self.failures[0] = self.last_errors[0] = why
        self._can_never_start = True

    def reset_failures(self) -> None:
        if not self._can_never_start:
            self.failures.clear()
            self._deaths.clear()
            while self.outages:
                self._timers.clear(("index", self.outages.popitem()[0]))

    def failure(self, index: int) -> Reply | WorkerExit | None:
        """Why no worker may start here, or None. Any failure bars indices that never worked."""
        if not self.failures or (index in self._proven and index not in self.failures):
            return None
        return self.failures.get(index) or next(iter(self.failures.values()))

    def is_unstartable(self) -> bool:
        """Whether no worker will ever take another task from the shared backlog."""
        staying = self.ready | self.coming
        return all(self.failure(i) and self.at.get(i) not in staying for i in range(self.size))

    # Sessions.

    def bind_sessions(self, worker: Worker) -> None:
        for session in self.unbound.pop(worker.index, ()):
            session.worker = worker
            (worker.sessions if session.key is None else worker.keyed).add(session)

    def place_session(self, session: SessionRecord) -> None:
        self.unbound.setdefault(session.index, set()).add(session)
        worker = self.at.get(session.index)
        if worker is not None and worker.state in (STARTING, READY) and not is_going(worker):
            self.bind_sessions(worker)

    def drop_session(self, session: SessionRecord) -> None:
        if session.worker is not None:
            session.worker.sessions.discard(session)
            session.worker.keyed.discard(session)
        elif session in (unbound := self.unbound.get(session.index, set())):
            unbound.remove(session)
            if not unbound:
                del self.unbound[session.index]

    # Questions.

    def is_complete(self) -> bool:
        return len(self.ready) >= self.size and all(
            (worker := self.at.get(index)) in self.ready
            and not (worker is None or is_going(worker) or worker.unbuilt)
            for index in range(self.size)
        )

    def present(self) -> list[int]:
        """The indices that have a worker, or soon will."""
        policy = self._policy
        staying = self.ready | self.coming
        here = {w.index for w in staying if policy.launches or w.state != LAUNCHING}
        if policy.launches and policy.idle_timeout is None:
            here.update(range(self.size))
        return sorted(here)

    def serving(self) -> list[int]:
        """The indices of the ready workers, but for those that a resize has left over."""
        return [worker.index for worker in self.ready if worker.index < self.size]

    def is_doubtful(self, index: int) -> bool:
        """Whether an index has no worker, and may never get one."""
        is_absent = (worker := self.at.get(index)) is None or worker.state == LAUNCHING
        return is_absent and (not self._policy.prompt or self.failure(index) is not None)

    def load(
        self, index: int, waiting: int, uses: Iterable[Hashable]
    ) -> tuple[bool, bool, int, bool]:
        """A sort key. The lowest index would best serve a new session that uses these resources."""
        worker, count = self.at.get(index), waiting + len(self.unbound.get(index, ()))
        if worker is None or is_going(worker) or worker.state in (LAUNCHING, LEAVING):
            is_last = worker is not None and worker.outdated and not worker.draining
            return self.is_doubtful(index), is_last, count, True
        held = len(worker.sessions) + len(worker.keyed)
        return (
            not worker.failed.keys().isdisjoint(uses),
            False,
            count + len(worker.running()) + held,
            False,
        )
