"""A dashboard for the random walk.

    shiny run examples/randomwalk/app.py

Each run is one task, which opens a queue of its own for the walkers. The web process neither
walks nor draws, so it stays responsive.
"""

import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
from shiny import App, Inputs, Outputs, Session, reactive, render, req, ui
from shiny.types import SafeException
from walk import BOUNDARIES, Result, Simulation, Statistics

import callq
from callq.web.shiny import background


class Box(NamedTuple):
    label: str
    first: int
    least: int
    most: int


BOXES = {
    "grid_size": Box("Grid size", 100, 3, 500),
    "n_walkers": Box("Walkers", 12, 1, 1_000),
    "max_steps": Box("Most steps", 10_000, 1, 10_000),
    "workers": Box("Workers", 2, 0, 8),
    "seed": Box("Seed", 1, 0, 1_000_000_000),
}
REASONS = {
    "touched_black": "Stopped on a black cell",
    "black_neighbor": "Stopped next to a black cell",
    "hit_boundary": "Crossed the edge",
    "max_steps": "Ran out of steps",
}
STATES = {
    "initial": "Press Run to start.",
    "running": "Waiting to start.",
    "success": "Finished.",
    "cancelled": "Cancelled.",
}


class Progress(NamedTuple):
    ended: int
    walkers: int
    workers: list[callq.WorkerStatus]


class Report(NamedTuple):
    grid: str  # with the next, a data URL
    paths: str
    statistics: Statistics


# In a worker.


def simulate(simulation: Simulation, workers: int) -> Report:
    result = run_with_progress(simulation, callq.TaskQueue(workers) if workers else None)
    return Report(draw(result, paths=False), draw(result, paths=True), result.statistics)


def run_with_progress(simulation: Simulation, queue: callq.TaskQueue | None) -> Result:
    """The simulation has a thread, so that this one can watch the workers while they walk."""
    counts, stop = [0], threading.Event()
    seen: dict[int, callq.WorkerStatus] = {}
    with ThreadPoolExecutor(1) as thread:
        try:
            run = thread.submit(simulation.run, queue, counts.append, stop.is_set)
            while True:
                over = bool(wait([run], timeout=0.1).done)
                seen |= {each.index: each for each in (queue.status().workers if queue else [])}
                workers = [seen[index] for index in sorted(seen)]
                callq.current().progress(Progress(counts[-1], simulation.n_walkers, workers))
                if over:
                    return run.result()
        finally:
            stop.set()  # Cancel, or a closed tab, raises in this thread


def draw(result: Result, paths: bool) -> str:
    from matplotlib.figure import Figure

    size, figure = len(result.grid), Figure(figsize=(5, 5))
    axes = figure.add_axes((0.01, 0.01, 0.98, 0.98), xticks=[], yticks=[])
    axes.set(xlim=(-0.5, size - 0.5), ylim=(size - 0.5, -0.5))
    if not paths:
        axes.imshow(result.grid, cmap="binary", vmin=0, vmax=1, interpolation="nearest")
    for path in filter(None, result.paths if paths else []):
        cells = np.array(path, float)
        # Lift the pen where a walker went round the edge.
        jumps = np.flatnonzero(np.abs(np.diff(cells, axis=0)).max(axis=1) > 1) + 1
        rows, columns = np.insert(cells, jumps, np.nan, axis=0).T
        axes.plot(columns, rows, linewidth=0.9, alpha=0.8, marker="o", markersize=3, markevery=[0])
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


# In the web process.


runs = callq.TaskQueue(2, max_pending=8)


def number(input: Inputs, name: str) -> int:
    box, value = BOXES[name], input[name]()  # None when the box is empty
    if not isinstance(value, int) or not box.least <= value <= box.most:
        raise SafeException(f"{box.label} must be a whole number from {box.least} to {box.most:,}.")
    return value


def table(rows: list[tuple[object, ...]]) -> ui.Tag:
    cells = [ui.tags.tr([ui.tags.td(str(cell)) for cell in row]) for row in rows]
    return ui.tags.table(ui.tags.tbody(cells), class_="table table-sm mb-0")


def card(title: str, output: str) -> ui.Tag:
    return ui.card(ui.card_header(title), ui.output_ui(output), fill=False, min_height="120px")


page = ui.page_sidebar(
    ui.sidebar(
        *[
            ui.input_numeric(name, box.label, box.first, min=box.least, max=box.most)
            for name, box in BOXES.items()
        ],
        ui.input_radio_buttons("neighborhood", "Neighbourhood", ["4", "8"], inline=True),
        ui.input_radio_buttons("boundary", "Boundary", list(BOUNDARIES), inline=True),
        ui.input_action_button("run", "Run", class_="btn-primary"),
        ui.input_action_button("cancel", "Cancel", disabled=True),
        gap="0.7rem",
    ),
    ui.div(ui.output_text("state"), ui.output_ui("bar")),
    ui.layout_column_wrap(
        card("Grid", "grid"),
        card("Paths", "paths"),
        card("Statistics", "statistics"),
        card("Workers", "worker_states"),
        width=1 / 2,
        heights_equal="row",
    ),
    ui.busy_indicators.use(pulse=False),
    title="Random walkers",
)


def server(input: Inputs, output: Outputs, session: Session) -> None:
    @background
    @reactive.event(input.run)
    def run() -> callq.Future[Report]:
        numbers = {name: number(input, name) for name in BOXES}
        workers, neighborhood = numbers.pop("workers"), int(input.neighborhood())
        simulation = Simulation(neighborhood=neighborhood, boundary=input.boundary(), **numbers)
        return runs.submit(simulate, simulation, workers)

    @reactive.effect
    @reactive.event(input.cancel)
    def cancel() -> None:
        run.cancel()

    @reactive.effect
    def offer_cancel() -> None:
        ui.update_action_button("cancel", disabled=run.status() != "running")

    def report() -> Report:
        req(run.status() != "error")  # `state` shows it, once
        return run.result()

    @render.text
    def state() -> str:
        if run.status() == "error":
            run.result()
        if run.status() == "running" and (progress := run.progress()):
            return f"{progress.ended:,} of {progress.walkers:,} walkers have stopped."
        return STATES[run.status()]

    @render.ui
    def bar() -> ui.Tag:
        progress = run.progress() or Progress(0, 1, [])
        return ui.tags.progress(value=progress.ended, max=progress.walkers, class_="w-100")

    @render.ui
    def grid() -> ui.Tag:
        return ui.img(src=report().grid, alt="The grid's black and white cells", width="100%")

    @render.ui
    def paths() -> ui.Tag:
        return ui.img(src=report().paths, alt="Each walker's path", width="100%")

    @render.ui
    def statistics() -> ui.Tag:
        totals = report().statistics
        return table(
            [
                ("Total steps", f"{totals.total_steps:,}"),
                ("Black cells", f"{totals.black_cells:,} ({totals.black_percent:.1f}%)"),
                *[(REASONS[reason], count) for reason, count in totals.reasons.items()],
                ("Seconds", f"{totals.seconds:.2f}"),
            ]
        )

    @render.ui
    def worker_states() -> ui.TagChild:
        progress, running = req(run.progress()), run.status() == "running"
        if not progress.workers:
            return "No workers are walking."
        return table(
            [
                (f"Worker {each.index}", f"pid {each.pid}", each.state if running else "stopped")
                for each in progress.workers
            ]
        )


app = App(page, server)
