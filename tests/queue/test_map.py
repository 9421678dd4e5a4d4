"""`map` chunks itself, and stays exact."""

import concurrent.futures
import functools
import itertools
import operator
import os
import threading
import time

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings
from support import wait_until

import callq
from callq.testing.tasks import Unloadable, note

values = st.recursive(
    st.none() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner),
    max_leaves=4,
)


@pytest.mark.slow
def test_it_agrees_with_the_built_in(make):
    q = make(2)

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(st.lists(values, max_size=30) | st.builds(range, st.integers(0, 40)), max_size=2),
        st.none() | st.integers(1, 5),
        st.none() | st.integers(1, 20),
    )
    def check(columns, chunksize, buffersize):
        results = q.map(lambda *row: row, *columns, chunksize=chunksize, buffersize=buffersize)
        assert list(results) == list(zip(*columns, strict=False))

    check()


def test_quick_items_are_chunked_and_run_in_order_on_one_worker(make):
    def work(n):
        time.sleep(0.02 * (n % 1000 == 999))  # so that chunks are handed back
        state = vars(callq.current().state)
        state["count"] = state.get("count", -1) + 1
        return state["count"]

    q = make()
    assert list(q.map(work, range(5000))) == list(range(5000))
    assert q.status().workers[0].finished < 2500


def test_slow_items_at_the_end_are_spread(make, gate):
    def work(n):
        if n >= 9998:
            gate.mark(str(n))
            gate.wait_for(str(9998 + 9999 - n))  # each needs the other to be running
        return n

    assert sum(make(2).map(work, range(10_000))) == sum(range(10_000))


def test_a_map_runs_to_the_end_unread_or_after_an_error(make):
    q = make()
    q.map(note, range(3))
    with pytest.raises(ZeroDivisionError):
        list(q.map(lambda n: note(6 // n) and time.sleep(0.02), [0, 1, 2, 3]))
    assert q.submit(note, None).result() == [0, 1, 2, 6, 3, 2, None]


def test_closing_or_timing_out_cancels_the_rest(make, gate):
    q = make()
    results = q.map(lambda n: gate.hold() if n == 1 else note(n), range(50))
    assert next(results) == [0]
    gate.wait_for()
    results.close()
    assert list(results) == []
    with pytest.raises(TimeoutError):
        next(q.map(note, range(50), timeout=0.01))
    gate.open()
    assert q.submit(note, None).result() == [0, None]


def test_items_are_captured_apart(make):
    shared = []
    results = make().map(lambda item: item.append(1) or item, [shared] * 200)
    shared.append("later")
    assert list(results) == [[1]] * 200


def test_an_item_that_cannot_travel_fails_alone(make):
    def work(item):
        return {"unsendable": threading.Lock(), "unloadable": Unloadable()}.get(item, item)

    items = [0, threading.Lock(), Unloadable(), "unsendable", "unloadable", 5]
    results = make().map(work, items, chunksize=6)
    assert next(results) == 0
    for _ in range(4):
        with pytest.raises(callq.SerializationError):
            next(results)
    assert list(results) == [5]


def test_stop_iteration_does_not_cut_the_results_short(make):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(make().map(next, [iter([1]), iter([])]))


@pytest.mark.parametrize(("options", "buffersize"), [({}, 4), ({"max_pending": 4}, None)])
def test_endless_input_is_read_only_as_far_as_needed(make, options, buffersize):
    numbers = itertools.count()
    results = make(2, **options).map(str, numbers, buffersize=buffersize)
    assert list(itertools.islice(results, 5)) == list("01234")
    assert next(numbers) <= 5 + 4


def test_a_paced_map_that_is_never_read_still_runs(tmp_path):
    with callq.TaskQueue(1, max_pending=2) as q:
        q.map(os.mkdir, (tmp_path / str(n) for n in range(10)))
    assert len(list(tmp_path.iterdir())) == 10


def test_bad_sizes_are_refused(make):
    q = make(0)
    with pytest.raises(TypeError, match="buffersize must be an integer or None"):
        q.map(abs, [1], buffersize=2.0)
    with pytest.raises(ValueError, match="buffersize must be None or > 0"):
        q.map(abs, [1], buffersize=0)
    with pytest.raises(ValueError, match="chunksize"):
        q.map(abs, [1], chunksize=0)


def test_unordered_results_come_as_they_finish(make, gate):
    results = make(2).map(lambda n: n or gate.hold(), range(100), ordered=False)
    assert sorted(itertools.islice(results, 99)) == list(range(1, 100))
    gate.open()
    assert list(results) == ["task"]


def test_with_a_timeout_each_item_is_a_task(make):
    results = make().options(timeout=1).map(time.sleep, [0, 600, 0])
    assert next(results) is None
    with pytest.raises(callq.TaskTimeout):
        next(results)
    assert list(results) == [None]


def test_shutdown_can_cancel_a_map(make, gate):
    q = make()
    results = q.map(lambda _: gate.hold(), range(5))
    wait_until(lambda: gate.is_marked("task"))
    q.shutdown(wait=False, cancel_futures=True)
    gate.open()
    assert next(results) == "task"
    with pytest.raises(concurrent.futures.CancelledError):
        next(results)


def test_a_view_that_shuts_down_runs_its_unread_paced_map(make):
    q = make(max_pending=2)
    with q.options(priority=1) as view:
        results = view.map(abs, iter(range(10)))
    assert list(results) == list(range(10))


def test_an_error_in_lazy_input_comes_after_the_results_before_it(make):
    results = make().map(abs, (1 // (30 - n) + n for n in range(40)), buffersize=16)
    assert list(itertools.islice(results, 30)) == [*range(29), 30]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_map_of_single_items_leaves_room_under_max_pending(make, gate):
    q = make(max_pending=3)
    q.map(lambda n: n == 100 and gate.hold(), range(1000), chunksize=1)
    counts = []
    while not gate.is_marked("task"):
        counts.append(q.status().pending)
    assert max(counts, default=1) == 1


class Counter:
    def __call__(self, _):
        self.count = getattr(self, "count", 0) + 1
        return self.count

    step = __call__


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, item):
        return item * self.factor

    def apply_and_grow(self, item):
        before, self.factor = self.factor, self.factor + item % 7 // 6
        return before


class Slotted:
    __slots__ = ("__dict__", "count")
    __call__ = Counter.__call__


def append_to(seen, item):
    seen.append(item)
    return len(seen)


def add_to(item, array):
    array[0] += 1
    return int(array[0])


def counting_closure():
    count = 0

    def step(_):
        def add():
            nonlocal count
            count += 1

        add()
        return count

    return step


def with_a_default():
    return lambda item, seen=[]: append_to(seen, item)


def with_an_attribute():
    def step(_):
        step.count = getattr(step, "count", 0) + 1
        return step.count

    return step


STATEFUL = {
    "instance": Counter,
    "method": lambda: Counter().step,
    "attribute that seldom changes": lambda: Scaler(1).apply_and_grow,
    "inner object": lambda: functools.partial(lambda it, x: it.factor(x), Scaler(Counter())),
    "slot": Slotted,
    "list": lambda: functools.partial(append_to, []),
    "large array": lambda: functools.partial(add_to, array=np.zeros(50_000)),
    "closure": counting_closure,
    "closure in a tuple": lambda: functools.partial(lambda fs, x: fs[0](x), (counting_closure(),)),
    "default": with_a_default,
    "attribute": with_an_attribute,
}


@pytest.mark.parametrize("workers", [0, 2])
def test_each_item_has_its_own_copy_of_the_callable(make, workers):
    q = make(workers)
    results = {name: set(q.map(new(), range(200))) for name, new in STATEFUL.items()}
    assert results == {name: {1} for name in STATEFUL}
    assert set(q.map(Counter(), [[n] for n in range(200)])) == {1}
    assert set(q.map(Counter(), range(5), chunksize=1)) == {1}


@pytest.mark.slow
def test_the_items_of_a_chosen_chunk_share_the_callable(make):
    assert list(make(2).map(Counter(), range(7), chunksize=3)) == [1, 2, 3, 1, 2, 3, 1]


def test_a_resource_keeps_its_state_from_item_to_item(make):
    q = make(1)
    assert list(q.map(q.resource(Counter).step, range(200))) == list(range(1, 201))


def test_a_callable_with_no_state_is_not_loaded_for_each_item(make, monkeypatch):
    from callq.worker.runner import Runner

    loads, load, q, scale = [], Runner.load, make(0), 3
    monkeypatch.setattr(Runner, "load", lambda *args: loads.append(1) or load(*args))
    table = q.share(list(range(1000)))
    for fn in (
        str,
        lambda n: n * scale,
        functools.partial(pow, 2, mod=7),
        functools.partial(operator.getitem, table),
        operator.attrgetter("real"),
        "{}".format,
        Scaler(2).apply,
    ):
        loads.clear()
        assert len(list(q.map(fn, range(1000)))) == 1000
        assert len(loads) < 500, fn
