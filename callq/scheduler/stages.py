"""Waiting tasks, and the set-ups that divide them.

A set-up comes after the tasks submitted before it and before those submitted after it. So the
waiting tasks form stages, each closed by a set-up:

    replay | stage 7: tasks, set-up | stage 8: tasks, set-up | stage 9: tasks

A worker runs only the tasks of the stage that it is in, and enters the next by running the set-up
between them. Once every worker has left the first stage, its set-up joins the replay, which is what
a new worker runs to enter the first stage. Nearly always there is just one stage.
"""

from collections.abc import Hashable
from typing import Any

from callq.scheduler.backlog import Backlog, Turns
from callq.scheduler.model import Task, Worker
from callq.wire.requests import SetUp, Swap


class Stage:
    def __init__(self, number: int, turns: Turns) -> None:
        self.number, self._turns = number, turns
        self.shared = Backlog(turns)
        # These two hold only the backlogs that have tasks.
        self.pinned: dict[int, Backlog] = {}  # by worker's index
        self.batches: dict[tuple[int | None, bytes], Backlog] = {}  # by pin and key
        self.delayed: set[Task] = set()  # between attempts
        self.workers: set[Worker] = set()
        self.setup: SetUp | None = None  # None in the last stage, and once it has failed
        self.proven = False  # some worker has run the set-up

    def waiting(self, pin: int | None = None) -> list[Task]:
        """All that are in a backlog, or those that are pinned to one worker."""
        backlogs: list[tuple[int | None, Backlog]] = [(None, self.shared), *self.pinned.items()]
        backlogs += [(index, items) for (index, _), items in self.batches.items()]
        return [t for index, each in backlogs if pin in (None, index) for t in each.tasks()]

    @property
    def has_tasks(self) -> bool:
        return bool(self.shared.size or self.pinned or self.batches or self.delayed)

    @property
    def demand(self) -> int:
        """How many tasks and items any worker could take."""
        items = sum(backlog.size for (pin, _), backlog in self.batches.items() if pin is None)
        return self.shared.size + self.shared.extra_items + items

    @property
    def named(self) -> list[int]:
        """The indices for which tasks wait by name."""
        return [*self.pinned, *(pin for pin, _ in self.batches if pin is not None)]

    def backlog_of(self, task: Task) -> Backlog:
        terms = task.request.terms
        if terms.batching is not None:
            return self._present(self.batches, (terms.pin, terms.batching.key))
        return self.shared if terms.pin is None else self._present(self.pinned, terms.pin)

    def tidy(self, task: Task) -> None:
        """The task has just left its backlog, which may now be empty."""
        terms = task.request.terms
        if terms.batching is not None and not self.backlog_of(task).size:
            del self.batches[terms.pin, terms.batching.key]
        elif terms.batching is None and terms.pin is not None and not self.backlog_of(task).size:
            del self.pinned[terms.pin]

    def backlog_for(self, index: int | None, also_shared: bool, now: float) -> Backlog | None:
        """The one that holds the next task for a worker, if any does."""
        shared = self.shared if also_shared and self.shared.size else None
        if not self.pinned and not self.batches:
            return shared
        choices = [shared, None if index is None else self.pinned.get(index)]
        for (pin, _), items in self.batches.items():
            if (also_shared if pin is None else pin == index) and items.ripe_at <= now:
                choices.append(items)
        rank = self._turns.rank
        return min(filter(None, choices), key=lambda backlog: rank(backlog.peek()), default=None)

    def _present(self, backlogs: dict[Any, Backlog], key: Any) -> Backlog:
        return backlogs.get(key) or backlogs.setdefault(key, Backlog(self._turns))


class Stages(dict[int, Stage]):
    """By number."""

    def __init__(self) -> None:
        self.replay: list[SetUp] = []
        self.built: set[Hashable] = set()  # the resources whose factory has ever succeeded
        self.turns = Turns()
        self.first = self.last = self[0] = Stage(0, self.turns)

    def append(self, setup: SetUp) -> None:
        self.last.setup = setup
        self.last = Stage(self.last.number + 1, self.turns)
        self[self.last.number] = self.last

    def enter(self, worker: Worker, stage: Stage) -> None:
        self.leave(worker)
        worker.stage = stage.number
        stage.workers.add(worker)

    def leave(self, worker: Worker) -> None:
        if stage := self.get(worker.stage):
            stage.workers.discard(worker)

    def replace_build(self, key: Hashable, swap: Swap | None) -> SetUp | None:
        """Change how later workers make a resource, or with None drop it. Returns the old way.

        The new way goes last, since it may rely on any earlier step, and none uses the resource.
        """
        for position, old in enumerate(self.replay):
            if old.key == key:
                del self.replay[position]
                self.replay += [SetUp(swap.client, swap.task, key, uses=swap.uses)] if swap else []
                return old
        return None

    def drop_first(self) -> list[SetUp]:
        """Its set-up joins the replay. Returns the earlier ones that it replaces."""
        setup, replaced = self.pop(self.first.number).setup, []
        self.first = self[self.first.number + 1]
        if setup is not None:
            if setup.key in self.built:  # the factory works, though a worker may have died in it
                setup.task.call = setup.task.call[:3]
            if setup.replaces:
                replaced = [earlier for earlier in self.replay if earlier.key == setup.key]
                self.replay = [earlier for earlier in self.replay if earlier.key != setup.key]
            self.replay.append(setup)
        return replaced
