"""Random walkers that grow a black cluster from the centre of a white grid.

    python examples/randomwalk/walk.py

Each walker starts on a white cell and wanders until it is on or next to a black one, leaves the
grid or runs out of steps. Then every cell that it visited turns black.
"""

import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import callq

Cell = tuple[int, int]
Grid = NDArray[np.bool_]
"""True is black."""

MOVES = {4: [(-1, 0), (1, 0), (0, -1), (0, 1)]}
MOVES[8] = [*MOVES[4], (-1, -1), (-1, 1), (1, -1), (1, 1)]
BOUNDARIES = ("terminate", "wrap")
REASONS = ("touched_black", "black_neighbor", "hit_boundary", "max_steps")
LIMITS = {"grid_size": (1, 5_000), "n_walkers": (0, 1_000_000), "max_steps": (0, 10_000_000)}


class Walk(NamedTuple):
    path: list[Cell]
    reason: str


class Statistics(NamedTuple):
    total_steps: int
    black_cells: int
    black_percent: float
    reasons: dict[str, int]
    seconds: float


class Result(NamedTuple):
    grid: Grid
    paths: list[list[Cell]]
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

    def __post_init__(self) -> None:
        for name, (least, most) in LIMITS.items():
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or not least <= value <= most:
                raise ValueError(f"{name} must be a whole number, {least} to {most:,}: {value!r}")
        if self.neighborhood not in MOVES:
            raise ValueError(f"neighborhood must be 4 or 8: {self.neighborhood!r}")
        if self.boundary not in BOUNDARIES:
            raise ValueError(f'boundary must be "terminate" or "wrap": {self.boundary!r}')

    def first_grid(self) -> Grid:
        grid = np.zeros((self.grid_size, self.grid_size), dtype=np.bool_)
        grid[self.grid_size // 2, self.grid_size // 2] = True
        return grid

    def walk(self, grid: Grid, walker: int) -> Walk:
        """One walker's path over `grid`, which it leaves as it is."""
        chance = random.Random(f"{self.seed} {walker}")
        white = np.flatnonzero(~grid)
        if not white.size:
            return Walk([], "touched_black")
        path = [divmod(int(white[chance.randrange(white.size)]), int(self.grid_size))]
        while True:
            neighbors = self.neighbors(path[-1])
            if grid[path[-1]]:
                return Walk(path, "touched_black")
            if any(cell and grid[cell] for cell in neighbors):
                return Walk(path, "black_neighbor")
            if len(path) > self.max_steps:
                return Walk(path, "max_steps")
            if (cell := chance.choice(neighbors)) is None:
                return Walk(path, "hit_boundary")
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
        """Run the walkers in turn, or on `queue`, which is shut down afterwards.

        `progress` is told how many have ended. Once `cancelled()` is true, the result holds only
        those.
        """
        started = time.perf_counter()
        grid = self.first_grid()
        if queue is None:
            walks = self._in_turn(grid, progress, cancelled)
        else:
            walks = self._side_by_side(grid, queue, progress, cancelled)
        statistics = measure(grid, walks, time.perf_counter() - started)
        return Result(grid, [walk.path for walk in walks], statistics)

    def _in_turn(
        self, grid: Grid, progress: Callable[[int], object], cancelled: Callable[[], bool]
    ) -> list[Walk]:
        walks: list[Walk] = []
        while len(walks) < self.n_walkers and not cancelled():
            walks.append(self.walk(grid, len(walks)))
            blacken(grid, walks[-1])
            progress(len(walks))
        return walks

    def _side_by_side(
        self,
        grid: Grid,
        queue: "callq.TaskQueue",
        progress: Callable[[int], object],
        cancelled: Callable[[], bool],
    ) -> list[Walk]:
        ended: dict[int, Walk] = {}
        with callq.Controller(queue) as controller:
            snapshot = queue.share(grid.copy())
            for walker in range(self.n_walkers):
                controller.push(self.walk, (snapshot, walker), name=str(walker))
            while len(ended) < self.n_walkers and not cancelled():
                controller.wait("one", timeout=0.1)
                if (outcome := controller.pop()) is None:
                    continue
                if outcome.status != "success":
                    controller.terminate()
                    raise RuntimeError(f"walker {outcome.name} failed:\n{outcome.traceback}")
                ended[int(outcome.name)] = outcome.result
                progress(len(ended))
            if len(ended) < self.n_walkers:
                controller.terminate()
        for walk in ended.values():
            blacken(grid, walk)
        return [ended[walker] for walker in sorted(ended)]


def blacken(grid: Grid, walk: Walk) -> None:
    for cell in walk.path:
        grid[cell] = True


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
) -> Result:
    """With no workers, each walker sees the cells blackened before it. With some, all see the
    first grid. The default seed is drawn from `random`, which a seeded task has seeded."""
    seed = random.getrandbits(64) if seed is None else seed
    simulation = Simulation(grid_size, n_walkers, neighborhood, boundary, max_steps, seed)
    return simulation.run(callq.TaskQueue(workers) if workers else None)


if __name__ == "__main__":
    result = run_simulation(grid_size=30, n_walkers=8, workers=2, seed=1)
    for row in result.grid:
        print("".join("##" if black else " ." for black in row))
    print(result.statistics)
