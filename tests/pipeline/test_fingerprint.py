"""Wrong cache keys: every edit that matters reruns its target, and no other edit does."""

import importlib
import sys
import textwrap
import time

import pytest
from pipeline.cases import IMPORTS, KIT, ROUTES
from pipeline.workspace import build
from support import slow

from callq.pipeline import BuildFailed, OutdatedWarning

TARGET = "\n@pipe.target\ndef answer(): return result()\n"
LOCAL_ROUTES = [name for name in ROUTES if name not in ("counter", "data_frame")]  # Need globals.


def route(name, number):
    return textwrap.dedent(ROUTES[name]).replace("$", str(number))


@pytest.mark.parametrize("name", [slow(x) if x == "data_frame" else x for x in ROUTES])
@pytest.mark.parametrize("where", ["inline", slow("script")])
def test_an_edit_by_any_route_reruns(project, queue, name, where):
    options = {"max_workers": 0} if where == "inline" else {"executor": queue}
    for number in (1, 2):
        project.write(flow=route(name, number) + TARGET)
        pipe = project.load_as_script()
        assert pipe.make(**options).built == ["answer"]
        assert pipe.read("answer") == number
        assert pipe.outdated() == {}
    assert project.load().outdated() == {}


@pytest.mark.slow
def test_every_route_through_a_module_in_fresh_interpreters(project):
    targets = [
        f"import m_{name}\n@pipe.target\ndef {name}_(): return m_{name}.result()" for name in ROUTES
    ]
    project.write(flow="\n".join(targets))
    for number in (1, 2):
        project.write(**{f"m_{name}": route(name, number) for name in ROUTES})
        built, values = project.run()
        assert values == dict.fromkeys(built, str(number)) and len(built) == len(ROUTES)
    assert project.callq("outdated", "flow.py")[0] == ""


@pytest.mark.slow
def test_every_route_through_a_function_that_defines_targets(project, queue):
    for number in (1, 2):
        bodies = {name: f"{route(name, number)}\nreturn result" for name in LOCAL_ROUTES}
        project.write(
            flow="".join(
                f"def define():\n{textwrap.indent(body, '    ')}\n"
                f"pipe.target(name={name!r})(lambda f=define(): f())\n"
                for name, body in bodies.items()
            )
        )
        pipe = project.load()
        pipe.make(executor=queue)
        assert {name: pipe.read(name) for name in bodies} == dict.fromkeys(bodies, number)


@pytest.mark.slow
@pytest.mark.parametrize("name", IMPORTS)
def test_a_helper_is_found_however_it_is_imported(project, name):
    top, body = IMPORTS[name]
    project.write(flow=f"{top}\n@pipe.target\ndef answer():\n    {body}", **KIT)
    build(project.load())
    project.edit("kit/walk", "return 7", "return 8")
    uses_whole_module = name in ("getattr", "passed")
    assert build(project.load()) == ["answer"] * uses_whole_module
    project.edit("kit/walk", "return 1", "return 2")
    pipe = project.load()
    assert pipe.outdated() == {"answer": "helper `kit.walk.step` changed"}
    assert (build(pipe), pipe.read("answer")) == (["answer"], 2)


@pytest.mark.slow
def test_each_edit_reruns_only_the_targets_it_affects(project):
    project.write(
        walk="""
            SCALE = 10
            def step(): return 20
            def make(k): return lambda: k
            shifted = make(30)
            def padded(width=40): return width""",
        flow="""
            import walk
            @pipe.target
            def constant(): return walk.SCALE
            @pipe.target
            def helper(): return walk.step()
            @pipe.target
            def closure(): return walk.shifted()
            @pipe.target
            def default(): return walk.padded()
            @pipe.target
            def below(helper): return helper + 100""",
    )
    build(project.load())
    for module, old, expected in [
        ("walk", 10, {"constant": "value `walk.SCALE` changed"}),
        ("walk", 30, {"closure": "`k` in helper `walk.make.<locals>.<lambda>` changed"}),
        ("walk", 40, {"default": "a default of helper `walk.padded` changed"}),
        ("flow", 100, {"below": "its code changed"}),
        (
            "walk",
            20,
            {"helper": "helper `walk.step` changed", "below": "upstream `helper` is outdated"},
        ),
    ]:
        project.edit(module, str(old), str(old + 1))
        pipe = project.load()
        assert pipe.outdated() == expected
        assert build(pipe) == list(expected)
    assert pipe.read("below") == 122


def test_layout_comments_docstrings_and_other_code_rerun_nothing(project):
    project.write(
        flow="""
            LIMIT = 3
            class Box:
                def size(self): return 2
            def total(a, b):
                class Inner: k = 1
                try:
                    x = a; y = b
                except ValueError: return None
                for i in range(LIMIT):
                    if x and y or i: x = x + y * Box().size()
                return [x, y, Inner.k]
            @pipe.target
            def answer(): return total(1, 2)"""
    )
    build(project.load())
    project.write(
        flow='''
            import os
            def unrelated(): return os.getpid()

            def total(a: int, b: int) -> list:
                """Now documented."""
                class Inner:
                    k = 1
                try:
                    # A comment.
                    x = a
                    y = b
                except ValueError:
                    return None
                for i in range(LIMIT):
                    if (
                        x
                        and y
                        or i
                    ):
                        x = (
                            x
                            + y * Box().size()
                        )
                return [
                    x,
                    y,
                    Inner.k,
                ]
            class Box:
                """Documented too."""
                def size(self):
                    return 0x2
            LIMIT = 1 + 2
            @pipe.target(retries=2)
            def answer():
                """And this."""
                return total(1, 2)'''
    )
    assert project.load().outdated() == {}


def install(project, name, version, requires=""):
    for old in project.folder.glob(f"{name}-*.dist-info"):
        old.rename(project.folder / f"{name}-{version}.dist-info")
    info = project.folder / f"{name}-{version}.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{requires}")
    (info / "RECORD").write_text(f"{name}.py,,\n")
    (project.folder / f"{name}.py").write_text(f"def major(): return {version}")


@pytest.mark.slow
def test_versions_of_packages_and_their_requirements_count(project, queue):
    install(project, "solver", "1", "Requires-Dist: linalg (>=1)")
    install(project, "linalg", "1")
    project.write(
        flow="""
            import solver
            @pipe.target
            def top(): return solver.major()
            @pipe.target
            def inside():
                from linalg import major
                return major()
            @pipe.target
            def neither(): return 0"""
    )
    project.load().make(executor=queue)
    install(project, "solver", "22", "Requires-Dist: linalg (>=1)")
    pipe = project.load()
    assert pipe.outdated() == {"top": "package `solver` changed"}
    pipe.make(executor=queue)
    assert pipe.read("top") == 22
    install(project, "linalg", "33")
    assert pipe.outdated().keys() == {"top", "inside"}
    pipe.make(executor=queue)
    assert pipe.read("inside") == 33


@pytest.mark.slow
def test_a_new_worker_does_not_hide_a_package_that_was_preloaded_before_an_upgrade(project, make):
    install(project, "solver", "1")
    project.write(flow="import solver\n@pipe.target\ndef top(): return solver.major()")
    queue = make(preload=["solver"], max_tasks_per_child=1)
    queue.ready().result()
    install(project, "solver", "22")
    time.sleep(0.03)  # A process's age is known to a hundredth of a second.
    queue.submit(abs, 1).result()
    pipe = project.load()
    pipe.make(executor=queue)
    assert pipe.read("top") == 22


@pytest.mark.parametrize(
    ("requirement", "counts"),
    [
        ("linalg; extra=='fast'", False),
        ("linalg; 'fast' == extra", False),
        ("linalg; python_version < '3'", False),
        ("linalg; python_version >= '3' or extra == 'fast'", True),
        ("middle", False),
        ("middle[fast]>=1", True),
        ("linalg>dev", True),
    ],
)
def test_a_requirement_counts_if_it_applies_here(project, requirement, counts):
    install(project, "solver", "1", f"Requires-Dist: {requirement}")
    install(project, "middle", "1", "Requires-Dist: linalg; extra == 'fast'")
    install(project, "linalg", "1", "Requires-Dist: solver")
    project.write(flow="import solver\n@pipe.target\ndef top(): return solver.major()")
    build(project.load())
    install(project, "linalg", "22", "Requires-Dist: solver")
    assert list(project.load().outdated()) == ["top"] * counts


def test_a_package_upgraded_under_the_caller_is_refused_inline(project):
    install(project, "solver", "1")
    project.write(flow="import solver\n@pipe.target\ndef top(): return solver.major()")
    pipe = project.load()
    build(pipe)
    install(project, "solver", "22")
    with pytest.raises(BuildFailed, match="imported package `solver` before"):
        build(pipe)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "culprit"),
    [
        (
            "import importlib\ndef result(): return importlib.import_module('walk').step()",
            "import_",
        ),
        ("def result(): return __import__('walk').step()", "__import__"),
        ("import sys, walk\ndef result(): return sys.modules[walk.__name__].step()", "sys.modules"),
        ("from walk import step\ndef result(): return eval('step()')", "eval"),
        ("from walk import step\ndef result(): return globals()['step']()", "globals"),
    ],
)
def test_code_found_at_run_time_reruns_and_says_why(project, source, culprit, caplog):
    project.write(walk="def step(): return 1", flow=source + TARGET)
    build(project.load())
    assert "helper `result` uses" in caplog.text
    assert culprit in project.load().outdated()["answer"]
    project.edit("walk", "1", "2")
    pipe = project.load_as_script()
    pipe.make(max_workers=1)
    assert pipe.read("answer") == 2


def test_a_class_that_only_a_pickle_file_names_is_never_stale(project):
    project.write(
        walk="class Model:\n    def predict(self): return 1",
        flow="""
            import pathlib, pickle, walk
            @pipe.target(file=True)
            def saved():
                pathlib.Path("model").write_bytes(pickle.dumps(walk.Model()))
                return pathlib.Path("model")
            @pipe.target
            def model(saved): return pickle.loads(saved.read_bytes())
            @pipe.target
            def score(model): return model.predict()""",
    )
    build(project.load())
    assert build(project.load()) == []
    project.edit("walk", "1", "2")
    pipe = project.load()
    assert (build(pipe), pipe.read("score")) == (["saved", "model", "score"], 2)


@pytest.mark.parametrize("annotation", ['"list[parts.Part]"', 'list["parts.Part"]'])
def test_a_class_that_only_a_quoted_annotation_names_is_reached(project, annotation):
    project.write(
        parts="import dataclasses\n@dataclasses.dataclass\nclass Part:\n    k: int = 1\nSPARE = 7",
        walk=f"""
            import dataclasses, parts, pydantic
            @dataclasses.dataclass
            class Whole:
                held: {annotation}
            def result():
                whole = pydantic.TypeAdapter(Whole).validate_python(dict(held=[dict()]))
                return whole.held[0].k""",
        flow="from walk import result" + TARGET,
    )
    build(project.load())
    project.edit("parts", "7", "8")
    assert project.load().outdated() == {}
    project.edit("parts", "1", "2")
    pipe = project.load()
    assert (build(pipe), pipe.read("answer")) == (["answer"], 2)


def test_a_scripts_quoted_annotations_need_not_resolve_in_a_worker(project, queue):
    project.write(
        parts="class Part: pass",
        flow="import parts\nclass A:\n    held: 'parts.Part' = 1\ndef result(): return A.held"
        + TARGET,
    )
    pipe = project.load_as_script()
    assert (pipe.make(executor=queue).built, pipe.read("answer")) == (["answer"], 1)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the type statement")
def test_a_scripts_type_alias_reaches_a_worker(project, queue):
    project.write(
        flow="type Row = list[int]\ndef result() -> Row: return str(Row.__value__)" + TARGET
    )
    pipe = project.load_as_script()
    pipe.make(executor=queue)
    assert (pipe.read("answer"), project.load().outdated()) == ("list[int]", {})


def test_a_function_put_into_a_library_is_reached(project, monkeypatch):
    monkeypatch.setattr("colorsys.rgb_to_hls", None)  # To have it put back afterwards.
    source = "import colorsys\ncolorsys.rgb_to_hls = lambda: 1\n"
    project.write(flow=source + "def result(): return colorsys.rgb_to_hls()" + TARGET)
    build(project.load())
    project.edit("flow", "lambda: 1", "lambda: 2")
    pipe = project.load()
    assert (build(pipe), pipe.read("answer")) == (["answer"], 2)


@pytest.mark.slow
def test_tensors_count_by_their_contents(project):
    pytest.importorskip("torch")
    project.write(
        flow="import torch\nT = torch.tensor([5, 10])\ndef result(): return int(T[1])" + TARGET
    )
    first = project.load()  # Kept, so that the next tensor lies at another address.
    build(first)
    assert project.load().outdated() == {}
    project.edit("flow", "10", "20")
    pipe = project.load()
    assert (build(pipe), pipe.read("answer")) == (["answer"], 20)


@pytest.mark.slow
def test_an_object_that_cannot_be_examined_is_named(project):
    project.write(flow="NUMBERS = (n for n in [5])\ndef result(): return next(NUMBERS)" + TARGET)
    pipe = project.load()
    pipe.make(max_workers=1)
    assert pipe.read("answer") == 5
    assert "value `NUMBERS` cannot be examined" in pipe.outdated()["answer"]
    with pytest.raises(BuildFailed, match="value `NUMBERS` cannot be sent"):
        project.load_as_script().make(max_workers=1)


@pytest.mark.slow
def test_an_equal_value_reruns_nothing_below(project):
    project.write(
        flow="""
            import numpy as np, pandas as pd
            def before():
                row = ['a', 1.5]
                frame = pd.DataFrame({'x': [1, 2], 'y': [3, 4]})
                return [row, row], {8, 0, 'b', 'c'}, np.eye(2)[::-1], frame
            def after():
                frame = pd.DataFrame({'x': [1, 2]})
                frame['y'] = [3, 4]
                flipped = np.asfortranarray([[0., 1.], [1., 0.]])
                return [['a', 1.5], ['a', 3 / 2]], {'c', 'b', 0, 8}, flipped, frame
            @pipe.target
            def data(): return before()
            @pipe.target
            def size(data): return len(data)"""
    )
    build(project.load())
    project.edit("flow", "return before()", "return after()")
    assert build(project.load()) == ["data"]


def test_values_that_only_compare_equal_are_told_apart(project):
    for value in ["1", "1.0", "True", "0.0", "-0.0", "[1]", "(1,)", "{1: 1, 2: 2}", "{2: 2, 1: 1}"]:
        project.write(
            flow=f"@pipe.target\ndef a(): return {value}\n@pipe.target\ndef b(a): return repr(a)"
        )
        pipe = project.load()
        assert (build(pipe), pipe.read("b")) == (["a", "b"], value)


@pytest.mark.slow
@pytest.mark.parametrize("cue", ["changed", "never"])
def test_a_target_depends_on_the_methods_of_its_inputs(project, cue):
    project.write(
        flow=f"""
            class Model:
                def predict(self): return 1 + 0
            @pipe.target(cue={cue!r})
            def model(): return Model()
            @pipe.target
            def score(model): return model.predict()"""
    )
    project.run()
    project.edit("flow", "1 + 0", "2 + 0")
    assert project.run()[1]["score"] == "2"
    pipe = project.load()
    assert pipe.outdated() == {}
    assert type(pipe.read("model")) is sys.modules["flow"].Model


@pytest.mark.slow
def test_a_class_made_in_a_function_keeps_its_identity_across_interpreters(project):
    project.write(
        flow="""
            import enum
            def define():
                class Colour(enum.Enum):
                    RED = 1
                @pipe.target
                def colour(): return Colour.RED
                @pipe.target
                def is_red(colour): return colour is Colour.RED, "first"
            define()"""
    )
    project.run()
    project.edit("flow", "first", "again")
    built, values = project.run()
    assert (built, values["is_red"]) == (["is_red"], "(True, 'again')")


@pytest.mark.parametrize(
    ("old", "new", "label"), [("+ 1", "+ 2", "helper `walk.step`"), ("10", "11", "value `walk.N`")]
)
def test_an_edit_that_was_not_reloaded_is_refused(project, old, new, label):
    project.write(
        walk="N = 10\ndef step(): return N + 1\ndef spare(): return 7",
        flow="import walk\n@pipe.target\ndef answer(): return walk.step()",
    )
    pipe = project.load()
    build(pipe)
    project.edit("walk", "7", "8")
    assert build(pipe) == []
    project.edit("walk", old, new)
    with pytest.warns(OutdatedWarning, match=label):
        pipe.read("answer")
    with pytest.raises(BuildFailed, match=f"{label} changed in .*reload"):
        build(pipe)
    importlib.reload(sys.modules["walk"])
    assert (build(pipe), pipe.read("answer")) == (["answer"], 12)


def test_a_function_held_over_from_before_a_reload_is_refused(project):
    project.write(walk="def result(): return 1", flow="from walk import result" + TARGET)
    pipe = project.load()
    build(pipe)
    project.edit("walk", "1", "2")
    importlib.reload(sys.modules["walk"])
    with pytest.raises(BuildFailed, match=r"helper `walk\.result` changed"):
        build(pipe)


def test_a_module_that_only_a_target_imports_needs_no_reload(project):
    project.write(walk="N = 1", flow="def result():\n    from walk import N\n    return N" + TARGET)
    pipe = project.load()
    build(pipe)
    project.edit("walk", "1", "2")
    assert (build(pipe), pipe.read("answer")) == (["answer"], 2)


@pytest.mark.slow
def test_stale_bytecode_is_refused_and_left_alone(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")
    project.write(walk="N = 1", flow="from walk import N\ndef result(): return N" + TARGET)
    project.python("-c", "import walk")
    (cached,) = project.folder.glob("__pycache__/walk.*")
    before = cached.read_bytes()
    assert project.run()[1] == {"answer": "1"}
    project.edit("walk", "1", "2")
    assert "save the file again" in project.python("flow.py", status=1)[1]
    assert cached.read_bytes() == before
    (project.folder / "walk.py").touch()
    assert project.run()[1] == {"answer": "2"}


@pytest.mark.slow
def test_an_edit_right_after_a_build_is_not_hidden_by_bytecode(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")
    project.write(flow="from walk import N\ndef result(): return N" + TARGET)
    for number in "123":
        (project.folder / "walk.py").write_text(f"N = {number}")
        assert project.run()[1] == {"answer": number}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_lazy_import_is_followed(project):
    project.write(late="N = 1", flow="lazy import late\npipe.target(name='a')(lambda: late.N)")
    assert project.run() == [["a"], {"a": "1"}] and project.load().outdated() == {}
    project.edit("late", "1", "2")
    assert project.run() == [["a"], {"a": "2"}]
