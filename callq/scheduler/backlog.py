"""Tasks that wait for a worker, by priority and then by order of submission."""

import heapq
from collections import deque

from callq.scheduler.model import Pace, Task

_CHUNK_SECONDS = 0.004


class Backlog:
    """A deque for tasks that arrive in order, so that cost stays flat, and a heap for the rest."""

    def __init__(self) -> None:
        self.size = 0
        self.extra_items = 0  # how many more than `size` the maps here amount to
        self._ordered: deque[Task] = deque()
        self._others: list[tuple[int, int, Task]] = []
        self._removed = 0

    def add(self, task: Task) -> None:
        task.backlog = self
        self.size += 1
        if task.items is not None:
            self.extra_items += len(task.items) - 1
        if not self._ordered or self._ordered[-1].place < task.place:
            self._ordered.append(task)
        else:
            heapq.heappush(self._others, (task.place, id(task), task))

    def remove(self, task: Task) -> None:
        """For good. Its entry stays until it comes up, or until such entries are the majority."""
        self._count_out(task)
        self._removed += 1
        if self._removed > self.size:
            self._ordered = deque(task for task in self._ordered if task.backlog is self)
            self._others = sorted(entry for entry in self._others if entry[2].backlog is self)
            self._removed = 0

    def _count_out(self, task: Task) -> None:
        task.backlog = None
        self.size -= 1
        if task.items is not None:
            self.extra_items -= len(task.items) - 1

    def take(self, workers: int, ahead: bool = False) -> Task | None:
        """The next task or chunk. With `ahead`, only if it may be sent ahead."""
        ordered, others = self._ordered, self._others
        while self.size:
            in_order = not others or (ordered and ordered[0].place < others[0][0])
            task = ordered[0] if in_order else others[0][2]
            present = task.backlog is self
            if present and ahead and task.alone:
                break
            if present and task.items is not None and (chunk := self._split(task, workers)):
                return chunk
            if in_order:
                ordered.popleft()
            else:
                heapq.heappop(others)
            if present:
                self._count_out(task)
                return task
            self._removed -= 1
        return None

    def _split(self, task: Task, workers: int) -> Task | None:
        """The rest keeps its entry, and a place just behind any of this chunk that comes back."""
        assert task.items is not None and task.pace is not None
        size = chunk_size(task.pace, len(task.items), workers)
        if size >= len(task.items):
            return None
        chunk = task.part(items=task.items[:size])
        task.items = task.items[size:]
        task.place += size
        self.extra_items -= size
        if self._others and self._others[0][2] is task:
            heapq.heapreplace(self._others, (task.place, id(task), task))
        return chunk

    def tasks(self) -> list[Task]:
        entries = [*self._ordered, *(entry[2] for entry in self._others)]
        return sorted((task for task in entries if task.backlog is self), key=lambda t: t.place)


def chunk_size(pace: Pace, left: int, workers: int) -> int:
    """Chunks shrink towards the end, so that slow items there are spread over the workers."""
    if pace.fixed is not None:
        return pace.fixed
    by_time = _CHUNK_SECONDS / max(pace.seconds, 1e-9)
    return max(1, int(min(by_time, left / workers / (2 if workers > 1 else 1), pace.most)))
