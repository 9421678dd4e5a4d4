"""The short cuts in pickling arguments and results change nothing that a task or a caller sees."""

import collections
import sys
import threading
import weakref

import cloudpickle
import numpy as np
import pytest
from support import run_script

from callq.testing.tasks import PATIENCE, eventually

ARRAYS = {
    "plain": np.arange(12, dtype="float32").reshape(3, 4),
    "large": np.arange(100_000),
    "no dimensions": np.array(1.5),
    "empty": np.zeros((0, 3)),
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "strided": np.arange(10)[::2],
    "read-only": np.broadcast_to(np.arange(3), (3,)),
    "big-endian": np.arange(3, dtype=">i4"),
    "with metadata": np.zeros(2, np.dtype("f8", metadata={"unit": "m"})),
    "bools": np.array([True, False]),
    "complex": np.array([1j], "complex64"),
    "text": np.array(["a", "bc"]),
}


def test_every_kind_of_array_is_captured_and_arrives_whole_and_writable(make):
    q = make()
    for name, array in [*ARRAYS.items()] * 2:
        is_writable, back = q.submit(lambda x: (x.flags.writeable, x), array).result(PATIENCE)
        assert is_writable and back.flags.writeable, name
        assert (back.dtype, back.dtype.metadata) == (array.dtype, array.dtype.metadata), name
        assert back.flags.f_contiguous == (array.flags.f_contiguous or name == "strided"), name
        np.testing.assert_array_equal(back, array, strict=True)
    for size in (10, 100_000):
        array = np.ones(size)
        future = q.submit(lambda pair: (pair[0] is pair[1], pair[0].sum()), (array, array))
        array[:] = 0
        assert future.result(PATIENCE) == (True, size)


class SlowToLoad:
    def __init__(self, gate):
        self.gate = gate

    def __setstate__(self, state):
        vars(self).update(state)
        if threading.current_thread().name.startswith("callq-"):  # in the caller
            self.gate.hold()


def test_slow_loading_beside_an_array_delays_no_other_result(make, gate):
    q = make()
    for _ in range(2):
        q.submit(np.ones, 3).result(PATIENCE)
    slow = [q.submit(lambda: [np.ones(3), SlowToLoad(gate)]) for _ in range(2)]
    gate.wait_for()
    assert q.submit(np.ones, 3).result(PATIENCE).sum() == 3
    assert not any(future.done() for future in slow)
    gate.open()
    eventually(lambda: all(future.done() for future in slow))


def test_a_sentinel_keeps_its_identity_after_others_of_its_class_have_gone_by(tmp_path):
    (tmp_path / "marks.py").write_text("class Mark: pass\nNOTHING = Mark()")
    source = """
        import callq, marks
        full = marks.Mark()
        full.value = 1
        with callq.TaskQueue(1) as q:
            sent = [full, full, marks.NOTHING]
            assert [q.submit(lambda x: x, x).result() is marks.NOTHING for x in sent] == [0, 0, 1]
    """
    run_script(tmp_path, source)


def test_a_module_can_be_registered_by_value_after_it_has_gone_by_name(make):
    import textwrap

    q = make()
    is_the_workers = lambda fn: fn is sys.modules["textwrap"].fill  # noqa: E731
    q.submit(__import__, "textwrap").exception(PATIENCE)
    assert [q.submit(is_the_workers, textwrap.fill).result(PATIENCE) for _ in "ab"] == [True] * 2
    cloudpickle.register_pickle_by_value(textwrap)
    try:
        assert q.submit(is_the_workers, textwrap.fill).result(PATIENCE) is False
    finally:
        cloudpickle.unregister_pickle_by_value(textwrap)


def test_a_reducer_that_is_registered_later_is_used(make, monkeypatch):
    q, value = make(), collections.UserList([1])
    assert [q.submit(len, value).result(PATIENCE) for _ in "ab"] == [1, 1]
    monkeypatch.setitem(sys.modules["copyreg"].dispatch_table, type(value), lambda _: (list, ()))
    assert q.submit(len, value).result(PATIENCE) == 0


def frames():
    pd = pytest.importorskip("pandas")
    columns = {
        "int": [1, 2, 3],
        "text": ["a", None, "é"],
        "float": [0.5, np.nan, 2],
        "second int": [4, 5, 6],
        "string": pd.array(["a", None, "c"], dtype="string"),
        "masked": pd.array([1, None, 3]),
        "category": pd.Categorical(["x", "y", "x"]),
        "time": pd.date_range("2020", periods=3),
        "zoned": pd.date_range("2020", periods=3, tz="Europe/Paris"),
        "span": pd.to_timedelta([1, 2, 3], "s"),
        "period": pd.period_range("2020", periods=3, freq="M"),
        "interval": pd.interval_range(0, 3),
        "sparse": pd.arrays.SparseArray([0, 0, 1]),
    }
    whole = pd.DataFrame(columns)
    noted = whole.copy()
    noted.attrs["unit"] = "m"
    return [
        *(whole, whole[1:], whole[::-2], whole[:0], whole[[]], whole.T, whole["text"], noted),
        whole.set_flags(allows_duplicate_labels=False),
        whole.set_index(["text", "int"]),
        whole.rename_axis(index="row", columns="column"),
        pd.concat([whole, whole], axis=1),
        pd.concat([whole[["text"]]] * 2),
        pd.DataFrame({"long": [f"row {n}" for n in range(30_000)], "n": range(30_000)})[7:],
    ]


@pytest.mark.slow
def test_every_kind_of_frame_arrives_as_it_was_and_can_be_edited(make):
    testing, q = pytest.importorskip("pandas.testing"), make()
    for frame in frames() * 2:
        back = q.submit(lambda x: x, frame).result(PATIENCE)
        check = testing.assert_frame_equal if frame.ndim == 2 else testing.assert_series_equal
        check(back, frame, check_index_type=True, check_exact=True)
        assert back.attrs == frame.attrs
    back = q.submit(lambda x: x, frames()[0]).result(PATIENCE)
    back.loc[0, ["int", "text"]] = 9, "z"
    assert (back["int"].tolist(), back["text"][0]) == ([9, 2, 3], "z")


@pytest.mark.slow
def test_frames_with_the_same_columns_do_not_share_them(make):
    pd, q = pytest.importorskip("pandas"), make()
    frame = pd.DataFrame([[1, 2, 3]], columns=["a", None, "a"])
    first = q.submit(lambda x: x, frame).result(PATIENCE)
    first.columns.name = "edited"
    pd.testing.assert_frame_equal(q.submit(lambda x: x, frame).result(PATIENCE), frame)


@pytest.mark.slow
def test_a_slice_of_a_frame_does_not_bring_the_rest(make):
    head = frames()[-1].head()
    sizes = lambda x: x["long"].array.__arrow_array__().get_total_buffer_size()  # noqa: E731
    assert make().submit(sizes, head).result(PATIENCE) < 200


@pytest.mark.slow
def test_a_frame_may_hold_itself_and_what_is_slow_to_load(make, gate):
    pd, q = pytest.importorskip("pandas"), make()
    frame = pd.DataFrame({"holder": [[]]})
    frame["holder"][0].append(frame)
    assert q.submit(lambda x: x["holder"][0][0] is x, frame).result(PATIENCE)
    slow = q.submit(lambda: pd.DataFrame({"slow": [SlowToLoad(gate)]}))
    gate.wait_for()
    assert q.submit(pd.DataFrame, {"a": [1]}).result(PATIENCE).shape == (1, 1)
    gate.open()
    assert slow.result(PATIENCE).shape == (1, 1)


def test_a_value_is_not_kept_once_it_has_been_sent(make):
    q, value = make(), np.ones(3)
    assert q.submit(len, [value]).result(PATIENCE) == 1
    gone = weakref.ref(value)
    del value
    assert gone() is None


@pytest.mark.parametrize("backend", ["subprocess", "zmq"])
def test_arrays_around_the_size_that_a_caller_writes_itself(make, backend):
    q = make(backend=backend)
    for size in [*range(30_000, 280_000, 10_007)] * 2:
        array = np.arange(size).astype("uint8")
        np.testing.assert_array_equal(q.submit(np.negative, array).result(PATIENCE), -array)
