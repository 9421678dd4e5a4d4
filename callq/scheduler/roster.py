"""Which workers there are, and which there should be."""

import itertools
from collections.abc import Iterable
from typing import Any

from callq.scheduler.model import LAUNCHING, READY, STARTING, Worker

# How often in a row a worker may die before it is ready. An error in its set-up is final at once.
MOST_FAILED_LAUNCHES = 5


class Roster:
    def __init__(self, size: int, minimum: int | None) -> None:
        self.size = size
        self.minimum = minimum  # None: workers stay, whatever the demand
        self.workers: dict[int, Worker] = {}  # by identity
        self.at: dict[int, Worker] = {}  # by index
        self.coming: set[Worker] = set()
        self.ready: set[Worker] = set()
        self.vacant = set(range(size))
        self.failures: dict[int, Any] = {}  # by index, why it is no longer launched
        self._deaths: dict[int, int] = {}
        self._condemned = False
        self._proven: set[int] = set()
        self._identities = itertools.count(1)

    def resize(self, size: int) -> None:
        self.size = size
        self.vacant = set(range(size)) - self.at.keys()

    def condemn(self, detail: Any) -> None:
        """No worker can ever start."""
        self.failures[0], self._condemned = detail, True

    def forgive(self) -> None:
        if not self._condemned:
            self.failures.clear()
            self._deaths.clear()

    def failure(self, index: int) -> Any:
        """Why no worker may be launched here. After one failure, only places that have worked."""
        if not self.failures or (index in self._proven and index not in self.failures):
            return None
        return self.failures.get(index) or next(iter(self.failures.values()))

    @property
    def staying(self) -> int:
        return len(self.ready) + len(self.coming)

    def to_launch(self, demand: int, named: Iterable[int], on_demand: bool) -> list[int]:
        """The indices that are asked for by name, and enough others for `demand` more tasks."""
        chosen = {index for index in named if index not in self.at and not self.failure(index)}
        count = len(self.vacant)
        if on_demand:
            count = max(demand - len(self.coming), min(self.minimum or 0, self.size) - self.staying)
        if count > len(chosen):
            free = (index for index in sorted(self.vacant - chosen) if not self.failure(index))
            chosen.update(itertools.islice(free, count - len(chosen)))
        return sorted(chosen)

    def add(self, index: int) -> Worker:
        worker = Worker(next(self._identities), index)
        self.workers[worker.identity] = self.at[index] = worker
        self.coming.add(worker)
        self.vacant.discard(index)
        return worker

    def move(self, worker: Worker, state: str) -> None:
        worker.state = state
        if state != STARTING:
            self.coming.discard(worker)
            self.ready.discard(worker)
        if state == READY:
            self.ready.add(worker)
            self._proven.add(worker.index)
            self._deaths.pop(worker.index, None)

    def remove(self, worker: Worker, detail: Any) -> None:
        index = worker.index
        if worker.state in (LAUNCHING, STARTING):
            self._deaths[index] = self._deaths.get(index, 0) + 1
            if self._deaths[index] >= MOST_FAILED_LAUNCHES:
                self.failures[index] = detail
        del self.workers[worker.identity], self.at[index]
        self.coming.discard(worker)
        self.ready.discard(worker)
        if index < self.size:
            self.vacant.add(index)

    def is_complete(self) -> bool:
        return len(self.ready) >= self.size and all(
            index in self.at and self.at[index] in self.ready and not self.at[index].unwanted
            for index in range(self.size)
        )

    def is_hopeless(self) -> bool:
        """Whether no worker will ever take another task from the shared backlog."""
        return bool(self.failures) and all(
            self.failure(index) and self.at.get(index) not in self.ready | self.coming
            for index in range(self.size)
        )
