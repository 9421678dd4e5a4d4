"""Waiting tasks, and the set-ups that divide them.

A set-up comes after the tasks submitted before it and before those submitted after it. So the
waiting tasks form stages, each closed by a set-up:

    replay | stage 7: tasks, set-up | stage 8: tasks, set-up | stage 9: tasks

A worker runs only the tasks of the stage that it is in, and enters the next by running the set-up
between them. Once every worker has left the first stage, its set-up joins the replay, which is what
a new worker runs to enter the first stage. Nearly always there is just one stage.
"""

from collections.abc import Iterator

from callq.scheduler.backlog import Backlog
from callq.scheduler.model import Task, Worker
from callq.wire.requests import SetUp


class Stage:
    def __init__(self, number: int) -> None:
        self.number = number
        self.shared = Backlog()
        self.pinned: dict[int, Backlog] = {}  # by worker's index; only those with tasks
        self.delayed: set[Task] = set()  # between attempts
        self.workers: set[Worker] = set()
        self.setup: SetUp | None = None  # None in the last stage, and once it has failed
        self.proven = False  # some worker has run the set-up

    def __iter__(self) -> Iterator[Task]:
        for backlog in (*self.pinned.values(), self.shared):
            yield from backlog.tasks()
        yield from self.delayed

    @property
    def has_tasks(self) -> bool:
        return bool(self.shared.size or self.pinned or self.delayed)

    def add(self, task: Task) -> None:
        if (pin := task.request.terms.pin) is None:
            self.shared.add(task)
        else:
            self.pinned.setdefault(pin, Backlog()).add(task)

    def remove(self, task: Task) -> None:
        if (pin := task.request.terms.pin) is None:
            self.shared.remove(task)
        else:
            self.pinned[pin].remove(task)
            self.tidy(pin)

    def tidy(self, index: int) -> None:
        if index in self.pinned and not self.pinned[index].size:
            del self.pinned[index]

    def backlog_for(self, index: int, also_shared: bool) -> Backlog | None:
        """The one that holds the next task for a worker, if any does."""
        own, shared = self.pinned.get(index), self.shared
        if not also_shared or not shared.size:
            return own
        return own if own is not None and own.peek().place < shared.peek().place else shared


class Stages(dict[int, Stage]):
    """By number."""

    def __init__(self, replay: list[SetUp]) -> None:
        self.replay = replay
        self.first = self.last = self[0] = Stage(0)

    def append(self, setup: SetUp) -> None:
        self.last.setup = setup
        self.last = Stage(self.last.number + 1)
        self[self.last.number] = self.last

    def enter(self, worker: Worker, stage: Stage) -> None:
        self.leave(worker)
        worker.stage = stage.number
        stage.workers.add(worker)

    def leave(self, worker: Worker) -> None:
        if stage := self.get(worker.stage):
            stage.workers.discard(worker)

    def drop_first(self) -> list[SetUp]:
        """Its set-up joins the replay. Returns the earlier ones that it replaces."""
        setup, replaced = self.pop(self.first.number).setup, []
        self.first = self[self.first.number + 1]
        if setup is not None:
            if setup.replaces:
                replaced = [earlier for earlier in self.replay if earlier.key == setup.key]
                self.replay = [earlier for earlier in self.replay if earlier.key != setup.key]
            self.replay.append(setup)
        return replaced
