"""Stale code and leftover state in a worker never reach the store."""

import importlib
import os
import sys

import pytest
from pipeline.workspace import build

import callq
from callq.pipeline import BuildFailed

EACH = """
import walk
@pipe.target
def n(): return list(range(6))
@pipe.target(map="n")
def answer(n): return walk.step()
"""
LEAKS = {
    "rebound": "N = 0\ndef step():\n    global N\n    N += 1\n    return N",
    "list": "L = []\ndef step():\n    L.append(0)\n    return len(L)",
    "default": "def step(seen=[]):\n    seen.append(0)\n    return len(seen)",
    "instance": "class A: pass\na = A()\ndef step():\n    a.n = vars(a).get('n', 0) + 1\n"
    "    return a.n",
    "class": "class A: pass\ndef step():\n    A.n = getattr(A, 'n', 0) + 1\n    return A.n",
    "closure": "def make(n=0):\n    def step():\n        nonlocal n\n        n += 1\n"
    "        return n\n    return step\nstep = make()",
    "cache": "import functools\n@functools.cache\ndef seen(): return []\n"
    "def step():\n    seen().append(0)\n    return len(seen())",
    "iterator": "I = iter([1, 2, 3])\ndef step(): return next(I)",
    "alias": "L = [0]\nD = {'l': L}\ndef step():\n    L[0] += 1\n    return D['l'][0]",
    "shared_part": "L = []\nD = {'l': L, 'n': 0}\n"
    "def step():\n    D['n'] += D['l'] is L\n    return D['n']",
    "beside_an_iterator": "L = []\nD = {'l': L, 'i': iter([1, 2])}\n"
    "def step(): return next(D['i']) * (D['l'] is L)",
    "protocol": "import typing\nclass P(typing.Protocol): pass\n"
    "class A(P): n = 1\ndef step(): return A().n",
    "array": "import numpy\nA = numpy.zeros(1)\ndef step():\n    A[0] += 1\n    return A[0]",
}


def pids(queue):
    return {future.result() for future in queue.broadcast(os.getpid)}


@pytest.mark.slow
@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.parametrize("where", ["inline", "module", "script"])
def test_every_task_starts_from_the_callers_state(project, queue, leak, where):
    if where == "script":
        project.write(flow=LEAKS[leak] + EACH.replace("import walk", "").replace("walk.", ""))
    else:  # Under a new name each time, so that the workers need no restart.
        project.write(**{f"walk_{leak}": LEAKS[leak]}, flow=EACH.replace("walk", f"walk_{leak}"))
    pipe = project.load_as_script()
    pipe.make(**{"max_workers": 0} if where == "inline" else {"executor": queue})
    assert pipe.read("answer") == [1] * 6
    assert pipe.outdated() == {}


def test_inline_targets_leave_shared_objects_shared(project):
    project.write(
        walk="SETTINGS = {'k': 1}\ndef step(): return SETTINGS['k']",
        flow="""
            import walk
            from walk import SETTINGS
            @pipe.target
            def first(): SETTINGS['k'] = 2
            @pipe.target
            def second(first): return walk.step()""",
    )
    pipe = project.load()
    build(pipe)
    assert pipe.read("second") == 1
    assert sys.modules["flow"].SETTINGS is sys.modules["walk"].SETTINGS


@pytest.mark.slow
def test_a_script_shares_objects_with_the_module_it_imports_them_from(project):
    project.write(
        walk="UNSET, SETTINGS = object(), {}\ndef step(x): return x is UNSET, dict(SETTINGS)",
        flow="""
            from walk import SETTINGS, UNSET, step
            SETTINGS['caller'] = 1
            @pipe.target
            def answer():
                SETTINGS['task'] = 2
                return step(UNSET)""",
    )
    assert project.run()[1] == {"answer": "(True, {'caller': 1, 'task': 2})"}


@pytest.mark.slow
def test_libraries_find_a_scripts_names_in_a_worker(project):
    project.write(
        flow="""
            import pickle, sys, typing
            class Part: k = 1
            class Whole: held: "typing.List[Part]"
            def double(x): return 2 * x
            @pipe.target
            def saved(): return b"Whole" in pickle.dumps(Whole())
            @pipe.target
            def hinted(): return typing.get_type_hints(Whole)["held"].__args__[0].k
            @pipe.target
            def looked_up(): return getattr(sys.modules[__name__], "dou" + "ble")(3)
            @pipe.target
            def nested():
                with callq.TaskQueue(1) as inner: return inner.submit(double, 2).result()"""
    )
    assert project.run()[1] == {"saved": "True", "hinted": "1", "looked_up": "6", "nested": "4"}
    project.edit("flow", "k = 1", "k = 2")
    built, values = project.run()
    assert (built, values["hinted"]) == (["saved", "hinted", "looked_up"], "2")


def test_a_closure_shares_the_globals_of_its_module(project, queue):
    project.write(
        flow="""
            SEEN = []
            def count(): return len(SEEN)
            pipe.target(name="n")(lambda: range(4))
            pipe.target(name="answer", map="n")(lambda n: SEEN.append(n) or count())"""
    )
    pipe = project.load()
    pipe.make(executor=queue)
    assert pipe.read("answer") == [1] * 4


def test_a_scripts_classes_and_closures_pass_between_targets(project, queue):
    project.write(
        flow="""
            import dataclasses
            class Shapes:
                @dataclasses.dataclass(slots=True)
                class Point:
                    x: int
            def double(x): return 2 * x
            @pipe.target
            def point(): return [Shapes.Point(1), Shapes.Point(2)]
            @pipe.target
            def rule(): return lambda point: Shapes.Point(double(point.x))
            @pipe.target(map="point")
            def moved(point, rule): return rule(point)"""
    )
    pipe = project.load_as_script()
    pipe.make(executor=queue)
    point = sys.modules["unlisted"].Shapes.Point
    assert pipe.read("moved") == [point(2), point(4)]
    project.edit("flow", "2 * x", "3 * x")
    pipe = project.load_as_script()
    assert pipe.make(executor=queue).built == ["rule", "moved"]
    assert [each.x for each in pipe.read("moved")] == [3, 6]


def test_a_plugin_that_one_target_imports_is_seen_by_all(project):
    project.write(
        registry="PLUGINS = []",
        plugin="import registry\nregistry.PLUGINS.append(1)\nNAME = 'plugin'",
        flow="""
            import registry
            @pipe.target
            def count(): return len(registry.PLUGINS)
            @pipe.target
            def name():
                import plugin
                return plugin.NAME""",
    )
    pipe = project.load()
    assert (build(pipe), pipe.read("count"), pipe.outdated()) == (["count", "name"], 1, {})


def test_threads_that_disturb_each_other_are_refused(project):
    project.write(
        flow="""
            import threading
            both, seen = threading.Barrier(2), []
            @pipe.target
            def n(): return [1, 2]
            @pipe.target(map="n")
            def answer(n):
                both.wait(30)
                seen.append(n)
                both.wait(30)
                return len(seen)"""
    )
    report = project.load().make(max_workers=2, backend="thread", keep_going=True)
    assert ["value `seen` was changed" in each.traceback for each in report.failures] == [True] * 2


@pytest.mark.slow
def test_a_worker_with_old_code_is_replaced_and_a_current_one_is_kept(project):
    project.write(walk="def step(): return 1", flow=EACH)
    pipe = project.load()
    with callq.TaskQueue(2) as queue:
        before = pids(queue)
        pipe.make(executor=queue)
        assert pids(queue) == before
        project.edit("walk", "1", "2")
        importlib.reload(sys.modules["walk"])
        assert pipe.make(executor=queue).built == ["answer"]
    assert pipe.read("answer") == [2] * 6


def test_a_full_queue_is_waited_for(project):
    project.write(walk="def step(): return 1", flow=EACH)
    pipe = project.load()
    with callq.TaskQueue(1, max_pending=1) as queue:
        pipe.make(executor=queue)
    assert pipe.read("answer") == [1] * 6


def test_a_workers_own_state_is_set_aside_and_given_back(project):
    project.write(
        walk="N = 1\ndef step(): return N\ndef load():\n    global N\n    N = 99", flow=EACH
    )
    pipe = project.load()
    walk = sys.modules["walk"]
    with callq.TaskQueue(1, initializer=walk.load) as queue:
        pipe.make(executor=queue)
        assert pipe.read("answer") == [1] * 6
        walk.N = 5
        pipe.make(executor=queue)
        assert pipe.read("answer") == [5] * 6
        assert queue.submit(walk.step).result() == 99


def test_a_worker_that_differs_even_when_new_is_refused(project):
    project.write(
        walk="def step(): return 1\ndef patch(): step.__code__ = (lambda: 2).__code__", flow=EACH
    )
    pipe = project.load()
    queue = callq.TaskQueue(1, initializer=sys.modules["walk"].patch)
    with queue, pytest.raises(BuildFailed, match=r"does not match.*walk\.step"):
        pipe.make(executor=queue)
    assert "answer" in pipe.outdated()


def test_a_cached_reader_sees_an_edited_file(project, queue):
    project.write(
        reader="import functools, pathlib\n@functools.cache\n"
        "def read(path): return pathlib.Path(path).read_text()",
        flow="""
            from reader import read
            @pipe.target(file=True)
            def path(): return "data.txt"
            @pipe.target
            def text(path): return read(path)""",
    )
    pipe = project.load_as_script()
    for text in "abc":
        (project.folder / "data.txt").write_text(text)
        pipe.make(executor=queue)
        assert pipe.read("text") == text


def test_an_edit_that_a_targets_own_workers_could_see_is_not_stored(project):
    project.write(
        walk="def step(): return 1",
        flow="""
            import pathlib, walk
            @pipe.target
            def answer():
                pathlib.Path("walk.py").write_text("def step(): return 2")
                with callq.TaskQueue(1) as inner:
                    return inner.submit(walk.step).result()""",
    )
    with pytest.raises(BuildFailed, match=r"helper `walk\.step` changed"):
        build(project.load())


def test_seeds_depend_only_on_the_name_and_the_branch(project, queue):
    project.write(
        noisy="import random, numpy\nrandom.seed(0)\nnumpy.random.seed(0)\n"
        "def draw(): return random.random(), numpy.random.rand()",
        flow="""
            from random import random
            import noisy
            @pipe.target
            def n(): return [1, 2, 3]
            @pipe.target(map="n", cue="always")
            def a(n): return (random(), *noisy.draw(), callq.current().seed)
            @pipe.target(map="n")
            def b(n): return (random(), *noisy.draw(), callq.current().seed)""",
    )
    pipe = project.load()
    build(pipe)
    first = pipe.read("a")
    assert len({number for row in first + pipe.read("b") for number in row}) == 24
    project.edit("flow", "[1, 2, 3]", "[3, 9, 1]")
    pipe = project.load_as_script()
    pipe.make(executor=queue)
    assert pipe.read("a")[::2] == [first[2], first[0]]


@pytest.mark.slow
def test_an_edit_is_noticed_in_a_folder_named_like_pythons_own(project, monkeypatch):
    project.write(**{"lab-packages/helper": "LIMIT = 1"})
    project.write(flow="import helper\npipe.target(name='a')(lambda: helper.LIMIT)")
    monkeypatch.syspath_prepend(project.folder / "lab-packages")
    pipe = project.load()
    project.edit("lab-packages/helper", "1", "22")
    [failure] = pipe.make(max_workers=0, keep_going=True).failures
    assert isinstance(failure.error, callq.pipeline.StaleCode)
