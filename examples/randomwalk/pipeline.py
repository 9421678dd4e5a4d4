"""A sweep of the random walk over grid sizes and walker counts, with a summary and a plot.

    callq make examples/randomwalk/pipeline.py

Then add a grid size, or edit walk.py, and ask `callq outdated` what that costs.
"""

from pathlib import Path

from walk import Result, run_simulation

import callq

pipe = callq.Pipeline()

Row = dict[str, float]


@pipe.target
def grid_size() -> list[int]:
    return [20, 50, 100, 200]


@pipe.target
def walkers() -> list[int]:
    return [5, 10, 20, 50]


@pipe.target(cross=("grid_size", "walkers"))
def simulation(grid_size: int, walkers: int) -> Result:
    return run_simulation(grid_size, walkers)


@pipe.target(cross=("grid_size", "walkers"))
def parallel_simulation(grid_size: int, walkers: int) -> Result:
    """The other model, in which each simulation can use two workers of its own."""
    return run_simulation(grid_size, walkers, workers=2, model="side by side")


@pipe.target
def summary(simulation: list[Result]) -> list[Row]:
    return [summarise(result) for result in simulation]


@pipe.target
def parallel_summary(parallel_simulation: list[Result]) -> list[Row]:
    return [summarise(result) for result in parallel_simulation]


@pipe.target(file=True)
def plot(summary: list[Row], parallel_summary: list[Row]) -> Path:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    tables = {"Walkers in turn": summary, "Walkers side by side": parallel_summary}
    for panel, (title, rows) in zip(panels, tables.items(), strict=True):
        for size in sorted({row["grid_size"] for row in rows}):
            points = [(r["walkers"], r["black_percent"]) for r in rows if r["grid_size"] == size]
            panel.plot(*zip(*sorted(points), strict=True), marker="o", label=f"{size} by {size}")
        panel.set(title=title, xlabel="Walkers")
    panels[0].set(ylabel="Black cells (%)", ylim=(0, 100))
    panels[0].legend(title="Grid")
    path = Path(__file__).with_name("sweep.png")
    figure.savefig(path, dpi=120)
    return path


def summarise(result: Result) -> Row:
    """Leaves out the seconds, so that a rerun with the same walks gives an equal summary."""
    return {
        "grid_size": len(result.grid),
        "walkers": len(result.paths),
        "total_steps": result.statistics.total_steps,
        "black_percent": result.statistics.black_percent,
    }


if __name__ == "__main__":
    report = pipe.make()
    print(f"built {report.built}, skipped {report.skipped}; see {pipe.read('plot')}")
