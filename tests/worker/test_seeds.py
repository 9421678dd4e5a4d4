"""Reproducible randomness."""

import random

import numpy as np
import pytest
from support import is_gone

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
