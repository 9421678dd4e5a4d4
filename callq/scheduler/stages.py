"""Waiting tasks, and the set-ups that divide them.

A set-up comes after the tasks submitted before it and before those submitted after it. So the
waiting tasks form stages, each closed by a set-up:

    replay | stage 7: tasks, set-up | stage 8: tasks, set-up | stage 9: tasks

A worker runs only the tasks of the stage that it is in, and enters the next by running the set-up
between them. Once every worker has left the first stage, its set-up joins the replay, which is what
a new worker runs to enter the first stage. Nearly always there is just one stage.

A resource divides nothing. It belongs to a stage, and joins the replay when that is the first.
While it is scarce, which is to say that some worker may lack it, its tasks wait in lanes apart.
"""

from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from callq.scheduler.backlog import Backlog, Turns
from callq.scheduler.lanes import Lane, batch_key
from callq.scheduler.model import Resource, Task, Worker
from callq.wire.requests import SetUp, Submit


class Home(NamedTuple):
    """The worker that a task's affinity leads to. Unlike a pin, it is only a preference."""

    worker: int


def owner_of(request: Submit) -> int | Home | None:
    """Whose lanes the task waits in: those of a worker's index, of its home, or of nobody."""
    return request.terms.pin if request.home is None else Home(request.home)


class Stage:
    def __init__(self, number: int, turns: Turns, scarce: set[Hashable]) -> None:
        self.number, self._turns, self._scarce = number, turns, scarce
        self.shared = Backlog(turns)  # the calls that any worker may take
        # All other waiting tasks, by `owner_of` and by the resources that they need. No lane is
        # empty.
        self.lanes: dict[int | Home | None, dict[frozenset[Hashable], Lane]] = {}
        self.delayed: set[Task] = set()  # tasks between two attempts
        self.workers: set[Worker] = set()
        self.setup: SetUp | None = None  # None in the last stage, and after the set-up fails
        self.proven = False  # some worker has run the set-up

    def all_lanes(self) -> Iterator[Lane]:
        return (lane for lanes in self.lanes.values() for lane in lanes.values())

    def unpinned_lanes(self) -> Iterator[Lane]:
        found = (lanes for owner, lanes in self.lanes.items() if type(owner) is not int)
        return (lane for lanes in found for lane in lanes.values())

    def waiting(self, pin: int | None = None) -> list[Task]:
        """All the tasks in this stage's backlogs, or only those pinned to one worker."""
        lanes = self.all_lanes() if pin is None else self.lanes.get(pin, {}).values()
        tasks = [task for lane in lanes for each in lane.backlogs.values() for task in each.tasks()]
        return self.shared.tasks() + tasks if pin is None else tasks

    @property
    def has_tasks(self) -> bool:
        return bool(self.shared.size or self.lanes or self.delayed)

    def demand(self, most: int) -> int:
        """How many tasks and items any worker could take. Counting may stop at `most`."""
        others = (each for lane in self.unpinned_lanes() for each in lane.backlogs.values())
        return sum(each.size + each.extra_items for each in (self.shared, *islice(others, most)))

    @property
    def pinned(self) -> list[int]:
        """The indices of the workers that waiting tasks are pinned to."""
        return [owner for owner in self.lanes if type(owner) is int]

    def needs_of(self, request: Submit) -> frozenset[Hashable]:
        return frozenset(self._scarce.intersection(request.uses))

    def lane_of(self, request: Submit) -> Lane | None:
        """None for the shared backlog, and for a lane that does not exist now."""
        return self.lanes.get(owner_of(request), {}).get(self.needs_of(request))

    def add(self, task: Task) -> Lane | None:
        request = task.request
        owner, needs = owner_of(request), self.needs_of(request)
        if owner is None and request.terms.batching is None and not needs:
            self.shared.add(task)
            return None
        lanes = self.lanes.setdefault(owner, {})
        if (lane := lanes.get(needs)) is None:
            lane = lanes[needs] = Lane(needs, self._turns)
        lane.add(task)
        return lane

    def backlog_of(self, request: Submit) -> Backlog | None:
        """The backlog that the task belongs in, or None if that does not exist now."""
        is_plain = owner_of(request) is None and request.terms.batching is None
        if is_plain and not self.needs_of(request):
            return self.shared
        lane = self.lane_of(request)
        return None if lane is None else lane.backlogs.get(batch_key(request))

    def drop_if_empty(self, task: Task, backlog: Backlog) -> None:
        """Drop the backlog that this task has just left, and its lane, if they are now empty."""
        if backlog.size or backlog is self.shared:
            return
        lanes = self.lanes[owner := owner_of(task.request)]
        lane = lanes[self.needs_of(task.request)]
        del lane.backlogs[batch_key(task.request)]
        if not lane.backlogs:
            del lanes[lane.needs]
        if not lanes:
            del self.lanes[owner]

    def flush_batches(self) -> None:
        for lane in self.all_lanes():
            for key in lane.backlogs:
                lane.flush_batch(key)

    def sort_again(self) -> None:
        """Put each task in its lane again, since the set of scarce resources has changed."""
        waiting = self.waiting()
        self.shared, self.lanes = Backlog(self._turns), {}
        for task in waiting:
            self.add(task)
        self.flush_batches()


class Stages(dict[int, Stage]):
    """The stages, by number."""

    def __init__(self) -> None:
        self.replay: list[SetUp] = []
        self.resources: dict[Hashable, Resource] = {}  # by key, the oldest first
        self.scarce: set[Hashable] = set()
        self.turns = Turns()
        self.first = self.last = self[0] = Stage(0, self.turns, self.scarce)

    def append(self, setup: SetUp) -> None:
        self.last.setup = setup
        self.last = Stage(self.last.number + 1, self.turns, self.scarce)
        self[self.last.number] = self.last

    def enter(self, worker: Worker, stage: Stage) -> None:
        self.leave(worker)
        worker.stage = stage.number
        stage.workers.add(worker)

    def leave(self, worker: Worker) -> None:
        if stage := self.get(worker.stage):
            stage.workers.discard(worker)

    def next_of(self, backlogs: Iterable[Backlog]) -> Backlog | None:
        """The backlog whose first task goes first."""
        return min(backlogs, key=lambda backlog: self.turns.rank(backlog.peek()), default=None)

    def set_scarce(self, key: Hashable, is_scarce: bool) -> None:
        if is_scarce != (key in self.scarce):
            self.scarce ^= {key}
            for stage in self.values():
                stage.sort_again()

    def in_force(self) -> list[SetUp]:
        """The replay, and the resources that are to join it."""
        first = self.first.number
        return self.replay + [each.setup for each in self.resources.values() if each.stage > first]

    def drop_first(self) -> list[SetUp]:
        """Drop the first stage. Its set-up joins the replay; returns those that it replaces."""
        setup, replaced = self.pop(self.first.number).setup, []
        self.first = self[number := self.first.number + 1]
        if setup is not None:
            if setup.replaces:
                replaced = [earlier for earlier in self.replay if earlier.key == setup.key]
                self.replay = [earlier for earlier in self.replay if earlier.key != setup.key]
            self.replay.append(setup)
        self.replay += [each.setup for each in self.resources.values() if each.stage == number]
        return replaced
