"""Reading a store without its code."""

import os
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from pipeline.workspace import build
from support import unavailable, wait_until

from callq.pipeline import NotBuilt, PipelineError, Results, StoreError, values

FLOW = """
import os, pathlib, time
import models
open("imported", "w").close()
class Local: pass
@pipe.target(map={"n": [1, 2, 3]})
def fit(n):
    time.sleep(0.01)
    return bytes([n]) * 1000
@pipe.target(file=True)
def note(): return pathlib.Path("models.py")
pipe.target(name="nothing")(lambda: None)
pipe.target(name="empty", map={"n": []})(lambda n: n)
pipe.target(name="model")(lambda: [models.Model()])
pipe.target(name="local")(lambda: Local())
pipe.target(name="broken")(lambda: 1 / 0)
"""


@pytest.fixture
def built(project):
    project.write(flow=FLOW, models="class Model: pass")
    build(project.load(), keep_going=True)
    project.forget()
    os.remove("imported")
    return Results(".callq")


def test_values_and_figures_come_without_the_pipeline(project, built):
    before = project.snapshot()
    assert built.read("fit") == [bytes([n]) * 1000 for n in (1, 2, 3)]
    assert [built.read(x) for x in ("note", "nothing", "empty")] == [Path("models.py"), None, []]
    assert type(built.read("model")[0]) is sys.modules["models"].Model
    fit, *others = built.targets()
    assert (fit.name, fit.branches) == ("fit", 3) and 3000 < fit.bytes < 3200
    assert fit.seconds >= 0.03 and 0 <= (datetime.now(UTC) - fit.built).total_seconds() < 100
    counts = {"note": 1, "nothing": 1, "empty": 0, "model": 1, "local": 1}
    assert {each.name: each.branches for each in others} == counts
    assert project.snapshot() == before and not Path("imported").exists()


def test_what_cannot_be_read_is_named(project, built):
    os.remove("models.py")
    project.forget()
    for name, error, complaint in [
        ("model", PipelineError, r"`models\.Model`, which cannot be imported"),
        ("local", PipelineError, "`Local`, which cannot be imported"),
        ("broken", NotBuilt, "no value of a target `broken`"),
        ("fti", NotBuilt, "did you mean `fit`"),
    ]:
        with pytest.raises(error, match=complaint):
            built.read(name)
    for folder, complaint in [("absent", "no pipeline's store"), (".", r"did you mean .*\.callq")]:
        with pytest.raises(StoreError, match=complaint):
            Results(folder)
    assert not Path("absent").exists() and not Path("imported").exists()
    (project.store / "format").write_text("99\n")
    with pytest.raises(StoreError, match="newer"):
        built.targets()


@pytest.mark.parametrize("folder", [".callq/objects", ".callq"])
def test_a_lack_of_permission_is_named(project, built, folder):
    program = f"""if True:
        import os, callq.pipeline as p
        results = p.Results()
        results.store = results.store.relative_to(os.getcwd())  # Only root can reach this folder.
        os.chmod({folder!r}, 0)
        if os.geteuid() == 0: os.seteuid(65534)
        for action in results.targets, lambda: results.read("fit"):
            try: action()
            except p.StoreError as error: print(error)"""
    os.chmod(".", 0o755)
    try:
        assert project.python("-c", program)[0].count("Permission denied") == 2
    finally:
        os.chmod(folder, 0o755)


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_value_that_is_replaced_and_pruned_during_a_read_is_read_anew(project, monkeypatch, size):
    def load_after_a_build(*arguments):
        monkeypatch.setattr(values, "load", load)
        project.edit("flow", "[n]", "[n + 2]")
        build(pipe := project.load())
        pipe.prune()
        return load(*arguments)

    project.write(flow=f"pipe.target(name='a', map={{'n': [1, 2]}})(lambda n: [n] * {size})")
    build(project.load())
    load = values.load
    monkeypatch.setattr(values, "load", load_after_a_build)
    assert Results().read("a") == [[3] * size, [4] * size]


def test_a_librarys_missing_class_is_named(pipe, monkeypatch):
    from fractions import Fraction

    pipe.target(name="half")(lambda: Fraction(1, 2))
    build(pipe)
    monkeypatch.setitem(sys.modules, "fractions", None)
    with pytest.raises(PipelineError, match=r"`fractions\.Fraction`"):
        Results(pipe.store).read("half")


def test_the_pipelines_own_class_is_found_once_the_reader_has_imported_it(project, built):
    project.load()
    assert type(built.read("local")) is sys.modules["flow"].Local


def test_a_failed_build_and_prune_leave_the_last_good_value_with_its_figures(pipe):
    def define(offset):
        pipe.target(name="a", map={"n": [1, 2]})(lambda n: 6 // (n - offset))
        pipe.target(name="b")(lambda: 6 // (2 - offset))

    define(0)
    build(pipe)
    before = (results := Results(pipe.store)).targets()
    for name in "ab":
        pipe.remove(name)
    define(2)
    build(pipe, keep_going=True)
    pipe.prune()
    assert (results.read("a"), results.read("b"), results.targets()) == ([6, 3], 3, before)


@pytest.mark.slow
def test_a_store_is_read_while_it_is_being_built(project):
    project.write(
        flow="""
            import os, time
            @pipe.target(map={"n": [1, 2]})
            def a(n):
                while n == 2 and os.path.exists("stall"): time.sleep(0.01)
                return n * 10"""
    )
    build(project.load())
    project.edit("flow", "10", "100")
    Path("stall").touch()
    with project.start("flow.py") as process:
        try:
            wait_until(lambda: (project.store / "journal").read_text().count('"result"') == 3)
            assert (results := Results(project.store)).read("a") == [10, 20]
            assert project.load().status() == {"a": "unfinished"}
        finally:
            os.remove("stall")
            process.communicate(timeout=60)
    assert results.read("a") == [100, 200]


@pytest.mark.parametrize(
    ("version", "values"),
    [
        (1, {"sizes": [1, 2], "costly": [10, 20], "source": "number.txt", "blocked": 2}),
        (2, {"label": "1 m", "draws": [10224, 10224], "inverse": 1.0}),
        (3, {"scaled": [n * 9 % 7 for n in range(10)], "total": 27}),
    ],
)
def test_a_store_of_each_format_is_read_as_it_is(project, version, values):
    shutil.copytree(Path(__file__).with_name(f"format_{version}") / "store", project.store)
    before, results = project.snapshot(), Results(project.store)
    assert {name: results.read(name) for name in values} == values
    for each in (each for each in results.targets() if each.name in values):
        del values[each.name]
        assert each.branches == {"costly": 2, "draws": 2, "scaled": 10}.get(each.name, 1)
        assert each.bytes
        assert (each.seconds is None, each.built is None) == (version == 1, version == 1)
    assert not values and project.snapshot() == before


@pytest.mark.slow
def test_the_commands_read_a_read_only_copy(project, built):
    def callq_on_a_read_only_mount(*words):
        script = 'mount -o bind,ro .callq .callq || exit 77; exec "$@"'
        argv = ["unshare", "--mount", "sh", "-c", script, "-", sys.executable, "-m", "callq"]
        done = subprocess.run([*argv, *words], capture_output=True, text=True, timeout=60)
        if done.returncode == 77 or done.stderr.startswith("unshare"):
            unavailable("mounting is not allowed")
        return done.stdout + done.stderr

    if sys.platform != "linux":
        pytest.skip("needs Linux")
    os.remove("flow.py")
    Path("note").touch()  # It must not be taken for a pipeline's file.
    assert callq_on_a_read_only_mount("read", "--store", ".callq", "note") == "models.py\n"
    lines = callq_on_a_read_only_mount("status", "--store", ".callq").splitlines()
    assert len(lines) == 6 and lines[0].split()[:6] == [
        "fit",
        "stored",
        "3",
        "branches",
        "3.1",
        "kB",
    ]


def test_results_are_at_hand_after_import_callq_alone(project, built):
    program = "import callq; print(callq.pipeline.Results('.callq').read('nothing'))"
    assert project.python("-c", program)[0] == "None\n"
