import itertools
from pathlib import Path

import chores
from shiny import App, reactive, render, req, ui

import callq
from callq.web.shiny import background

queue = callq.TaskQueue(2)
showings = itertools.count()


def server(input):
    @background
    def chore():
        what = req(input.what())
        req(what != "keep", cancel_output=True)
        return "text" if what == "no future" else queue.submit(chores.act, what)

    @reactive.effect
    @reactive.event(input.cancel)
    def cancel():
        chore.cancel()

    @render.text
    def result():
        return chore.result()

    @render.text
    def echo():
        return input.what()

    @render.text
    def state():
        if input.what() == "chatter":
            Path(f"shown.{next(showings)}").touch()
        return f"{chore.status()}: {chore.progress()}"


page = ui.page_fluid(
    ui.input_text("what", "What"),
    ui.input_action_button("cancel", "Cancel"),
    ui.output_text("echo"),
    ui.output_text("state"),
    ui.output_text("result"),
)
app = App(page, server)
