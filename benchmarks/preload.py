"""What `preload=` saves eight workers that need torch and pandas: `python benchmarks/preload.py`.

Each measurement runs in a fresh process, the two ways take turns, and the median is shown.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from importlib import import_module

import psutil

import callq

WORKERS = 8
MODULES = ["torch", "pandas"]
# Each figure's title, and the most that it may be with preload, as a share of what it is without.
FIGURES = {
    "all workers ready (s)": 0.4,
    "PSS of all their processes (MB)": 0.4,
    "a crashed worker replaced (s)": 0.1,
}


def load() -> None:
    for name in MODULES:
        import_module(name)


def use() -> float:
    import pandas
    import torch

    return float(pandas.Series(torch.ones(100).tolist()).sum())


def measure(backend: str, preload: list[str]) -> tuple[float, float, float]:
    started = time.perf_counter()
    with callq.TaskQueue(WORKERS, backend=backend, initializer=load, preload=preload) as q:
        q.ready().result()
        ready = time.perf_counter() - started
        assert [future.result() for future in q.broadcast(use)] == [100] * WORKERS
        processes = psutil.Process().children(recursive=True)
        memory = sum(process.memory_full_info().pss for process in processes) / 1e6
        started = time.perf_counter()
        assert isinstance(q.submit(os._exit, 1).exception(), callq.WorkerCrashed)
        q.ready().result()
        return ready, memory, time.perf_counter() - started


def in_fresh_process(backend: str, preload: list[str]) -> list[float]:
    command = [sys.executable, __file__, "--backend", backend, "--once", *preload]
    figures: list[float] = json.loads(subprocess.check_output(command))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["subprocess", "zmq"], default="subprocess")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--once", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once is not None:
        print(json.dumps(measure(options.backend, options.once)))
        return
    rounds = [
        [in_fresh_process(options.backend, preload) for preload in ([], MODULES)]
        for _ in range(options.rounds)
    ]
    print("| | without | with `preload` | ratio | target |\n" + "|---" * 5 + "|")
    for position, (title, target) in enumerate(FIGURES.items()):
        plain, forked = (statistics.median(r[way][position] for r in rounds) for way in (0, 1))
        print(f"| {title} | {plain:.4g} | {forked:.4g} | {forked / plain:.2g} | ≤ {target} |")


if __name__ == "__main__":
    main()
