"""One measurement of one pool: `workloads.py WORK POOL` prints its figures as JSON."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter, sleep
from typing import Any

import tasks
from adapters import WORKERS, Adapter, open_pool

Figures = list[float | None]


def run_all(pool: Adapter, fn: Any, items: Any) -> list[Any]:
    submit = pool.submit
    return list(map(pool.result, [submit(fn, item) for item in items]))


def worker_pids(pool: Adapter) -> set[int]:
    """Also makes sure that every worker is up."""
    pids: set[int] = set()
    while len(pids) < WORKERS:
        pids.update(run_all(pool, tasks.pid_after, [0.05] * WORKERS))
    return pids


def timed(work: Callable[[], Any], expected: Any) -> float:
    started = perf_counter()
    result = work()
    seconds = perf_counter() - started
    assert result == expected
    return seconds


def rate(run: Callable[[range], list[Any]], most: int) -> float:
    """Items a second, over `most` items or as many as take about two seconds."""
    count = 100
    while True:
        seconds = timed(lambda: run(range(count)), list(range(count)))  # noqa: B023
        if count == most or seconds > 1:
            return count / seconds
        count = min(most, count * 10, int(count * 2 / seconds))


def pss(pids: set[int]) -> float:
    import psutil

    return float(sum(psutil.Process(pid).memory_full_info().pss for pid in pids))


def round_trips(pool: Adapter, value: Any, seconds: float, pause: float = 0.0) -> list[float]:
    """In µs, and sorted. The first few, in which workers import what they need, are left out."""
    run_all(pool, tasks.no_op, [value] * 8)
    times, until = [], perf_counter() + seconds
    while len(times) < 10_000 and perf_counter() < until:
        if pause:
            sleep(pause)
        started = perf_counter()
        result = pool.result(pool.submit(tasks.no_op, value))
        times.append((perf_counter() - started) * 1e6)
        del result
    return sorted(times)


def round_trip(pool: Adapter) -> Figures:
    times = round_trips(pool, 1, 1.5)
    paused = round_trips(pool, 1, 0.75, pause=0.003)
    return [median(times), times[len(times) * 99 // 100], median(paused)]


def awaited(pool: Adapter) -> Figures:
    """A peer is awaited through `run_in_executor`, so it must be an Executor."""
    import asyncio

    async def measure() -> float:
        loop, times, until = asyncio.get_running_loop(), [], perf_counter() + 1
        is_awaitable = hasattr(pool.submit(tasks.no_op, 1), "__await__")
        submit = pool.submit if is_awaitable else partial(loop.run_in_executor, pool.executor)
        while (started := perf_counter()) < until:
            await submit(tasks.no_op, 1)
            times.append((perf_counter() - started) * 1e6)
        return median(times)

    return [asyncio.run(measure())]


def payload_values() -> list[Any]:
    import numpy
    import pandas

    return [
        numpy.ones(384, "float32"),
        numpy.ones((224, 224, 3), "uint8"),
        numpy.ones(125_000),
        numpy.ones(1_250_000),
        pandas.DataFrame({"id": range(1000), "name": [f"name {n}" for n in range(1000)]}),
        [{"id": n, "name": f"name {n}", "score": n / 7} for n in range(1000)],
    ]


def payloads(pool: Adapter) -> Figures:
    return [median(round_trips(pool, value, 0.6)) for value in payload_values()]


def submit(pool: Adapter) -> Figures:
    return [rate(lambda items: run_all(pool, tasks.no_op, items), 50_000)]


def submit_lambda(pool: Adapter) -> Figures:
    if not pool.lambdas:
        return [None]
    return [rate(lambda items: run_all(pool, lambda value: value, items), 50_000)]


def default_map(pool: Adapter) -> Figures:
    return [rate(lambda items: list(pool.map(tasks.no_op, items)), 1_000_000)]


def core_use(pool: Adapter) -> Figures:
    def run(items: range) -> list[int]:
        return [n for n, _ in enumerate(run_all(pool, tasks.spin, [1e-4] * len(items)))]

    return [100 * rate(run, 20_000) * 1e-4 / WORKERS]


def array(pool: Adapter) -> Figures:
    import numpy

    data = numpy.ones(12_500_000)
    times = [
        timed(lambda: pool.result(pool.submit(tasks.no_op, data)).sum(), len(data))
        for _ in range(21)
    ]
    return [sorted(times)[10] * 1e3]


def shared(pool: Adapter) -> Figures:
    """A pool with no way to share is given the array with each task."""
    import numpy

    data, pids = numpy.ones(12_500_000), worker_pids(pool)
    run_all(pool, tasks.no_op, [data[:1]] * 20)
    while any("numpy" not in open(f"/proc/{pid}/maps").read() for pid in pids):  # noqa: SIM115
        run_all(pool, tasks.no_op, [data[:1]] * 20)
    before, started = pss(pids), perf_counter()
    handle = pool.share(data)
    futures = [pool.submit(tasks.read_slice, handle, part) for part in range(200)]
    assert sum(map(pool.result, futures)) == len(data)
    seconds = perf_counter() - started
    return [seconds * 1e3, None if handle is data else (pss(pids) - before) / data.nbytes]


def model(pool: Adapter) -> Figures:
    texts = [f"Sentence number {n} describes a queue of tasks and its workers." for n in range(8)]
    run_all(pool, tasks.embed, [texts] * 20)
    return [100 / timed(lambda: len(run_all(pool, tasks.embed, [texts] * 100)), 100)]


def main(work: str, name: str) -> Figures:
    started = perf_counter()
    pool = open_pool(name)
    pool.result(pool.submit(tasks.no_op, 1))
    first_result = perf_counter() - started
    pids = worker_pids(pool)
    figures = [first_result * 1e3, pss(pids) / 1e6] if work == "start" else globals()[work](pool)
    pool.close()
    return figures


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sending large graph")
    print(str(main(*sys.argv[1:])).replace("None", "null"))
