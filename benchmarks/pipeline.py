"""Checking an up-to-date pipeline, beside joblib.Memory serving as many hits.

    python benchmarks/pipeline.py

Every branch has a value of its own, so the check reads and verifies one stored object for each.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import joblib

import callq

SIZES = (1_000, 10_000)
REPEATS = 5


def square(number: int) -> int:
    return number * number


def best(action: Callable[[], object], repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return min(times)


def make(store: Path, size: int, expected: list[str]) -> None:
    pipe = callq.Pipeline(store)
    pipe.target(name="number")(lambda: list(range(size)))
    pipe.target(map="number")(square)
    assert pipe.make().built == expected


def measure(folder: Path, size: int) -> dict[str, float]:
    cached = joblib.Memory(folder / "joblib", verbose=0).cache(square)

    def call_all() -> None:
        assert sum(map(cached, range(size))) == sum(map(square, range(size)))

    return {
        "callq, first build": best(lambda: make(folder / "callq", size, ["number", "square"]), 1),
        "joblib, misses": best(call_all, 1),
        "callq, up to date": best(lambda: make(folder / "callq", size, [])),
        "joblib, hits": best(call_all),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = (measure(Path(folder, str(size)), size) for size in SIZES)
    print(f"{'seconds':20}{SIZES[0]:>10,}{SIZES[1]:>10,}")
    for name in small:
        print(f"{name:20}{small[name]:10.3f}{large[name]:10.3f}")
    check = large["callq, up to date"]
    print(
        f"\ncheck / joblib's hits at {SIZES[1]:,}: {check / large['joblib, hits']:.2f} (at most 1)"
    )
    print(f"growth of the check: {check / small['callq, up to date']:.1f} (linear is 10)")


if __name__ == "__main__":
    main()
