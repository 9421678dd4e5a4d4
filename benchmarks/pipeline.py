"""Building and checking a pipeline beside joblib.Memory, and what watching and large values cost.

    python benchmarks/pipeline.py

Every branch has a value of its own, so the check reads and verifies one stored object for each.
callq and joblib take turns, each round in a new folder, and the medians are shown.
"""

import glob
import importlib
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import joblib
import numpy as np

import callq

SIZES = (1_000, 10_000)
ROUNDS = 5
GLOBS = (500, 1_500)
AGES = (20, 310)
OPENS = 10_000
LARGE = 10**9


def square(number: int) -> int:
    return number * number


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def make(store: Path, size: int, expected: list[str]) -> None:
    pipe = callq.Pipeline(store)
    pipe.target(name="number")(lambda: list(range(size)))
    pipe.target(map="number")(square)
    assert pipe.make().built == expected


def branches(folder: Path, size: int) -> dict[str, float]:
    cached = joblib.Memory(folder / "joblib", verbose=0).cache(square)

    def call_all() -> None:
        assert sum(map(cached, range(size))) == sum(map(square, range(size)))

    return {
        "callq, first build": timed(lambda: make(folder / "callq", size, ["number", "square"])),
        "joblib, misses": timed(call_all),
        "callq, up to date": timed(lambda: make(folder / "callq", size, [])),
        "joblib, hits": timed(call_all),
    }


def globbing(folder: Path, size: int) -> dict[str, float]:
    """Each branch globs for its own file, in a folder that has them all."""
    (data := folder / "data").mkdir()
    for number in range(size):
        (data / f"{number}_a.csv").touch()
    pipe = callq.Pipeline(folder / "store")
    pipe.target(name="found", map={"n": range(size)})(lambda n: glob.glob(f"{data}/{n}_*.csv"))
    pipe.make()
    return {"check": timed(pipe.make)}


def ageing(folder: Path, edited: str) -> dict[str, float]:
    """Builds of 20 branches in this process, each after an edit. Five are timed at each age."""
    times, data = [], folder / "data"
    for age in range(AGES[1]):
        factor, size = (age, 1) if edited == "code" else (1, age)
        data.write_text("x" * size)
        pipe = callq.Pipeline(folder / "store")
        pipe.target(name="a", map={"n": range(20)})(lambda n, k=factor: n * k * data.read_text())
        times.append(timed(lambda pipe=pipe: pipe.make(max_workers=0)))
    return {f"build {age}": statistics.median(times[age - 5 : age]) for age in AGES}


def watching(folder: Path) -> dict[str, float]:
    """Inside a task, in a new worker, with and without the kernel's filter."""
    data = folder / "data"
    data.write_text("x")

    def costs() -> tuple[float, float, float]:
        opening = timed(lambda: [open(data, "rb").close() for _ in range(OPENS)])
        with open(folder / "written", "wb", buffering=0) as file:
            writing = timed(lambda: [file.write(b"x") for _ in range(OPENS)])
        importing = timed(lambda: importlib.import_module("pandas"))
        return opening / OPENS * 1e6, writing / OPENS * 1e6, importing

    pipe = callq.Pipeline(folder / "store")
    pipe.target(name="traced", cue="always")(costs)
    pipe.make(max_workers=1)
    with callq.TaskQueue(1) as queue:
        queue.submit(importlib.import_module, "numpy.random").exception()  # As seeding does.
        plain = queue.submit(costs).result()
    figures = *pipe.read("traced"), *plain
    kinds = "open{} (µs)", "write{} (µs)", "import pandas{} (s)"
    names = [kind.format(way) for way in (", traced", "") for kind in kinds]
    return dict(sorted(zip(names, figures, strict=True)))


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / LARGE


def memory(folder: Path) -> dict[str, float]:
    """One worker makes the value and then takes it as input, so its peak covers both."""
    pipe = callq.Pipeline(folder / "store")
    pipe.target(name="large")(lambda: np.ones(LARGE // 8))
    pipe.target(name="worker")(lambda large: (large.sum(), peak()))
    pipe.make(max_workers=1)
    building = peak()
    assert pipe.read("large").sum() == LARGE // 8
    return {"worker": pipe.read("worker")[1], "caller": building, "caller, after read": peak()}


def medians(measure: Callable[[Path], dict[str, float]], rounds: int = ROUNDS) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as top:
        results = [measure(Path(tempfile.mkdtemp(dir=top))) for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in results) for name in results[0]}


def main() -> None:
    print("peak memory with a value of 1 GB, in GB (under 1.5)")
    for name, size in medians(memory, rounds=1).items():
        print(f"{name:26}{size:10.2f}")
    small, large = (medians(lambda folder, size=size: branches(folder, size)) for size in SIZES)
    print(f"\n{'seconds':26}{SIZES[0]:>10,}{SIZES[1]:>10,}")
    for name in small:
        print(f"{name:26}{small[name]:10.3f}{large[name]:10.3f}")
    check, build = large["callq, up to date"], large["callq, first build"]
    print(f"\ncheck / joblib's hits: {check / large['joblib, hits']:.2f} (under 0.5)")
    print(f"first build / joblib's misses: {build / large['joblib, misses']:.2f} (at most 1.5)")
    print(f"growth of the check: {check / small['callq, up to date']:.1f} (linear is 10)")
    few, many = (medians(lambda folder, size=size: globbing(folder, size), 1) for size in GLOBS)
    print(f"growth with a glob in each branch: {many['check'] / few['check']:.1f} (linear is 3)")
    for edited in ("code", "data"):
        young, old = medians(partial(ageing, edited=edited), rounds=1).values()
        print(
            f"build {AGES[1]} / {AGES[0]}, after edits of {edited}: {old / young:.2f} (flat is 1)"
        )
    print()
    for name, cost in medians(watching).items():
        print(f"{name:26}{cost:10.2f}")


if __name__ == "__main__":
    main()
