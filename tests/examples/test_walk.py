"""The random walk, and the pipeline that sweeps it."""

import importlib
import shutil
import sys
from itertools import pairwise

import numpy as np
import pytest
from pipeline.workspace import Workspace
from support import ROOT

import callq

EXAMPLE = ROOT / "examples" / "randomwalk"


@pytest.fixture
def walk(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    yield importlib.import_module("walk")
    del sys.modules["walk"]


@pytest.mark.parametrize("boundary", ["terminate", "wrap"])
@pytest.mark.parametrize("neighborhood", [4, 8])
def test_walkers_in_turn_keep_the_rules(walk, neighborhood, boundary):
    size, limit = 15, 12

    def adjacent(a, b):
        gaps = [abs(x - y) for x, y in zip(a, b, strict=True)]
        gaps = [min(gap, size - gap) for gap in gaps] if boundary == "wrap" else gaps
        return (sum if neighborhood == 4 else max)(gaps) == 1

    grid, paths, statistics = walk.run_simulation(size, 30, 0, neighborhood, boundary, limit, 3)
    black, attached = {(7, 7)}, 0
    for path in paths:
        touching = [any(adjacent(cell, other) for other in black) for cell in path]
        assert path[0] not in black and not any(touching[:-1])
        assert len(path) <= limit + 1 and all(adjacent(a, b) for a, b in pairwise(path))
        on_edge = boundary == "terminate" and {0, size - 1} & set(path[-1])
        assert touching[-1] or len(path) == limit + 1 or on_edge
        attached += touching[-1]
        black.update(path)
    assert set(map(tuple, np.argwhere(grid))) == black
    assert statistics.black_cells == len(black)
    assert statistics.black_percent == pytest.approx(100 * len(black) / size**2)
    assert statistics.total_steps == sum(len(path) - 1 for path in paths)
    assert (statistics.reasons["black_neighbor"], sum(statistics.reasons.values())) == (
        attached,
        30,
    )
    assert (statistics.reasons["hit_boundary"] > 0) == (boundary == "terminate")


def test_one_and_two_workers_give_the_same_picture(walk):
    one, two = (walk.run_simulation(20, 12, workers, seed=5) for workers in (1, 2))
    assert one.paths == two.paths and np.array_equal(one.grid, two.grid)
    assert len(one.paths) == 12
    assert one.paths != walk.run_simulation(20, 12, 0, seed=5).paths
    assert one.paths[0] != walk.run_simulation(20, 1, 0, seed=6).paths[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_progress_and_cancelling(walk, workers):
    seen = []
    queue = callq.TaskQueue(workers) if workers else None
    result = walk.Simulation(50, 200, 4, "wrap", 1000, 1).run(queue, seen.append, lambda: 3 in seen)
    assert (seen, len(result.paths)) == ([1, 2, 3], 3)


def test_a_grid_may_fill_up(walk):
    assert walk.run_simulation(2, 10, seed=1).statistics.black_percent == 100


@pytest.mark.parametrize(
    "bad", [{"grid_size": 0}, {"n_walkers": 1.5}, {"neighborhood": 6}, {"boundary": "bounce"}]
)
def test_bad_settings_are_named(walk, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        walk.run_simulation(**bad)


def test_the_sweep_builds_once_and_then_only_what_is_added(tmp_path):
    for name in ("walk.py", "pipeline.py"):
        shutil.copy(EXAMPLE / name, tmp_path)
    project = Workspace(tmp_path)
    project.edit("pipeline", "[20, 50, 100, 200]", "[20]")
    project.edit("pipeline", "[5, 10, 20, 50]", "[5, 10]")
    assert "7 built" in project.callq("make", "pipeline.py", "--workers", "2")[0]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "built []" in project.python("pipeline.py")[0]
    project.edit("pipeline", "[20]", "[20, 30]")
    output, _ = project.callq("make", "pipeline.py", "summary", "--workers", "0")
    assert "built   simulation (2 branches)" in output
