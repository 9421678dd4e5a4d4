"""Four slow plots, drawn side by side on four workers that every visitor shares.

shiny run examples/shiny_plots/app.py
"""

from collections.abc import Callable

import plots
from shiny import App, Inputs, Outputs, Session, module, reactive, render, ui
from shiny.types import SafeException

import callq
from callq.web.shiny import background

MOST_SEED = 1_000_000_000
MOST_SECONDS = 600

queue = callq.TaskQueue(4, initializer=plots.warm_up, max_pending=40)


@module.ui
def plot_card(kind: str) -> ui.Tag:
    header = ui.card_header(
        kind.capitalize(), ui.output_ui("state"), class_="d-flex justify-content-between"
    )
    return ui.card(header, ui.output_ui("picture"), min_height="340px")


@module.server
def plot_server(
    input: Inputs,
    output: Outputs,
    session: Session,
    kind: str,
    settings: Callable[[], tuple[int, float]],
) -> None:
    @background
    def plot() -> callq.Future[plots.Plot]:
        return queue.submit(plots.slow_plot, kind, *settings())

    @render.ui
    def picture() -> ui.Tag:
        return ui.img(src=plot.result().image, alt=f"A plot of {kind}", width="100%")

    @render.ui
    def state() -> ui.TagChild:
        if plot.status() == "success":
            return ui.tags.small(f"drawn by worker {plot.result().worker}", class_="text-muted")
        if plot.status() != "running":
            return None
        if plot.progress() is None:
            return ui.tags.small("waiting for a worker", class_="text-muted")
        return ui.tags.progress(value=plot.progress())


page = ui.page_sidebar(
    ui.sidebar(
        ui.input_numeric("seed", "Seed", 1, min=0, max=MOST_SEED),
        ui.input_numeric(
            "seconds", "Seconds for each plot", 2.5, min=0, max=MOST_SECONDS, step=0.5
        ),
        ui.help_text("A change stops the plots that are being drawn, and starts new ones."),
        ui.div(ui.strong("All visitors' plots"), ui.output_text("load")),
    ),
    ui.layout_column_wrap(*[plot_card(kind, kind) for kind in plots.KINDS], width=1 / 2),
    ui.busy_indicators.use(pulse=False),
    title="Four plots on four workers",
)


def server(input: Inputs, output: Outputs, session: Session) -> None:
    @reactive.calc
    def settings() -> tuple[int, float]:
        seed, seconds = input.seed(), input.seconds()  # None when a box is empty
        if not isinstance(seed, int) or not 0 <= seed <= MOST_SEED:
            raise SafeException(f"The seed must be a whole number from 0 to {MOST_SEED:,}.")
        if not isinstance(seconds, int | float) or not 0 <= seconds <= MOST_SECONDS:
            raise SafeException(f"The seconds must be a number from 0 to {MOST_SECONDS}.")
        return seed, seconds

    for kind in plots.KINDS:
        plot_server(kind, kind, settings)

    @render.text
    def load() -> str:
        reactive.invalidate_later(0.25)
        status = queue.status()
        return f"{status.running} running, {status.pending} waiting"


app = App(page, server)
app.on_shutdown(queue.shutdown)
