"""A dashboard for the random walk.

    shiny run examples/randomwalk/app.py

Each run is one task, which opens a queue of its own for the walkers. The web process neither
walks nor draws, so it stays responsive.
"""

import base64
import io
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
from shiny import App, Inputs, Outputs, Session, reactive, render, req, ui
from walk import BOUNDARIES, MODELS, Result, Simulation, Statistics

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
    "black_neighbor": "Stopped next to a black cell",
    "hit_boundary": "Crossed the edge",
    "max_steps": "Ran out of steps",
    "never_placed": "Had no room to start",
}
STATES = {
    "initial": "Press Run to start.",
    "running": "Waiting to start.",
    "success": "Finished.",
    "cancelled": "Cancelled.",
}


class Progress(NamedTuple):
    stage: str
    done: int
    total: int
    workers: list[tuple[int, int | None, str]]  # the index, pid and state of each


class Report(NamedTuple):
    grid: str  # with the next, a data URL
    paths: str
    cells: int
    statistics: Statistics


# In a worker.


def simulate(simulation: Simulation, workers: int) -> Report:
    result, last = run_with_progress(simulation, callq.TaskQueue(workers) if workers else None)
    stopped = [(index, pid, "stopped") for index, pid, _ in last.workers]

    def report(done: int) -> None:
        callq.current().progress(Progress("paths are drawn", done, len(result.paths), stopped))

    report(0)
    pictures = draw_grid(result), draw_paths(result, report)
    return Report(*pictures, result.grid.size, result.statistics)


def run_with_progress(
    simulation: Simulation, queue: callq.TaskQueue | None
) -> tuple[Result, Progress]:
    """The simulation has a thread, so that this one can watch the workers while they walk."""
    counts, stop, last = [0], threading.Event(), None
    seen: dict[int, tuple[int, int | None, str]] = {}
    with ThreadPoolExecutor(1) as thread:
        try:
            run = thread.submit(simulation.run, queue, counts.append, stop.is_set)
            while True:
                over = bool(wait([run], timeout=0.1).done)
                for each in queue.status().workers if queue else []:
                    seen[each.index] = each.index, each.pid, each.state
                workers = sorted(seen.values())
                now = Progress("walkers are done", counts[-1], simulation.n_walkers, workers)
                if over:
                    return run.result(), now
                if now != last:
                    callq.current().progress(last := now)
        finally:
            stop.set()  # Cancel, or a closed tab, raises in this thread


def draw_grid(result: Result) -> str:
    axes = blank_axes(len(result.grid))
    axes.imshow(result.grid, cmap="binary", vmin=0, vmax=1, interpolation="nearest")
    axes.figure.canvas.draw()
    return data_url(axes)


def draw_paths(result: Result, progress: Callable[[int], None]) -> str:
    """Each line is painted and then dropped, as matplotlib keeps several copies of its points."""
    axes = blank_axes(len(result.grid))
    axes.figure.canvas.draw()
    for done, path in enumerate(result.paths, 1):
        if len(path):
            # Lift the pen where a walker went round the edge.
            jumps = np.flatnonzero(np.abs(np.diff(path, axis=0)).max(axis=1) > 1) + 1
            rows, columns = np.insert(path.astype(float), jumps, np.nan, axis=0).T
            style = {"linewidth": 0.9, "alpha": 0.8, "marker": "o", "markersize": 3}
            (line,) = axes.plot(columns, rows, markevery=[0], **style)
            axes.draw_artist(line)
            line.remove()
        progress(done)
    return data_url(axes)


def blank_axes(size: int) -> Any:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = FigureCanvasAgg(Figure(figsize=(5, 5), dpi=110)).figure
    limits = {"xlim": (-0.5, size - 0.5), "ylim": (size - 0.5, -0.5)}
    return figure.add_axes((0.01, 0.01, 0.98, 0.98), xticks=[], yticks=[], **limits)


def data_url(axes: Any) -> str:
    """What has been painted so far."""
    from matplotlib.image import imsave

    png = io.BytesIO()
    imsave(png, axes.figure.canvas.buffer_rgba(), format="png")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


# In the web process.


runs = callq.TaskQueue(2, max_pending=8)


def complaint(input: Inputs) -> str:
    for name, box in BOXES.items():
        value = input[name]()  # None when the box is empty
        if not isinstance(value, int) or not box.least <= value <= box.most:
            return f"{box.label} must be a whole number from {box.least} to {box.most:,}."
    return ""


def with_percent(part: int, whole: int) -> str:
    """With enough decimals to show one cell, so that 0% means none and 100% means all."""
    decimals = max(math.ceil(math.log10(whole)) - 2, 0)
    return f"{part:,} ({part / whole:.{decimals}%})"


def table(rows: list[tuple[object, ...]]) -> ui.Tag:
    cells = [ui.tags.tr([ui.tags.td(str(cell)) for cell in row]) for row in rows]
    return ui.tags.table(ui.tags.tbody(cells), class_="table table-sm mb-0")


def card(title: str, output: str) -> ui.Tag:
    return ui.card(ui.card_header(title), ui.output_ui(output), fill=False, min_height="120px")


def pairs(*controls: ui.Tag) -> ui.Tag:
    """Two to a row, so that the controls and the progress fit on one screen of a phone."""
    return ui.div(*controls, style="display: grid; grid-template-columns: 1fr 1fr; gap: 0 0.8rem")


page = ui.page_sidebar(
    ui.sidebar(
        pairs(
            *[
                ui.input_numeric(name, box.label, box.first, min=box.least, max=box.most)
                for name, box in BOXES.items()
            ],
            ui.input_radio_buttons("neighborhood", "Neighbourhood", ["4", "8"], inline=True),
            ui.input_radio_buttons("boundary", "Boundary", list(BOUNDARIES)),
            ui.input_radio_buttons("model", "Model", list(MODELS), selected="side by side"),
            ui.input_action_button("run", "Run", class_="btn-primary"),
            ui.input_action_button("cancel", "Cancel", disabled=True),
        ),
        ui.div(ui.output_text("problem"), class_="text-danger", role="alert"),
        ui.output_ui("state"),
        open={"mobile": "always-above"},
        width=340,
        gap="0.4rem",
    ),
    ui.layout_column_wrap(
        card("Grid", "grid"),
        card("Paths", "paths"),
        card("Statistics", "statistics"),
        card("Workers", "worker_states"),
        width="380px",  # the least, so a narrow window has one column
        heights_equal="row",
    ),
    ui.busy_indicators.use(pulse=False, spinners=False),  # the bar does their job
    # These two change while a run lasts, and would flicker if Shiny dimmed them each time.
    ui.busy_indicators.options(fade_opacity=1, fade_selector="#state, #worker_states"),
    title="Random walkers",
)


def server(input: Inputs, output: Outputs, session: Session) -> None:
    order, refusal, walking = reactive.value(None), reactive.value(""), reactive.value(None)

    @reactive.effect
    @reactive.event(input.run)
    def check() -> None:
        """Only good settings reach `run`, so a slip leaves the run in progress alone."""
        refusal.set(complaint(input))
        if not refusal():
            settings = {name: input[name]() for name in (*BOXES, "boundary", "model")}
            workers, neighborhood = settings.pop("workers"), int(input.neighborhood())
            order.set((Simulation(neighborhood=neighborhood, **settings), workers))

    @background
    def run() -> callq.Future[Report]:
        return runs.submit(simulate, *req(order()))

    @reactive.effect
    @reactive.event(input.cancel)
    def cancel() -> None:
        run.cancel()

    @reactive.effect
    def offer_cancel() -> None:
        ui.update_action_button("cancel", disabled=run.status() != "running")

    @reactive.effect
    def note_workers() -> None:
        """The count changes all the time and the workers seldom, so they are kept apart."""
        workers = progress.workers if (progress := run.progress()) else None
        if workers and run.status() != "running":
            workers = [(index, pid, "stopped") for index, pid, _ in workers]
        with reactive.isolate():
            if workers != walking():
                walking.set(workers)

    def report() -> Report:
        req(run.status() != "error")  # `state` shows it, once
        return run.result()

    @render.text
    def problem() -> str:
        return refusal()

    @render.ui
    def state() -> ui.TagList:
        if run.status() == "error":
            run.result()
        if refusal() and run.status() == "success":
            return ui.TagList("The results are those of the previous run.")
        stage, done, total, _ = run.progress() or Progress("", 0, 1, [])
        under_way = stage and run.status() == "running"
        return ui.TagList(
            f"{done:,} of {total:,} {stage}." if under_way else STATES[run.status()],
            ui.tags.progress(value=done, max=total, class_="w-100"),
        )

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
                ("Black cells", with_percent(totals.black_cells, report().cells)),
                *[(REASONS[reason], count) for reason, count in totals.reasons.items()],
                ("Seconds", f"{totals.seconds:.2f}"),
            ]
        )

    @render.ui
    def worker_states() -> ui.TagChild:
        req(walking() is not None)
        rows = [(f"Worker {index}", f"pid {pid}", state) for index, pid, state in walking()]
        return table(rows) if rows else "No workers are walking."


app = App(page, server)
