"""Four slow plots. This module is what the workers import."""

import base64
import io
import time
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.random import Generator

import callq

STEPS = 10


class Plot(NamedTuple):
    image: str  # a data URL
    worker: int


def prices(axes: Axes, chance: Generator) -> None:
    axes.plot(100 * np.exp(chance.normal(0, 0.01, (250, 5)).cumsum(axis=0)), linewidth=1.2)
    axes.set(xlabel="Day", ylabel="Price")


def waits(axes: Axes, chance: Generator) -> None:
    axes.hist(chance.gamma(3, 2, 5_000), bins=40, histtype="stepfilled", color="tab:green")
    axes.set(xlabel="Minutes", ylabel="Customers")


def clusters(axes: Axes, chance: Generator) -> None:
    for centre in chance.uniform(-5, 5, (4, 2)):
        first, second = chance.normal(centre, 0.9, (150, 2)).T
        axes.scatter(first, second, s=10, alpha=0.7)
    axes.set(xlabel="First component", ylabel="Second component")


def terrain(axes: Axes, chance: Generator) -> None:
    east, north = np.meshgrid(np.linspace(0, 10, 80), np.linspace(0, 5, 40))
    waves = chance.normal(0, 0.9, (8, 3))
    height = sum(np.sin(a * east + b * north + 3 * phase) for a, b, phase in waves)
    axes.contourf(east, north, height, levels=12)
    axes.set(xlabel="Kilometres east", ylabel="Kilometres north")


KINDS = {draw.__name__: draw for draw in (prices, waits, clusters, terrain)}


def slow_plot(kind: str, seed: int, seconds: float) -> Plot:
    """The sleep stands for a slow query or a model fit."""
    for step in range(STEPS):
        callq.current().progress(step / STEPS)
        time.sleep(seconds / STEPS)
    return Plot(draw(kind, seed), callq.current().worker)


def draw(kind: str, seed: int) -> str:
    figure = Figure(figsize=(5.2, 3.5))
    axes = figure.add_axes((0.13, 0.14, 0.84, 0.83))
    axes.spines[["top", "right"]].set_visible(False)
    KINDS[kind](axes, np.random.default_rng(seed))
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def warm_up() -> None:
    """Load the fonts now, so that the first visitor does not wait for them."""
    draw("prices", 0)
