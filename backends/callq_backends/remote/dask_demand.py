"""callq's workers as a Dask scheduler sees them: where each goes, and how many are wanted.

They are not Dask tasks, so an adaptive cluster would think itself idle. This plugin raises the size
that the scheduler advises to a thread for each, and keeps their Dask workers from being retired.
While the cluster may still grow, a callq worker waits for a thread of its own. On any other
cluster, they share the threads that there are.
"""

import math
import pickle
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin

# A launch that has found no place counts for this long, and is asked for again well within it.
_WAITING_SECONDS = 3.0
# Where the caller cannot see how the cluster is scaled, it is adaptive if anyone asks for advice
# within the first of these times, or has asked within the second.
_FIRST_ADVICE_SECONDS, _ADVICE_SECONDS = 3.0, 60.0
# Nor can the caller see its maximum then, so a launch waits only this long for a thread of its own.
GROWING_SECONDS = 60.0


class Demand(SchedulerPlugin):
    name = "callq"

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._placed: Counter[str] = Counter()  # how many supervisors each Dask worker has
        self._waiting: dict[str, tuple[float, float]] = {}  # by token: since when, and until when
        self._adaptive_until = time.monotonic() + _FIRST_ADVICE_SECONDS
        self._group_of: Callable[[Any], Hashable] = attrgetter("address")
        # A plugin has no hook for scaling up, and is not told which workers are retired together.
        self._own_target, self._own_to_close = scheduler.adaptive_target, scheduler.workers_to_close
        scheduler.adaptive_target = scheduler.handlers["adaptive_target"] = self._target
        scheduler.workers_to_close = scheduler.handlers["workers_to_close"] = self._to_close

    def _target(self, target_duration: Any = None) -> int:
        now, workers = time.monotonic(), self._scheduler.workers.values()
        self._adaptive_until = now + _ADVICE_SECONDS
        wanted = self._placed.total() + sum(until > now for _, until in self._waiting.values())
        if threads := sum(worker.nthreads for worker in workers):
            needed = math.ceil(wanted * len(workers) / threads)
        else:
            needed = min(wanted, 1)  # the first Dask worker shows how many threads each has
        return max(int(self._own_target(target_duration)), needed)

    def _to_close(self, *args: Any, key: Any = None, **options: Any) -> Any:
        """`key` is an adaptive cluster's `worker_key`. Dask would unpickle it just so."""
        key = pickle.loads(key) if isinstance(key, bytes) else key
        self._group_of = key or attrgetter("address")
        return self._own_to_close(*args, key=key, **options)

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        hosts = (each for each in scheduler.workers.values() if each.address in self._placed)
        kept = set(map(self._group_of, hosts))
        return [worker for worker in workers if self._group_of(worker) not in kept]

    def may_grow(self, most: float | None) -> bool:
        """`most` is the size that the cluster adapts up to, if the caller knows."""
        if most is None:
            return time.monotonic() < self._adaptive_until
        return len(self._scheduler.workers) < most

    def choose(self, token: str, liveness: float, most: float | None) -> Any:
        """The Dask worker for a launch, or None if the launch must ask again."""
        now, running = time.monotonic(), self._scheduler.running
        self._waiting = {t: times for t, times in self._waiting.items() if times[1] > now}
        since = self._waiting[token][0] if token in self._waiting else now
        if self.may_grow(most) and (most is not None or now < since + GROWING_SECONDS):
            running = [each for each in running if self._placed[each.address] < each.nthreads]
        if not running:
            self._waiting[token] = since, now + _WAITING_SECONDS
            return None
        self._waiting.pop(token, None)
        return min(running, key=partial(self._load, time.time() - liveness / 2))

    def _load(self, quiet_since: float, worker: Any) -> tuple[bool, float, str]:
        is_quiet = worker.last_seen < quiet_since
        return is_quiet, (self._placed[worker.address] + 1) / worker.nthreads, worker.address

    @contextmanager
    def occupying(self, worker: Any) -> Iterator[None]:
        self._placed[worker.address] += 1
        try:
            yield
        finally:
            self._placed -= Counter([worker.address])  # which drops a count of zero
