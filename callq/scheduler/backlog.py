"""Tasks that wait for a worker, and which of them goes next.

The most urgent goes first. Among equals, clients take turns, so that one's backlog never starves
another, and each client's own tasks go in the order of their places.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Container

from callq.scheduler.model import WAITING, Map, Task

# A task's place is its order of submission, less this for each step of priority.
PRIORITY_STEP = 1 << 48

_CHUNK_SECONDS = 0.004


class Turns(dict[int, int]):
    """When each client was last served, from any backlog."""

    def __init__(self) -> None:
        self.ticks = itertools.count(1)

    def rank(self, task: Task) -> tuple[int, int, int]:
        return task.place // PRIORITY_STEP, self.get(task.request.client, 0), task.place


class _ByPlace:
    """A deque for tasks that arrive in order, so that cost stays flat, and a heap for the rest.

    A task that ends while it waits keeps its entry, until the entry reaches the front or most
    entries are stale.
    """

    def __init__(self) -> None:
        self.size = self.removed = 0
        self.ordered: deque[Task] = deque()
        self.others: list[tuple[int, int, Task]] = []

    def remove(self) -> None:
        self.size -= 1
        self.removed += 1
        if self.removed > self.size:
            self.ordered = deque(task for task in self.ordered if task.state is WAITING)
            self.others = sorted(entry for entry in self.others if entry[2].state is WAITING)
            self.removed = 0

    def peek(self) -> Task:
        ordered, others = self.ordered, self.others
        while True:
            in_order = not others or (ordered and ordered[0].place < others[0][0])
            task = ordered[0] if in_order else others[0][2]
            if task.state is WAITING:
                return task
            self.pop(task)
            self.removed -= 1

    def pop(self, first: Task) -> None:
        if self.ordered and self.ordered[0] is first:
            self.ordered.popleft()
        else:
            heapq.heappop(self.others)


class Backlog:
    def __init__(self, turns: Turns) -> None:
        self.size = 0
        self.is_flushed = False  # whether a batch's items have stopped waiting for more
        self.extra_items = 0  # the items of the maps here, less one for each map
        self._turns = turns
        self._of: dict[int, _ByPlace] = {}  # by client; empty only if it is the only one

    def add(self, task: Task) -> None:
        if (own := self._of.get(task.request.client)) is None:
            if not self.size:
                self._of.clear()
            own = self._of[task.request.client] = _ByPlace()
        self.size += 1
        own.size += 1
        if task.items is not None:
            self.extra_items += len(task.items) - 1
        if not own.ordered or own.ordered[-1].place < task.place:
            own.ordered.append(task)
        else:
            heapq.heappush(own.others, (task.place, id(task), task))

    def remove(self, task: Task) -> None:
        """Remove a waiting task that has just ended."""
        self._of[task.request.client].remove()
        self._count_out(task, 1)

    def _count_out(self, last: Task, count: int) -> None:
        self.size -= count
        if last.items is not None:
            self.extra_items -= len(last.items) - 1
        if len(self._of) > 1 and not self._of[last.request.client].size:
            del self._of[last.request.client]

    def peek(self) -> Task:
        """The next task. There must be one."""
        if len(self._of) == 1:
            (only,) = self._of.values()
            return only.peek()
        return min(map(_ByPlace.peek, self._of.values()), key=self._turns.rank)

    def take(self, workers: int) -> Task:
        """The next task, or a chunk of it if it is a map that `workers` share."""
        return self._take(self.peek(), workers)

    def _take(self, task: Task, workers: int) -> Task:
        own = self._of[task.request.client]
        self._turns[task.request.client] = next(self._turns.ticks)
        if task.map is not None and task.items is not None:
            size = chunk_size(task.map, len(task.items), workers)
            if size < len(task.items):
                # The rest keeps its entry, just behind any of this chunk that comes back.
                chunk = task.split(size)
                self.extra_items -= size
                if own.others and own.others[0][2] is task:
                    heapq.heapreplace(own.others, (task.place, id(task), task))
                return chunk
        own.pop(task)
        own.size -= 1
        self._count_out(task, 1)
        return task

    def take_ahead(self, most: int, functions: Container[str] | None = None) -> list[Task]:
        """The next tasks of one client and one priority, up to one that may not be sent ahead.

        If the names of `functions` are given, only their tasks may be.
        """
        tasks: list[Task] = []
        first = self.peek()
        own, end = self._of[first.request.client], first.place | PRIORITY_STEP - 1
        if own.others or own.removed or self.extra_items or functions is not None:
            while len(tasks) < most and own.size:
                if (task := own.peek()).exclusive or task.place > end:
                    break
                if functions is not None and task.request.name not in functions:
                    break
                tasks.append(self._take(task, 1))
            return tasks
        ordered = own.ordered  # a fast path with the same result
        for _ in range(min(most, own.size)):
            if ordered[0].exclusive or ordered[0].place > end:
                break
            tasks.append(ordered.popleft())
        if tasks:
            own.size -= len(tasks)
            self._turns[first.request.client] = next(self._turns.ticks)
            self._count_out(first, len(tasks))
        return tasks

    def count_ahead_of_new(self, most: int) -> int:
        """How many tasks, up to `most`, surely come before a new task of the default priority."""
        own = next(iter(self._of.values()), None)
        if own is None or (count := min(most + own.removed, len(own.ordered))) <= own.removed:
            return 0
        return count - own.removed if own.ordered[count - 1].place < PRIORITY_STEP else 0

    def tasks(self) -> list[Task]:
        entries = [task for own in self._of.values() for task in own.ordered]
        entries += [entry[2] for own in self._of.values() for entry in own.others]
        return sorted((task for task in entries if task.state is WAITING), key=lambda t: t.place)


def chunk_size(run: Map, left: int, workers: int) -> int:
    """Chunks shrink towards the end, so that slow items there are spread over the workers."""
    if run.fixed is not None:
        return run.fixed
    by_time = _CHUNK_SECONDS / max(run.seconds, 1e-9)
    return max(1, int(min(by_time, left / workers / (2 if workers > 1 else 1), run.most)))
