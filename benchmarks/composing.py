"""Tasks that compose: `python benchmarks/composing.py`.

Graphs of small tasks run beside Dask's, in turns, and the median is shown. Then fifty customers'
models are served from ten workers that each keep five, with affinity and without.
"""

import functools
import operator
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from adapters import Adapter, open_pool

import callq

ROUNDS = 3
CUSTOMERS, WORKERS, KEPT, REQUESTS, VISITORS = 50, 10, 5, 2000, 4


def tree(pool: Adapter, leaves: int) -> None:
    level = [pool.submit(abs, 1) for _ in range(leaves)]
    while len(level) > 1:
        level = [pool.submit(operator.add, *level[at : at + 2]) for at in range(0, len(level), 2)]
    assert pool.result(level[0]) == leaves


def chain(pool: Adapter, length: int) -> None:
    last = pool.submit(abs, 1)
    for _ in range(length - 1):
        last = pool.submit(operator.add, last, 1)
    assert pool.result(last) == length


def seconds(graph: Callable[[Adapter, int], None], pool: Adapter, size: int) -> float:
    started = time.perf_counter()
    graph(pool, size)
    return time.perf_counter() - started


def graphs() -> None:
    ours, dask = open_pool("subprocess"), open_pool("Dask")
    for pool in (ours, dask):
        tree(pool, 16)
    print("| | callq, s | Dask, s | ratio | target |\n" + "|---" * 5 + "|")
    for title, graph, size in (
        ("A tree of 1,024 leaves", tree, 1024),
        ("A chain of 1,000", chain, 1000),
    ):
        rounds = [[seconds(graph, pool, size) for pool in (ours, dask)] for _ in range(ROUNDS)]
        first, second = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {title} | {first:.3g} | {second:.3g} | {first / second:.2g} | < 0.2 |")
    dask.close()
    short, long = (seconds(chain, ours, size) for size in (10_000, 100_000))
    print(f"\nA chain of 100,000 takes {long:.3g} s: {long / short:.3g} times one of 10,000.")
    ours.close()


@functools.lru_cache(KEPT)
def model_of(customer: int) -> int:
    time.sleep(0.02)
    return customer


def predict(customer: int) -> Any:
    time.sleep(0.002)
    return model_of(customer)


def count_loads(with_affinity: bool) -> int:
    customers = random.Random(0).choices(range(CUSTOMERS), k=REQUESTS)
    with callq.TaskQueue(WORKERS) as q, ThreadPoolExecutor(VISITORS) as visitors:

        def ask(customer: int) -> Any:
            view = q.options(affinity=customer if with_affinity else None)
            return view.submit(predict, customer).result()

        q.ready().result()
        assert list(visitors.map(ask, customers)) == customers
        return sum(each.result() for each in q.broadcast(lambda: model_of.cache_info().misses))


if __name__ == "__main__":
    graphs()
    loads = count_loads(True), count_loads(False)
    print(f"{REQUESTS} requests load {loads[0]} models with affinity, and {loads[1]} without.")
