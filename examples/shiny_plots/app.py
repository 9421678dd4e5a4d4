"""Four slow plots, drawn side by side on four workers that every visitor shares.

shiny run examples/shiny_plots/app.py
"""

from collections.abc import Callable

import plots
from shiny import App, Inputs, Outputs, Session, module, reactive, render, req, ui

import callq
from callq.web.shiny import Background, background

MOST_SEED = 1_000_000_000
MOST_SECONDS = 600

queue = callq.TaskQueue(4, initializer=plots.warm_up, max_pending=40)


def count_plots() -> str:
    status = queue.status()
    return f"{status.running} running, {status.pending} waiting"


@module.ui
def plot_card(kind: str) -> ui.Tag:
    header = ui.card_header(
        kind.capitalize(), ui.output_ui("state"), class_="d-flex justify-content-between"
    )
    return ui.card(header, ui.output_ui("picture"), fill=False, min_height="240px")


@module.server
def plot_server(
    input: Inputs,
    output: Outputs,
    session: Session,
    kind: str,
    settings: Callable[[], tuple[int, float]],
) -> Background[plots.Plot]:
    attempts = reactive.value(1)

    @reactive.effect
    @reactive.event(input.again)
    def try_again() -> None:
        attempts.set(attempts() + 1)

    @background
    def plot() -> callq.Future[plots.Plot]:
        attempts()
        return queue.submit(plots.slow_plot, kind, *settings())

    @render.ui
    def picture() -> ui.Tag:
        return ui.img(src=plot.result().image, alt=f"A plot of {kind}", width="100%")

    @render.ui
    def state() -> ui.TagChild:
        if plot.status() == "success":
            return ui.tags.small(f"drawn by worker {plot.result().worker}", class_="text-muted")
        if plot.status() == "error":
            return ui.input_action_link("again", "Try again")
        if plot.status() != "running":
            return None
        if plot.progress() is None:
            return ui.tags.small("waiting for a worker", class_="text-muted")
        return ui.tags.progress(value=plot.progress())

    return plot


page = ui.page_sidebar(
    ui.sidebar(
        ui.input_numeric("seed", "Seed", 1, min=0, max=MOST_SEED),
        ui.input_numeric(
            "seconds", "Seconds for each plot", 2.5, min=0, max=MOST_SECONDS, step=0.5
        ),
        ui.div(ui.output_text("problem"), class_="text-danger", role="alert"),
        ui.help_text("A change stops the plots that are being drawn, and starts new ones."),
        ui.div(ui.strong("Your plots"), ui.output_text("tally")),
        ui.div(ui.strong("All visitors' plots"), ui.output_text("load")),
        open={"mobile": "always-above"},
        gap="0.6rem",
    ),
    ui.layout_column_wrap(*[plot_card(kind, kind) for kind in plots.KINDS], width="400px"),
    ui.busy_indicators.use(pulse=False),
    title="Four plots on four workers",
)


def server(input: Inputs, output: Outputs, session: Session) -> None:
    @reactive.calc
    def complaint() -> str:
        seed, seconds = input.seed(), input.seconds()  # None when a box is empty
        if not isinstance(seed, int) or not 0 <= seed <= MOST_SEED:
            return f"The seed must be a whole number from 0 to {MOST_SEED:,}."
        if not isinstance(seconds, int | float) or not 0 <= seconds <= MOST_SECONDS:
            return f"The seconds must be a number from 0 to {MOST_SECONDS}."
        return ""

    def settings() -> tuple[int, float]:
        req(not complaint())
        return input.seed(), input.seconds()

    tasks = [plot_server(kind, kind, settings) for kind in plots.KINDS]

    @render.text
    def problem() -> str:
        return complaint()

    @render.text
    def tally() -> str:
        statuses = [task.status() for task in tasks]
        drawn, failed = statuses.count("success"), statuses.count("error")
        return f"{drawn} of {len(tasks)} drawn" + (f", {failed} failed" if failed else "")

    @render.text
    @reactive.poll(count_plots, 0.5)  # so that the page is sent only the changes
    def load() -> str:
        return count_plots()


app = App(page, server)
app.on_shutdown(queue.shutdown)
