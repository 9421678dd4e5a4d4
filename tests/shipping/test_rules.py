"""Random programs, run on a queue and on a simple model of the three rules for globals."""

import copy
import itertools
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import run_script

import callq

NAMES = "ABC"
SOURCE = "".join(
    f"def read_{x}(): return {x}\n"
    f"def fill_{x}(item): {x}.append(item)\n"
    f"def assign_{x}(value, really=True):\n    global {x}\n    if really: {x} = value\n"
    f"def peek_{x}(): return peek_{x}.__globals__.get('{x}', 'gone')\n"
    for x in NAMES
)
ACTIONS = "read", "read", "peek", "edit", "rebind", "fill", "assign", "setup", "restart"
VALUES = st.sampled_from([0, 1, None, [], [0], (1,)])
STEPS = st.lists(
    st.tuples(st.sampled_from(ACTIONS), st.sampled_from(NAMES), VALUES, st.integers(0, 1)),
    min_size=10,
    max_size=40,
)


class ModelWorker:
    def __init__(self, setups):
        self.values, self.applied = copy.deepcopy(setups), {}
        self.owned = set(setups)

    def use(self, name, value, version):
        if name not in self.owned and self.applied.get(name) != version:
            self.values[name], self.applied[name] = copy.deepcopy(value), version
        return self.values[name]

    def assign(self, name, value):
        self.values[name] = copy.deepcopy(value)
        self.owned.add(name)


def play(q, steps):
    script = {"__name__": "script", "A": [], "B": 0, "C": [0]}
    exec(SOURCE, script)
    versions, setups = dict.fromkeys(NAMES, 0), {}
    workers = [ModelWorker(setups) for _ in range(2)]
    for action, name, value, index in steps:
        worker, view, task = workers[index], q.options(worker=index), script.get(f"{action}_{name}")
        if action == "read":
            assert view.submit(task).result() == worker.use(name, script[name], versions[name])
        elif action == "peek" and name in worker.owned:
            assert view.submit(task).result() == worker.values[name]
        elif action == "peek":  # it does not name the global, so an edit need not have arrived
            seen = view.submit(task).result()
            if type(script[name]) is not list:
                assert seen in ("gone", script[name])
        elif action == "edit" and type(script[name]) is list:
            script[name].append(value)
            versions[name] += 1
        elif action == "rebind" and (new := copy.deepcopy(value)) != script[name]:
            script[name] = new
            versions[name] += 1
            view.submit(script[f"peek_{name}"]).result()  # a name that is rebound back is unchanged
        elif action == "fill":
            if type(held := worker.use(name, script[name], versions[name])) is list:
                held.append(value)
            assert bool(view.submit(task, value).exception()) == (type(held) is not list)
        elif action == "assign":
            view.submit(task, value).result()
            worker.assign(name, value)
        elif action == "setup":
            q.setup(script[f"assign_{name}"], value).result()
            setups[name] = value
            for each in workers:
                each.assign(name, value)
        elif action == "restart":
            q.restart()
            q.ready().result()
            workers = [ModelWorker(setups) for _ in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "examples"), [("thread", 150), ("subprocess", 6)])
def test_any_program_follows_the_three_rules(backend, examples):
    @settings(max_examples=examples, derandomize=True, database=None, deadline=None)
    @given(STEPS)
    def check(steps):
        with callq.TaskQueue(2, backend=backend) as q:
            play(q, steps)

    check()


def test_an_older_task_that_runs_later_has_its_own_values_and_spares_the_rest(make, gate):
    script, q = {"__name__": "script", "A": 1, "B": []}, make()
    exec(SOURCE, script)
    q.options(priority=9).submit(gate.hold)
    older = q.options(priority=-1).submit(script["read_A"])
    script["A"] = 2
    newer = [q.submit(script["read_A"]), q.submit(script["fill_B"], "kept")]
    gate.open()
    assert (older.result(), newer[0].result()) == (1, 2)
    assert [q.submit(script[f"read_{x}"]).result() for x in "AB"] == [2, ["kept"]]


@pytest.mark.slow
def test_a_version_describes_the_bytes_that_were_sent(tmp_path):
    """Pickling `Meddler` stands in for another thread, which may run at any of those moments."""
    source = """
        import callq, itertools, numpy as np
        class Meddler:
            def __reduce__(self):
                CONFIG["mode"] = CONFIG["weights"][0] = next(edits, CONFIG["mode"])
                return int, ()
        CONFIG = {"first": Meddler(), "mode": 0, "weights": np.zeros(100_000), "last": Meddler()}
        def look(): return CONFIG["mode"], CONFIG["weights"][0]
        with callq.TaskQueue(1) as q:
            for pattern in itertools.product((0, 1), repeat=6):
                edits = iter(pattern)
                q.submit(look).result()
                edits = iter(())
                for mode in (CONFIG["mode"], 1 - CONFIG["mode"]):
                    CONFIG["mode"] = CONFIG["weights"][0] = mode
                    assert q.submit(look).result() == (mode, mode), pattern
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_a_thread_may_edit_a_global_throughout(tmp_path):
    source = """
        import callq, sys, threading
        class Item: ...
        STATE, stop = {"count": 0, **{n: Item() for n in range(20)}}, threading.Event()
        def count():
            while not stop.wait(0.0001):
                STATE["count"] += 1
        sys.setswitchinterval(1e-5)
        threading.Thread(target=count, daemon=True).start()
        with callq.TaskQueue(1) as q:
            for _ in range(200):
                before = STATE["count"]
                assert before <= q.submit(lambda: STATE["count"]).result() <= STATE["count"]
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_ctrl_c_at_any_line_of_shipping_leaves_the_records_right(make):
    script, q = {"__name__": "script", "K": 0, "ROW": [0]}, make()
    exec("class Box: ...\nTABLE = [ROW]\ndef look(): return K, Box.k, TABLE[0], ROW", script)

    def interrupt(frame, event, _):
        if "/callq/shipping/" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == n:
            raise KeyboardInterrupt
        return interrupt

    for n in itertools.count():
        script["K"] = script["Box"].k = script["ROW"][0] = n
        lines, tracer = itertools.count(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            q.submit(script["look"])
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert q.submit(script["look"]).result() == (n, n, [n], [n])
    assert n > 100
