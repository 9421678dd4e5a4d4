"""The short cuts in pickling arguments and results change nothing that a task or a caller sees."""

import collections
import sys
import threading

import cloudpickle
import numpy as np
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
