"""What a `submit` costs its caller when the task reads a large global that has not changed."""

import hashlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd

import callq

ROUNDS = 15
DATA: Any = None


def size() -> int:
    return len(DATA)


def milliseconds(work: Callable[[], object]) -> float:
    """The median of this process's CPU time, after a first run."""
    samples = []
    for _ in range(ROUNDS + 1):
        started = time.process_time()
        work()
        samples.append(time.process_time() - started)
    return statistics.median(samples[1:]) * 1000


def each_submit(pool: Executor) -> float:
    with pool:
        return milliseconds(lambda: pool.submit(size).result())


def main() -> None:
    global DATA
    numbers = np.random.default_rng(0).random((2_500_000, 10))
    values = {
        "200 MB frame": pd.DataFrame(numbers),
        "tuple of a million": tuple(range(10**6)),
        "dict of a million": {f"k{n}": n for n in range(10**6)},
        "list of a million": list(range(10**6)),
    }
    print("| Global | callq (ms) | ProcessPoolExecutor (ms) |")
    costs = {}
    for name, DATA in values.items():  # noqa: B007
        peer = each_submit(ProcessPoolExecutor(1, multiprocessing.get_context("fork")))
        costs[name] = each_submit(callq.TaskQueue(1)), peer
        print(f"| {name} | {costs[name][0]:.3g} | {peer:.3g} |")
    sha256 = milliseconds(lambda: hashlib.sha256(numbers))
    ratio = costs["200 MB frame"][0] / sha256
    print(f"The frame against its SHA-256 ({sha256:.3g} ms): {ratio:.2f}, target at most 0.25")
    ours, peer = costs["tuple of a million"]
    print(f"The tuple against the pool: {ours / peer:.2f}, target at most 2")


if __name__ == "__main__":
    main()
