"""Tasks that wait for a worker, in order of their places."""

import heapq
from collections import deque

from callq.scheduler.model import WAITING, Map, Task

_CHUNK_SECONDS = 0.004


class Backlog:
    """A deque for tasks that arrive in order, so that cost stays flat, and a heap for the rest.

    A task that ends while it waits keeps its entry until that comes up, or most are like it.
    """

    def __init__(self) -> None:
        self.size = 0
        self.ripe_at = 0.0  # for a batch's items: when they stop waiting for more
        self.extra_items = 0  # how many more than `size` the maps here amount to
        self._ordered: deque[Task] = deque()
        self._others: list[tuple[int, int, Task]] = []
        self._removed = 0

    def add(self, task: Task) -> None:
        self.size += 1
        if task.items is not None:
            self.extra_items += len(task.items) - 1
        if not self._ordered or self._ordered[-1].place < task.place:
            self._ordered.append(task)
        else:
            heapq.heappush(self._others, (task.place, id(task), task))

    def remove(self, task: Task) -> None:
        """It has just ended."""
        self._count_out(task)
        self._removed += 1
        if self._removed > self.size:
            self._ordered = deque(task for task in self._ordered if task.state is WAITING)
            self._others = sorted(entry for entry in self._others if entry[2].state is WAITING)
            self._removed = 0

    def _count_out(self, task: Task) -> None:
        self.size -= 1
        if task.items is not None:
            self.extra_items -= len(task.items) - 1

    def peek(self) -> Task:
        """The first task. There must be one."""
        ordered, others = self._ordered, self._others
        while True:
            in_order = not others or (ordered and ordered[0].place < others[0][0])
            task = ordered[0] if in_order else others[0][2]
            if task.state is WAITING:
                return task
            self._pop(task)
            self._removed -= 1

    def _pop(self, task: Task) -> None:
        if self._ordered and self._ordered[0] is task:
            self._ordered.popleft()
        else:
            heapq.heappop(self._others)

    def take(self, workers: int) -> Task:
        """The first task, or a chunk of it if it is a map that `workers` share."""
        task = self.peek()
        if task.map is not None and task.items is not None:
            size = chunk_size(task.map, len(task.items), workers)
            if size < len(task.items):
                # The rest keeps its entry, just behind any of this chunk that comes back.
                chunk = task.split(size)
                self.extra_items -= size
                if self._others and self._others[0][2] is task:
                    heapq.heapreplace(self._others, (task.place, id(task), task))
                return chunk
        self._pop(task)
        self._count_out(task)
        return task

    def take_ahead(self, most: int) -> list[Task]:
        """The first tasks, up to the first that may not be sent ahead."""
        tasks: list[Task] = []
        ordered, plain = self._ordered, not (self._others or self._removed or self.extra_items)
        for _ in range(min(most, self.size + self.extra_items)):
            if plain and not ordered[0].exclusive:  # as `take`, at a fraction of the cost
                tasks.append(ordered.popleft())
                self.size -= 1
            elif self.size and not self.peek().exclusive:
                tasks.append(self.take(1))
            else:
                break
        return tasks

    def tasks(self) -> list[Task]:
        entries = [*self._ordered, *(entry[2] for entry in self._others)]
        return sorted((task for task in entries if task.state is WAITING), key=lambda t: t.place)


def chunk_size(run: Map, left: int, workers: int) -> int:
    """Chunks shrink towards the end, so that slow items there are spread over the workers."""
    if run.fixed is not None:
        return run.fixed
    by_time = _CHUNK_SECONDS / max(run.seconds, 1e-9)
    return max(1, int(min(by_time, left / workers / (2 if workers > 1 else 1), run.most)))
