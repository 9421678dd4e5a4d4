"""Times callq beside other pools: `python benchmarks/pools.py [--rounds N] [WORK ...]`.

Each measurement runs in a fresh process, pools take turns within a round, and the median of the
rounds is shown. Every pool has two workers and its default settings.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
OURS = ("subprocess", "zmq")
POOLS = (*OURS, "Pool", "ProcessPoolExecutor", "loky", "pebble", "Dask")

Table = dict[str, dict[str, float]]  # figure, pool

# With their targets.
PAYLOADS = {
    "384 float32": 0.5,
    "a 224 x 224 x 3 image": 0.5,
    "a 1 MB array": 0.5,
    "a 10 MB array": 0.25,
    "a frame of 1,000 rows": 1,  # pandas pickles it, as it does for the peers
    "1,000 small dicts": 0.8,
}
# Each kind of work in workloads.py gives one or more figures: their titles and units.
WORKS = {
    "round_trip": [
        ("round trip, median", "µs"),
        ("round trip, 99th percentile", "µs"),
        ("round trip after a pause of 3 ms", "µs"),
    ],
    "awaited": [("round trip with `await`", "µs")],
    "payloads": [(f"{what} there and back", "µs") for what in PAYLOADS],
    "submit": [("submits", "/s")],
    "submit_lambda": [("submits of a lambda", "/s")],
    "default_map": [("default map", "/s")],
    "core_use": [("core use, 100 µs tasks", "%")],
    "array": [("100 MB there and back", "ms")],
    "shared": [("200 reads of 100 MB", "ms"), ("copies in all workers", "")],
    "start": [("import to first result", "ms"), ("idle workers' PSS", "MB")],
    "model": [("ONNX batches", "/s")],
}
LEFT_OUT = {
    # These copy the array for each task, as loky does, and take half a minute a round to show it.
    "shared": ("Pool", "ProcessPoolExecutor", "pebble"),
    "awaited": ("Pool", "pebble", "Dask"),  # they are not Executors
    "payloads": ("Dask",),  # its round trip alone is longer than most of these
}
# `Pool`'s rate of submits varies twofold between processes, and loky's start by a fifth.
ROUNDS = dict.fromkeys(WORKS, 5) | {"submit": 15, "start": 15, "array": 3, "shared": 3, "model": 3}
EXECUTORS = "ProcessPoolExecutor", "loky"
UNITS = dict(figure for figures in WORKS.values() for figure in figures)


class Target(NamedTuple):
    figure: str
    backend: str
    peer: str
    bound: float  # on ours / theirs: a floor for rates, and a ceiling for costs


TARGETS = [
    Target("round trip, median", "subprocess", "ProcessPoolExecutor", 0.4),
    Target("round trip, median", "subprocess", "best peer", 0.6),
    Target("round trip, median", "zmq", "ProcessPoolExecutor", 1),
    Target("round trip with `await`", "subprocess", "best Executor", 0.45),
    *(
        Target(f"{what} there and back", "subprocess", "best Executor", PAYLOADS[what])
        for what in PAYLOADS
    ),
    *(Target(f"{what} there and back", "zmq", "best Executor", 1) for what in PAYLOADS),
    Target("submits", "subprocess", "Pool", 2.5),
    Target("submits", "zmq", "ProcessPoolExecutor", 1),
    Target("submits of a lambda", "subprocess", "loky", 4),
    Target("submits of a lambda", "zmq", "loky", 1),
    Target("default map", "subprocess", "Pool", 1),
    Target("default map", "zmq", "ProcessPoolExecutor", 100),
    Target("core use, 100 µs tasks", "subprocess", "Pool", 1.3),
    Target("100 MB there and back", "subprocess", "Dask", 0.5),
    Target("100 MB there and back", "zmq", "loky", 0.5),
    *(Target("200 reads of 100 MB", backend, "loky", 0.02) for backend in OURS),
    *(Target("import to first result", backend, "loky", 1) for backend in OURS),
    *(Target("idle workers' PSS", backend, "loky", 1) for backend in OURS),
]


def measure(work: str, pool: str) -> list[float | None]:
    command = [sys.executable, str(HERE / "workloads.py"), work, pool]
    figures: list[float | None] = json.loads(subprocess.check_output(command).splitlines()[-1])
    return figures


def run(works: list[str], chosen: list[str], rounds: int | None) -> Table:
    table: Table = {}
    for work in works:
        pools = [pool for pool in chosen if pool not in LEFT_OUT.get(work, ())]
        count = rounds or ROUNDS[work]
        results = [{pool: measure(work, pool) for pool in pools} for _ in range(count)]
        for position, (title, _) in enumerate(WORKS[work]):
            samples = {pool: [result[pool][position] for result in results] for pool in pools}
            table[title] = {p: statistics.median(s) for p, s in samples.items() if None not in s}
    return table


def higher_is_better(figure: str) -> bool:
    return UNITS[figure] in ("/s", "%")


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def show(table: Table, pools: list[str]) -> None:
    print("| |", " | ".join(pools), "|\n" + "|---" * (len(pools) + 1) + "|")
    for title, row in table.items():
        best = (max if higher_is_better(title) else min)(row.values())
        cells = {p: f"**{number(v)}**" if v == best else number(v) for p, v in row.items()}
        label = f"{title} ({UNITS[title]})".removesuffix(" ()")
        print(f"| {label} |", " | ".join(cells.get(pool, "") for pool in pools), "|")
    print("\n| | backend | against | ratio | target | met |\n" + "|---" * 6 + "|")
    for figure, backend, peer, bound in TARGETS:
        row = dict(table.get(figure, {}))
        if peers := [value for pool, value in row.items() if pool not in OURS]:
            row["best peer"] = min(peers)
        if executors := [row[pool] for pool in EXECUTORS if pool in row]:
            row["best Executor"] = min(executors)
        if backend in row and peer in row:
            ratio, rate = row[backend] / row[peer], higher_is_better(figure)
            met = "yes" if (ratio >= bound if rate else ratio <= bound) else "**no**"
            goal = f"{'≥' if rate else '≤'} {bound:g}"
            print(f"| {figure} | {backend} | {peer} | {number(ratio)} | {goal} | {met} |")


def plot(table: Table, file: Path) -> None:
    import matplotlib.pyplot as plt

    figure, grid = plt.subplots(-(-len(table) // 3), 3, figsize=(12, 15), layout="constrained")
    for axes, (title, row) in zip(grid.flat, table.items(), strict=False):
        names = [f"callq {pool}" if pool in OURS else pool for pool in row]
        colours = ["#1f6feb" if pool in OURS else "#b0b7c0" for pool in row]
        bars = axes.barh(names, list(row.values()), color=colours)
        axes.bar_label(bars, [number(value) for value in row.values()], padding=2, fontsize=8)
        better = "higher" if higher_is_better(title) else "lower"
        axes.set_title(f"{title} ({UNITS[title] or 'count'})\n{better} is better", fontsize=9)
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.tick_params(labelsize=8, bottom=False, labelbottom=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    for unused in grid.flat[len(table) :]:
        unused.set_visible(False)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=", ".join(WORKS))
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=POOLS)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--plot", type=Path, help="where to save a picture of the table")
    options = parser.parse_args()
    if unknown := set(options.works) - WORKS.keys():
        parser.error(f"unknown work: {', '.join(unknown)}")
    table = run(options.works or list(WORKS), options.pools, options.rounds)
    show(table, options.pools)
    if options.plot:
        plot(table, options.plot)


if __name__ == "__main__":
    main()
