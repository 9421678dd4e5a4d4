"""Random walkers that grow a black cluster from the centre of a white grid.

    python examples/randomwalk/walk.py

Each walker starts on a white cell and wanders until it is next to a black one, leaves the grid or
runs out of steps. Then every cell that it visited turns black. There are two models:

- "in turn": each walker sees the cells that were blackened before it, so one walks at a time.
- "side by side": all see the first grid, so many can walk at once.

The number of workers changes only how long a run takes.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import callq

Cell = tuple[int, int]
Grid = NDArray[np.bool_]
"""True is black."""
Cells = NDArray[np.int16]
"""A row and a column for each. As tuples, ten million cells would take over a gigabyte."""

MOVES = {4: [(-1, 0), (1, 0), (0, -1), (0, 1)]}
MOVES[8] = [*MOVES[4], (-1, -1), (-1, 1), (1, -1), (1, 1)]
BOUNDARIES = ("terminate", "wrap")
MODELS = ("in turn", "side by side")
REASONS = ("black_neighbor", "hit_boundary", "max_steps", "never_placed")
LIMITS = {"grid_size": (1, 5_000), "n_walkers": (0, 1_000_000), "max_steps": (0, 10_000_000)}


class Walk(NamedTuple):
    path: Cells
    reason: str


class Statistics(NamedTuple):
    total_steps: int
    black_cells: int
    black_percent: float
    reasons: dict[str, int]
    seconds: float


class Result(NamedTuple):
    grid: Grid
    paths: list[Cells]
    statistics: Statistics


@dataclass(frozen=True)
class Simulation:
    """The settings of one run. Each walker's moves depend only on the seed and its number."""

    grid_size: int
    n_walkers: int
    neighborhood: int
    boundary: str
    max_steps: int
    seed: int
    model: str = "in turn"

    def __post_init__(self) -> None:
        for name, (least, most) in LIMITS.items():
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or not least <= value <= most:
                raise ValueError(f"{name} must be a whole number, {least} to {most:,}: {value!r}")
        if self.neighborhood not in MOVES:
            raise ValueError(f"neighborhood must be 4 or 8: {self.neighborhood!r}")
        if self.boundary not in BOUNDARIES:
            raise ValueError(f'boundary must be "terminate" or "wrap": {self.boundary!r}')
        if self.model not in MODELS:
            raise ValueError(f'model must be "in turn" or "side by side": {self.model!r}')

    def first_grid(self) -> Grid:
        grid = np.zeros((self.grid_size, self.grid_size), dtype=np.bool_)
        grid[self.grid_size // 2, self.grid_size // 2] = True
        return grid

    def walk(self, grid: Grid, walker: int) -> Walk:
        """One walker's path over `grid`, which it leaves as it is."""
        chance = random.Random(f"{self.seed} {walker}")
        white = np.flatnonzero(~grid)
        if not white.size:
            return Walk(np.empty((0, 2), np.int16), "never_placed")
        path = [divmod(int(white[chance.randrange(white.size)]), int(self.grid_size))]
        reason = self._wander(grid, path, chance)
        return Walk(np.array(path, np.int16), reason)

    def _wander(self, grid: Grid, path: list[Cell], chance: random.Random) -> str:
        """Extend the path, and return why it ends."""
        while True:
            neighbors = self.neighbors(path[-1])
            if any(cell and grid[cell] for cell in neighbors):
                return "black_neighbor"
            if len(path) > self.max_steps:
                return "max_steps"
            if (cell := chance.choice(neighbors)) is None:
                return "hit_boundary"
            path.append(cell)

    def neighbors(self, cell: Cell) -> list[Cell | None]:
        """None stands for a place beyond the edge."""
        size = int(self.grid_size)
        cells = [(cell[0] + down, cell[1] + right) for down, right in MOVES[self.neighborhood]]
        if self.boundary == "wrap":
            return [(row % size, column % size) for row, column in cells]
        return [each if min(each) >= 0 and max(each) < size else None for each in cells]

    def run(
        self,
        queue: "callq.TaskQueue | None" = None,
        progress: Callable[[int], object] = lambda done: None,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> Result:
        """Run the walkers in this thread, or on `queue`, which is shut down afterwards.

        `progress` is told how many have ended. Once `cancelled()` is true, the result holds only
        those.
        """
        started = time.perf_counter()
        grid = self.first_grid()
        ended: dict[int, Walk] = {}
        with nullcontext() if queue is None else callq.Controller(queue) as controller:
            for group in takewhile(lambda _: not cancelled(), self._groups()):
                if controller is None:
                    arrivals = self._walk_here(grid.copy(), group, cancelled)
                else:
                    arrivals = self._walk_on(controller, queue.share(grid.copy()), group, cancelled)
                for walker, walk in arrivals:
                    ended[walker] = walk
                    grid[tuple(walk.path.T)] = True
                    progress(len(ended))
        walks = [ended[walker] for walker in sorted(ended)]
        statistics = measure(grid, walks, time.perf_counter() - started)
        return Result(grid, [walk.path for walk in walks], statistics)

    def _groups(self) -> list[range]:
        """The walkers of one group see the same grid."""
        if self.model == "side by side":
            return [range(self.n_walkers)]
        return [range(walker, walker + 1) for walker in range(self.n_walkers)]

    def _walk_here(
        self, grid: Grid, group: range, cancelled: Callable[[], bool]
    ) -> Iterator[tuple[int, Walk]]:
        for walker in takewhile(lambda _: not cancelled(), group):
            yield walker, self.walk(grid, walker)

    def _walk_on(
        self,
        controller: callq.Controller,
        grid: object,
        group: range,
        cancelled: Callable[[], bool],
    ) -> Iterator[tuple[int, Walk]]:
        """`grid` is a handle from `share`, so that it is not sent with every walker."""
        for walker in group:
            controller.push(self.walk, (grid, walker), name=str(walker))
        while not controller.empty():
            if cancelled():
                controller.terminate()
                return
            controller.wait("one", timeout=0.1)
            if (outcome := controller.pop()) is None:
                continue
            if outcome.error is not None:
                controller.terminate()
                outcome.error.add_note(f"in walker {outcome.name}")
                raise outcome.error
            yield int(outcome.name), outcome.result


def measure(grid: Grid, walks: list[Walk], seconds: float) -> Statistics:
    reasons = Counter(walk.reason for walk in walks)
    return Statistics(
        total_steps=sum(len(walk.path[1:]) for walk in walks),
        black_cells=int(grid.sum()),
        black_percent=100 * float(grid.mean()),
        reasons={reason: reasons[reason] for reason in REASONS},
        seconds=seconds,
    )


def run_simulation(
    grid_size: int = 20,
    n_walkers: int = 5,
    workers: int = 0,
    neighborhood: int = 4,
    boundary: str = "terminate",
    max_steps: int = 10_000,
    seed: int | None = None,
    model: str = "in turn",
) -> Result:
    """The default seed is drawn from `random`, which a seeded task has seeded."""
    seed = random.getrandbits(64) if seed is None else seed
    simulation = Simulation(grid_size, n_walkers, neighborhood, boundary, max_steps, seed, model)
    return simulation.run(callq.TaskQueue(workers) if workers else None)


if __name__ == "__main__":
    result = run_simulation(grid_size=30, n_walkers=8, workers=2, seed=1, model="side by side")
    for row in result.grid:
        print("".join("##" if black else " ." for black in row))
    print(result.statistics)
