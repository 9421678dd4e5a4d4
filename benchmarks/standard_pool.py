"""Where callq does as `ProcessPoolExecutor` does: `python benchmarks/standard_pool.py`.

In each row the two ways take turns, and the median is shown.
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import pandas as pd

import callq

WORKERS, ROUNDS = 2, 7


def total() -> int:
    return int(pd.Series([1, 2]).sum())


def first_result(context: Any) -> float:
    started = time.perf_counter()
    with callq.TaskQueue(WORKERS, context) as q:
        assert q.submit(total).result() == 3
        return time.perf_counter() - started


def element(array: Any, index: int) -> float:
    return float(array[index])


def each_item(make: Callable[[int], Executor], megabytes: int, count: int) -> float:
    fn = partial(element, np.ones(megabytes * 125_000))
    with make(WORKERS) as pool:
        list(pool.map(fn, range(2 * WORKERS)))
        started = time.perf_counter()
        assert sum(pool.map(fn, range(count))) == count
        return (time.perf_counter() - started) / count


def show(title: str, ours: Callable[[], float], other: Callable[[], float], target: float) -> None:
    rounds = [(ours(), other()) for _ in range(ROUNDS)]
    first, second = (statistics.median(column) * 1000 for column in zip(*rounds, strict=True))
    print(f"| {title} | {first:.3g} | {second:.3g} | {first / second:.2g} | < {target} |")


def main() -> None:
    print("| | ms | against, ms | ratio | target |\n" + "|---" * 5 + "|")
    forked, fresh = partial(first_result, get_context("fork")), partial(first_result, None)
    show("First result with pandas loaded: forked workers against fresh ones", forked, fresh, 0.3)
    for megabytes, count in (1, 400), (80, 12):
        ours, standard = (
            partial(each_item, make, megabytes, count)
            for make in (callq.TaskQueue, ProcessPoolExecutor)
        )
        title = f"An item of `map(partial(f, {megabytes} MB array))`, against the standard pool"
        show(title, ours, standard, 1)


if __name__ == "__main__":
    main()
