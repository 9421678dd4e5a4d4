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


def paths_of(result):
    return [list(map(tuple, path.tolist())) for path in result.paths]


@pytest.mark.parametrize("boundary", ["terminate", "wrap"])
@pytest.mark.parametrize("neighborhood", [4, 8])
def test_walkers_in_turn_keep_the_rules(walk, neighborhood, boundary):
    size, limit = 15, 12

    def adjacent(a, b):
        gaps = [abs(x - y) for x, y in zip(a, b, strict=True)]
        gaps = [min(gap, size - gap) for gap in gaps] if boundary == "wrap" else gaps
        return (sum if neighborhood == 4 else max)(gaps) == 1

    result = walk.run_simulation(size, 30, 0, neighborhood, boundary, limit, 3)
    grid, paths, statistics = result.grid, paths_of(result), result.statistics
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


@pytest.mark.parametrize("model", ["in turn", "side by side"])
def test_the_number_of_workers_never_changes_a_result(walk, model):
    none, *others = (walk.run_simulation(20, 12, n, seed=5, model=model) for n in (0, 1, 2))
    assert len(none.paths) == 12
    for other in others:
        assert paths_of(other) == paths_of(none) and np.array_equal(other.grid, none.grid)
        assert other.statistics[:-1] == none.statistics[:-1]


def test_the_model_and_the_seed_do(walk):
    first, other_model, other_seed = (
        paths_of(walk.run_simulation(20, 12, seed=seed, model=model))
        for seed, model in [(5, "in turn"), (5, "side by side"), (6, "in turn")]
    )
    assert first != other_model and first[0] == other_model[0] != other_seed[0]


@pytest.mark.parametrize("model", ["in turn", "side by side"])
@pytest.mark.parametrize("workers", [0, 1])
def test_progress_and_cancelling(walk, workers, model):
    seen, simulation = [], walk.Simulation(50, 200, 4, "wrap", 1000, 1, model)
    queue = callq.TaskQueue(workers) if workers else None
    result = simulation.run(queue, seen.append, lambda: 3 in seen)
    assert (seen, len(result.paths)) == ([1, 2, 3], 3)


def test_walkers_that_find_the_grid_full_are_counted_apart(walk):
    statistics = walk.run_simulation(2, 10, boundary="wrap", neighborhood=8, seed=1).statistics
    assert statistics.black_percent == 100
    assert (statistics.reasons["black_neighbor"], statistics.reasons["never_placed"]) == (3, 7)


@pytest.mark.parametrize(
    "bad",
    [{"grid_size": 0}, {"n_walkers": 1.5}, {"neighborhood": 6}, {"boundary": "x"}, {"model": 2}],
)
def test_bad_settings_are_named(walk, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        walk.run_simulation(**bad)


@pytest.mark.slow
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
