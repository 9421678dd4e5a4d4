"""Waiting tasks that not every worker may take, or that are items for batches.

Tasks share a lane if the same workers may run them. Its calls wait in one backlog, and the items of
each batched function in another. There may be thousands of those, so the lane also keeps each
client's items in one heap, whose top leads to the batch that goes next.
"""

import heapq
from collections.abc import Hashable, Iterator

from callq.scheduler.backlog import Backlog, Turns
from callq.scheduler.model import WAITING, Task
from callq.wire.requests import Submit


def batch_key(request: Submit) -> bytes | None:
    batching = request.terms.batching
    return None if batching is None else batching.key


class Lane:
    def __init__(self, needs: frozenset[Hashable], turns: Turns) -> None:
        self.needs, self._turns = needs, turns  # the resources that a worker must have
        self.backlogs: dict[bytes | None, Backlog] = {}  # by `batch_key`; none is empty
        # By client: the items of flushed batches. A stale entry stays until it reaches the top.
        self._items: dict[int, list[tuple[int, int, Task]]] = {}

    def add(self, task: Task) -> Backlog:
        if (backlog := self.backlogs.get(key := batch_key(task.request))) is None:
            backlog = self.backlogs[key] = Backlog(self._turns)
        backlog.add(task)
        if backlog.is_flushed:
            self._offer(task)
        return backlog

    def flush_batch(self, key: bytes | None) -> None:
        """Stop this batch's items from waiting for more."""
        if key is not None and (items := self.backlogs.get(key)) and not items.is_flushed:
            items.is_flushed = True
            for item in items.tasks():
                self._offer(item)

    def _offer(self, item: Task) -> None:
        heap = self._items.setdefault(item.request.client, [])
        heapq.heappush(heap, (item.place, id(item), item))

    def count_orders(self) -> int:
        """The number of the lane's calls, plus one for each batched function."""
        calls = self.backlogs.get(None)
        return len(self.backlogs) + (0 if calls is None else calls.size - 1)

    def choices(self) -> Iterator[Backlog]:
        """A few backlogs, of which one has the lane's next task."""
        if None in self.backlogs:
            yield self.backlogs[None]
        for client, heap in list(self._items.items()):
            while heap and heap[0][2].state is not WAITING:
                heapq.heappop(heap)
            if heap:
                yield self.backlogs[batch_key(heap[0][2].request)]
            else:
                del self._items[client]
