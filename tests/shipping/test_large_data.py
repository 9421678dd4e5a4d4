"""Arrays, tables and tensors, sent with each task or shared."""

import os
import subprocess
import sys
import tracemalloc
from datetime import date
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import require, script_command, unavailable, wait_until

import callq
from callq.shipping.objects.pickling import Pickler


@pytest.fixture(params=["subprocess", "zmq"])
def q(request, make):
    return make(backend=request.param)


def awkward_arrays(size):
    numbers = np.arange(size)
    frozen = numbers.copy()
    frozen.flags.writeable = False
    dates, square = numbers.astype("datetime64[s]"), numbers.reshape(10, -1)
    return [numbers, numbers[::2], square.T, frozen, dates, numbers[:0], numbers.astype(object)]


def test_arrays_arrive_equal_and_writable(q):
    arrays = awkward_arrays(100) + awkward_arrays(500_000)
    submitted = q.submit(lambda arrays: [(a, a.flags.writeable) for a in arrays], arrays).result()
    mapped = list(q.map(lambda a: (a, a.flags.writeable), arrays))
    for sent, (back, was_writable) in zip(arrays * 2, submitted + mapped, strict=True):
        assert np.array_equal(sent, back)
        assert (back.dtype, was_writable, back.flags.writeable) == (sent.dtype, True, True)


def test_a_result_is_not_changed_by_the_next_task(q):
    def fill(n):
        array = vars(callq.current().state).setdefault("array", np.zeros(1_000_000))
        array[:] = n
        return array

    futures = [q.submit(fill, n) for n in range(5)]
    results = [future.result() for future in futures] + list(q.map(fill, range(5), chunksize=5))
    assert [(array.min(), array.max()) for array in results] == [(n, n) for n in range(5)] * 2


@pytest.mark.slow
def test_tables_and_tensors_stay_out_of_the_pickle(q):
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    frame = pandas.DataFrame(
        {"x": np.arange(2_000_000), "when": np.arange(2_000_000).view("M8[s]")}
    )
    table, blob = arrow.Table.from_pandas(frame), {"nested": os.urandom(30_000_000)}
    tracemalloc.start()
    future = q.submit(lambda *values: values, frame, table, blob)
    heap = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert heap < 8_000_000 or future.done()
    back = future.result()
    assert (back[0].equals(frame), back[1].equals(table), back[2] == blob) == (True, True, True)


@pytest.mark.slow
def test_tensors(q):
    torch = pytest.importorskip("torch")
    tensors = [torch.rand(500, 300).to(torch.bfloat16).T, torch.ones(2), torch.arange(10**6)]
    tensors.append(torch.ones(10**5, requires_grad=True))
    for sent, back in zip(tensors, q.submit(list, tensors).result(), strict=True):
        assert torch.equal(sent, back)
        assert (back.dtype, back.requires_grad) == (sent.dtype, sent.requires_grad)
    assert q.submit(lambda tensor: int(tensor[-1]), q.share(tensors[2])).result() == 999_999


@pytest.mark.slow
def test_over_two_gigabytes(q):
    array = np.zeros(2**31 + 5, np.uint8)
    array[-1] = 9
    back = q.submit(lambda a: a, array).result()
    assert (len(back), back[-1]) == (2**31 + 5, 9)
    del array, back
    assert q.submit(len, bytes(2**31 + 5)).result() == 2**31 + 5


def test_a_stalled_transfer_does_not_hold_up_other_workers(make, backend):
    q = make(2, backend=backend)
    q.ready().result()
    frozen = psutil.Process(q.status().workers[0].pid)
    frozen.suspend()
    large = q.options(worker=0).submit(len, bytes(100_000_000))
    assert q.submit(abs, -1).result() == 1
    frozen.resume()
    assert large.result() == 100_000_000


def shared_mappings(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("callq-shared")


def open_parcels():
    return sum("callq-shared" in str(fd.resolve()) for fd in Path("/proc/self/fd").iterdir())


def test_workers_map_one_copy_until_nothing_uses_it(make, backend):
    def total(array):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
        return array.sum()

    q, array = make(2, backend=backend), np.ones(4_000_000)
    handle = q.share(array)
    array[:] = 0
    futures = q.broadcast(total, handle)
    assert [future.result() for future in futures] == [4_000_000] * 2
    pids = [worker.pid for worker in q.status().workers]
    maps = [
        m for pid in pids for m in psutil.Process(pid).memory_maps() if "callq-shared" in m.path
    ]
    assert sum(m.pss for m in maps) == pytest.approx(array.nbytes, rel=0.05)
    del handle
    wait_until(lambda: not any(map(shared_mappings, pids)))


def test_a_setup_keeps_what_it_uses_and_a_global_does_not(make):
    script = {"__name__": "script"}
    exec("def size(): return len(GRID)", script)
    q = make()
    q.setup(lambda array: setattr(callq.current().state, "a", array), q.share(np.ones(10**6)))
    q.restart()
    script["GRID"] = q.share(np.ones(10**6))
    assert q.submit(script["size"]).result() == 10**6
    pid = q.submit(os.getpid).result()
    assert shared_mappings(pid) == 2
    del script["GRID"]
    wait_until(lambda: shared_mappings(pid) == 1)


def test_a_large_global_is_held_once_and_freed_with_the_queue(make):
    script = {"__name__": "script", "DATA": np.ones(4_000_000)}
    exec("def read():\n    DATA[0] += 1\n    return DATA[0] + OFFSET", script)
    q, futures = make(), []
    for script["OFFSET"] in (0, 10, 20):
        futures.append(q.submit(script["read"]))
    assert [future.result() for future in futures] == [2, 13, 24]
    assert shared_mappings(q.status().workers[0].pid) == 1
    held = open_parcels()
    q.shutdown()
    assert open_parcels() < held


def test_a_handle_belongs_to_its_queue(make):
    error = make(0).submit(len, make(0).share([1])).exception()
    assert "another queue" in str(error)


def test_sharing_needs_no_room_in_dev_shm(tmp_path):
    source = """
        import callq
        with callq.TaskQueue(1) as q:
            assert q.submit(len, q.share(bytes(100_000_000))).result() == 100_000_000
    """
    private = [require("unshare"), "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if subprocess.run([*private, mount], capture_output=True).returncode:
        unavailable("cannot make a mount namespace")
    command = [*private, mount + ' && exec "$@"', sys.executable, *script_command(tmp_path, source)]
    assert subprocess.run(command).returncode == 0


def test_a_shared_masked_array_is_read_only(q):
    def refusals(array):
        for value in (5, np.ma.masked):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = value
        return array.tolist()

    for array in (np.ma.masked_equal([1, 2], 2), np.ma.array([1, 2])):
        assert q.submit(refusals, q.share(array)).result() == array.tolist()


@pytest.fixture
def pickled(monkeypatch):
    """The sizes of the values that are pickled, to be sent or to be checked."""
    sizes, pack = [], Pickler.pack

    def counting(self, value, **options):
        sizes.append(len(value) if isinstance(value, tuple | dict | str) else 0)
        return pack(self, value, **options)

    monkeypatch.setattr(Pickler, "pack", counting)
    return sizes


@pytest.mark.parametrize(
    "value",
    [tuple(range(50_000)), ((date(2020, 1, 1), frozenset("a")),) * 50_000, "x" * 100_000],
    ids=["numbers", "nested", "text"],
)
def test_an_immutable_global_is_pickled_only_at_first(make, pickled, value):
    script, q = {"__name__": "script", "DATA": value, "STEP": 0}, make()
    exec("def size(): return len(DATA) + STEP", script)
    q.submit(script["size"])
    assert max(pickled) == len(value)
    pickled.clear()
    for script["STEP"] in (1, 2):
        assert q.submit(script["size"]).result() == len(value) + script["STEP"]
    assert max(pickled) < 10


def test_any_edit_of_a_large_dict_is_seen(make):
    data = dict.fromkeys(range(5000), 1)
    script, q = {"__name__": "script", "DATA": data}, make()
    exec("def last(): return repr(DATA[4999])", script)
    for data[4999] in (1, 1.0, True, True, [], 2):
        assert q.submit(script["last"]).result() == repr(data[4999])
        if data[4999] == []:
            data[4999].append(0)
            assert q.submit(script["last"]).result() == "[0]"


def test_a_costly_global_is_named_once(make, caplog, monkeypatch):
    monkeypatch.setattr("callq.shipping.script.variables.thread_time", count(step=0.3).__next__)
    script, q = {"__name__": "script", "TABLE": [1]}, make()
    exec("def size(): return len(TABLE)", script)
    told = []
    for _ in range(12):
        q.submit(script["size"])
        told.append(len(caplog.records))
    assert told == [0] * 4 + [1] * 8
    assert "'TABLE'" in caplog.text and "share" in caplog.text


def test_a_global_that_holds_a_resource_follows_a_swap(make):
    q = make()
    handle = q.resource(list, "old")
    script = {"__name__": "script", "MODELS": {"m": handle}, "copy": handle.copy}
    exec("def both(): return MODELS['m'], copy()", script)
    q.submit(script["both"]).result()
    q.swap(handle, list, "new").result()
    assert q.submit(script["both"]).result() == (list("new"), list("new"))
