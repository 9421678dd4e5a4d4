"""A queue's metrics for Prometheus: `REGISTRY.register(callq.prometheus.Collector(q))`."""

import os
from collections import Counter as Tally
from collections.abc import Iterator
from typing import Any

import callq

try:
    from prometheus_client import Counter, Histogram, values
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector as Base
except ModuleNotFoundError as error:
    raise callq.MissingExtra("callq.prometheus", "prometheus") from error

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300
_SIZES = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024
_STATES = "starting", "idle", "busy", "stopping", "failed"


class Collector(Base):
    """Counts a queue's tasks from now on, and reads its workers and backlog at each scrape.

    For a named queue the tasks are this process's own, and carry its pid as the label `client`, so
    that scrapes which reach different web processes never mix their counts.

    With `PROMETHEUS_MULTIPROC_DIR`, the counts of tasks go to that folder, and the registry's
    `MultiProcessCollector` shows their sum over all processes. This then shows only the rest.

    Args:
        prefix: What each metric's name begins with. Two queues in one registry need two.
    """

    def __init__(self, queue: "callq.TaskQueue", prefix: str = "callq") -> None:
        self._queue, self._prefix = queue, prefix
        self._is_summed = values.ValueClass is not values.MutexValue
        self._tasks = _Tasks(prefix, by_client=queue.name is not None and not self._is_summed)
        queue.add_observer(self._tasks.observe)  # not this object, which would keep the queue

    def collect(self) -> Iterator[Metric]:
        for metric in () if self._is_summed else self._tasks.metrics:
            yield from metric.collect()
        status, prefix = self._queue.status(), self._prefix
        yield GaugeMetricFamily(f"{prefix}_pending_tasks", "Tasks that wait", status.pending)
        yield GaugeMetricFamily(f"{prefix}_running_tasks", "Tasks that run", status.running)
        yield CounterMetricFamily(f"{prefix}_worker_crashes", "Workers that died", status.crashes)
        workers = GaugeMetricFamily(f"{prefix}_workers", "Workers by state", labels=["state"])
        for state in _STATES:
            workers.add_metric([state], sum(each.state == state for each in status.workers))
        yield workers
        name = f"{prefix}_worker_memory_bytes"
        memory = GaugeMetricFamily(name, "Resident memory", labels=["worker"])
        for each in status.workers:
            if each.rss is not None:
                memory.add_metric([str(each.index)], each.rss)
        yield memory


class _Tasks:
    def __init__(self, prefix: str, by_client: bool) -> None:
        labels = ["function", "client"] if by_client else ["function"]

        def make(kind: Any, name: str, text: str, *more: str, **options: Any) -> Any:
            return kind(name, text, [*labels, *more], prefix, registry=None, **options)

        self._by_client = by_client
        self._items: Tally[tuple[str, int]] = Tally()
        self.metrics = (
            make(Counter, "tasks", "Tasks that have ended", "status"),
            make(Histogram, "task_wait_seconds", "Time in the queue", buckets=_SECONDS),
            make(Histogram, "task_run_seconds", "Time in a worker", buckets=_SECONDS),
            make(Histogram, "batch_size", "Items in a batch", buckets=_SIZES),
        )

    def observe(self, event: "callq.TaskEvent | callq.WorkerEvent") -> None:
        if not isinstance(event, callq.TaskEvent):
            return
        ended, waits, runs, batches = self.metrics
        labels = (event.name, os.getpid()) if self._by_client else (event.name,)
        ended.labels(*labels, event.status).inc()
        waits.labels(*labels).observe(event.waited)
        if event.seconds is not None:
            runs.labels(*labels).observe(event.seconds)
        if size := event.batch_size:  # each item of a batch has an event; count the batch once
            if self._items[event.name, size] % size == 0:
                batches.labels(*labels).observe(size)
            self._items[event.name, size] += 1
