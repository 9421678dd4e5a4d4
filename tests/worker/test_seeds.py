"""Reproducible randomness."""

import random
import textwrap

import numpy as np
import pytest
from support import is_gone, require_package, run_script

import callq


@pytest.fixture
def draw():
    return lambda _=None: (callq.current().seed, random.random(), np.random.rand())


def test_every_way_of_running_gives_the_same_independent_numbers(make, draw):
    expected = list(make(0, seed=7).map(draw, range(40)))
    assert len({number for row in expected for number in row}) == 120
    q = make(3, seed=7)
    q.broadcast(draw), q.setup(draw)
    futures = [q.submit(draw) for _ in range(10)]
    got = [future.result() for future in futures]
    got += q.map(draw, range(10), chunksize=3)
    got += q.options(priority=2).map(draw, range(10), buffersize=2)
    got += q.options(retries=1).map(
        lambda _: draw() if callq.current().attempt == 2 else 1 / (draw() and 0), range(10)
    )
    assert got == expected
    assert [future.seed for future in futures] == [row[0] for row in expected[:10]]
    assert list(make(0, seed=8).map(draw, [0])) != expected[:1]


def test_a_view_replays_one_task(make, draw):
    original = list(make(0, seed=7).map(draw, range(3)))
    q = make(2)
    replays = [q.options(worker=n, seed=original[2][0]) for n in (0, 1)]
    assert [view.submit(draw).result() for view in replays] == [original[2]] * 2
    first, second = (future.result() for future in q.broadcast(draw))
    assert (first[0], first[1] != second[1], first[2] != second[2]) == (None, True, True)
    later = [view.submit(draw).result() for view in replays]
    assert later[0] == later[1]
    assert later[0] not in original


@pytest.mark.parametrize("backend", ["inline", "thread"])
def test_the_callers_generators_are_left_alone(make, draw, backend):
    def draws():
        yield from (random.random() for _ in range(40))

    q = make(backend=backend, seed=1)
    before = random.getstate(), np.random.get_state()[1].tolist()
    q.submit(draw).result()
    stream = q.stream(draws)
    expected = random.Random(stream.future.seed)
    assert list(stream) == [expected.random() for _ in range(40)]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.slow
def test_nested_queues_are_seeded_sized_and_ended_by_the_outer_one(monkeypatch):
    def outer(_):
        inner = callq.current().state.inner = callq.TaskQueue(2)
        inner.ready().result()
        numbers = list(inner.map(lambda _: random.random(), range(2)))
        with callq.TaskQueue(backend="thread") as default:
            return numbers, default.max_workers, [worker.pid for worker in inner.status().workers]

    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "4")
    with callq.TaskQueue(4, seed=3) as q:
        numbers, sizes, pids = zip(*q.map(outer, range(4)), strict=True)
    assert all(is_gone(pid) for pair in pids for pid in pair)
    assert (set(sizes), len({x for pair in numbers for x in pair})) == ({1}, 8)
    with callq.TaskQueue(1, seed=3) as q:
        assert q.submit(outer, 0).result()[0] == numbers[0]


SIMULATION = """
import random, numpy as np
np.random.seed(0)
rng, FIXED = np.random.default_rng(42), np.random.rand()
class Walk:
    steps = random.Random(1)
def draw(_=None): return rng.random(), Walk.steps.random(), np.random.rand()
def build():
    global WEIGHTS
    WEIGHTS = FIXED, *draw()
def weights(): return WEIGHTS
"""


@pytest.mark.slow
def test_a_modules_generators_get_streams_of_their_own(tmp_path):
    (tmp_path / "sim.py").write_text(SIMULATION)
    source = """
        import callq, sim
        def late(_):
            import sim
            return sim.draw()
        def numbers(fn, *size, **options):
            with callq.TaskQueue(*size, **options) as q:
                views = [q.options(worker=n % q.max_workers) for n in range(4)]
                return [view.submit(fn, 0).result() for view in views]
        state = sim.rng.bit_generator.state
        for fn in (sim.draw, late):
            assert len({x for row in numbers(fn, 2) for x in row}) == 12
            seeded = numbers(fn, 2, seed=1)
            assert len({x for row in seeded for x in row}) == 12
            assert seeded == numbers(sim.draw, 1, seed=1) == numbers(fn, 0, seed=1)
        assert sim.rng.bit_generator.state == state
    """
    run_script(tmp_path, source)


@pytest.mark.slow
@pytest.mark.parametrize("home", ["module", "script"])
def test_what_a_setup_draws_is_the_same_on_every_worker(tmp_path, home):
    (tmp_path / "sim.py").write_text(SIMULATION)
    start = "from sim import build, draw, weights"
    if home == "script":  # where a seed of the default generator is the caller's alone
        start = SIMULATION.replace(", np.random.rand()\ndef", "\ndef")
    source = """
        import callq
        def everywhere(fn): return [future.result() for future in q.broadcast(fn)]
        with callq.TaskQueue(2, initializer=build) as q:
            first = everywhere(weights)
            one, other = everywhere(draw)
            assert set(one).isdisjoint(other)
            for replace in (False, True):
                q.options(worker=0).submit(draw).result()
                q.setup(build, replace=replace).result()
                q.resize(q.max_workers + 1), q.ready().result()
                assert len(set(everywhere(weights))) == 1
                assert (everywhere(weights)[0] == first[0]) == replace
            build()
            assert first == [weights()] * 2
    """
    run_script(tmp_path, start + textwrap.dedent(source))


def test_a_generator_that_a_setup_made_is_its_own_unless_the_task_is_seeded(make):
    script = {"__name__": "script", "random": random}
    exec(
        "def load():\n global RNG\n RNG = random.Random(5)\ndef draw(): return RNG.random()", script
    )
    q = make(2, initializer=script["load"])
    assert q.submit(script["draw"]).result() == random.Random(5).random()
    views = [q.options(worker=n, seed=seed) for n, seed in ((0, 1), (1, 1), (0, 2))]
    first, same, other = (view.submit(script["draw"]).result() for view in views)
    assert first == same != other


@pytest.mark.slow
def test_torch_is_seeded_too(tmp_path):
    require_package("torch")
    (tmp_path / "net.py").write_text(
        "import torch\ntorch.manual_seed(0)\ndef draw(): return torch.rand(1).item()"
    )
    source = """
        import callq, net
        def late():
            import torch
            return torch.rand(1).item()
        with callq.TaskQueue(2) as q:
            first = q.options(worker=0, seed=1).submit(late).result()
            assert q.options(worker=0, seed=1).submit(net.draw).result() == first
            assert q.options(worker=1, seed=1).submit(net.draw).result() == first
        with callq.TaskQueue(2) as q:
            assert len({future.result() for future in q.broadcast(net.draw)}) == 2
        state = net.torch.get_rng_state()
        assert callq.TaskQueue(0).options(seed=1).submit(net.draw).result() == first
        assert net.torch.get_rng_state().equal(state)
    """
    run_script(tmp_path, source)
