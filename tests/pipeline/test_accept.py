"""`accept` keeps values through an edit of code, and through nothing else."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
from pipeline.workspace import build
from support import wait_until

from callq.pipeline import DefinitionError, NotBuilt
from callq.pipeline.code.environment import OF_THE_LOCALE

FLOW = """
import os, pathlib, signal, sys
pipe = callq.Pipeline(seed=1)
def helper(x): return x * 2
@pipe.target
def base(): return int(pathlib.Path("base").read_text())
@pipe.target(map={"n": [1, 2]}, ignore="stop")
def fit(base, n):
    if n == 2 and os.path.exists("stop"): signal.raise_signal(signal.SIGINT)
    return helper(base + n) + len(pathlib.Path("data").read_text() + os.getenv("SITE", ""))
@pipe.target
def total(fit): return sum(fit), sys.argv[1:]
"""


@pytest.fixture
def renamed(project, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["flow.py"])
    monkeypatch.setenv("TZ", "UTC")
    project.write(flow=FLOW)
    Path("base").write_text("10")
    Path("data").write_text("")
    build(project.load())
    project.edit("flow", "helper", "double")
    return project


def test_a_renamed_helper_reruns_nothing_until_the_next_edit(renamed):
    pipe = renamed.load()
    assert list(pipe.outdated()) == ["fit", "total"]
    assert (pipe.accept("fit"), pipe.outdated(), pipe.accept()) == (["fit"], {}, [])
    pipe.prune()
    assert (build(pipe), pipe.read("fit")) == ([], [22, 24])
    assert pipe.log("fit").count("  accepted at ") == 2 and "accepted" not in pipe.log("total")
    assert ", accepted\n" in pipe.log("fit")
    renamed.edit("flow", "x * 2", "x * 3")
    pipe = renamed.load()
    assert pipe.outdated("fit") == {"fit": "helper `double` changed"}
    assert (build(pipe), pipe.read("fit")) == (["fit", "total"], [33, 36])
    assert "accepted" not in pipe.log()


CHANGES = {
    "upstream": lambda project, patch: Path("base").write_text("20"),
    "file": lambda project, patch: Path("data").write_text("abc"),
    "variable": lambda project, patch: patch.setenv("SITE", "north"),
    "variable of compiled code": lambda project, patch: patch.setenv("TZ", "GMT"),
    "seed": lambda project, patch: project.edit("flow", "seed=1", "seed=2"),
    "ignore": lambda project, patch: project.edit("flow", ', ignore="stop"', ""),
    "branch": lambda project, patch: project.edit("flow", "[1, 2]", "[1, 3]"),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before", "before, and built upstream", "after"])
def test_a_changed_input_still_reruns(renamed, monkeypatch, change, when):
    if when == "after":
        renamed.load().accept("fit")
    CHANGES[change](renamed, monkeypatch)
    if "built" in when:
        build(renamed.load(), "base")
    if when != "after":
        renamed.load().accept()
    assert "fit" in (pipe := renamed.load()).outdated() and "fit" in build(pipe)


def test_it_covers_neither_the_command_line_nor_targets_that_were_not_named(renamed):
    renamed.edit("flow", "sum(fit)", "max(fit)")
    (pipe := renamed.load()).accept("fit")
    assert pipe.outdated() == {"total": "its code changed"}
    sys.argv.append("--fast")
    assert (pipe.accept("total"), build(pipe)) == ([], ["total"])


def test_a_rerun_that_was_stopped_can_still_be_accepted(renamed):
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        build(renamed.load())
    assert (pipe := renamed.load()).accept() == ["fit"]
    assert (pipe.outdated(), build(pipe), pipe.read("fit")) == ({}, [], [22, 24])


@pytest.mark.parametrize("edit", [("[1, 2]", "[1]"), ("x * 2", "x * 2 // (x != 12)")])
def test_a_branch_that_missed_an_earlier_edit_is_not_accepted(renamed, edit):
    renamed.edit("flow", *edit)
    renamed.edit("flow", "base + n)", "base + n) + 100")
    build(renamed.load(), keep_going=True)
    renamed.edit("flow", *reversed(edit))
    renamed.edit("flow", "double", "twice")
    (pipe := renamed.load()).accept()
    assert (build(pipe), pipe.read("fit")) == (["fit", "total"], [122, 124])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("crash", ""),
        ("crash", "on_error='skip'"),
        ("crash", "file=True"),
        ("timeout", "timeout=2"),
        ("SIGINT", ""),
        ("SIGKILL", ""),
    ],
)
def test_a_branch_that_missed_an_edit_reruns_however_it_ended(project, ending, options):
    project.write(
        flow=f"""
            import os, pathlib, time
            def helper(n): return n + 0
            @pipe.target(map={{"n": [1, 2]}}, ignore=["stop", "crash"], {options})
            def fit(n):
                while n == 2 and os.path.exists("stop"):
                    os._exit(3) if os.path.exists("crash") else time.sleep(0.01)
                (path := pathlib.Path(f"{{n}}.txt")).write_text(str(helper(n)))
                return {"path" if "file" in options else "helper(n)"}"""
    )
    project.run()
    project.edit("flow", "n + 0", "n + 1")  # The first branch gets the value that the second had.
    Path("stop").touch()
    with project.start("flow.py") as process:
        try:
            wait_until(lambda: (project.store / "journal").read_text().count('"result"') == 3)
            if ending.startswith("SIG"):
                process.send_signal(signal.Signals[ending])
            elif ending == "crash":
                Path("crash").touch()
            process.wait(timeout=60)
        finally:
            Path("stop").unlink()
    project.edit("flow", "helper", "renamed")
    pipe = project.load()
    assert (pipe.accept(), list(pipe.outdated()), build(pipe)) == (["fit"], ["fit"], ["fit"])
    values = pipe.read("fit")
    assert [x if isinstance(x, int) else int(x.read_text()) for x in values] == [2, 3]


def test_a_target_that_was_never_whole_is_accepted_after_a_slip(project):
    project.write(flow="pipe.target(name='a', map={'n': [0, 1]})(lambda n: 6 // n)")
    build(project.load(), keep_going=True)
    project.edit("flow", "6 //", "six //")
    build(project.load(), keep_going=True)
    project.edit("flow", "six //", "+6 // +")
    assert project.load().accept() == ["a"]


@pytest.mark.parametrize("slip", ["x * two", "x * 2 // (x != 12)"])
def test_a_slip_that_failed_a_build_does_not_cost_the_values(renamed, slip):
    renamed.edit("flow", "x * 2", slip)
    assert renamed.load().make(max_workers=0, keep_going=True).failed == ["fit"]
    renamed.edit("flow", slip, "2 * x")
    assert (pipe := renamed.load()).accept() == ["fit"]
    assert (pipe.outdated(), build(pipe), pipe.read("fit")) == ({}, [], [22, 24])


@pytest.mark.parametrize("options", ["", "map='fits'"])
def test_a_renamed_class_stops_only_the_values_that_hold_it(project, options):
    project.write(
        flow=f"""
            class Fit: size = 1
            pipe.target(name="fits")(lambda: [Fit()])
            pipe.target(name="below", {options})(lambda fits: 0)
            pipe.target(name="size")(lambda: Fit.size)"""
    )
    build(project.load())
    project.edit("flow", "Fit", "Model")
    assert (pipe := project.load()).accept() == ["size"]
    assert pipe.log("below") == "below: the value of `fits` uses `Fit`, which is gone"
    assert build(pipe) == ["fits", "below"]


@pytest.mark.slow
def test_a_class_that_was_unpickled_and_a_queues_function_are_code(project):
    project.write(
        flow="""
            import os, pickle
            pipe = callq.Pipeline(queues={"gpu": lambda: callq.TaskQueue(1, env={"DEVICE": "0"})})
            pipe.target(name="loaded")(lambda: pickle.loads(b"cmodels\\nModel\\n.").size)
            pipe.target(name="device", on="gpu")(lambda: [*map(os.getenv, ["DEVICE", "MODE"])])""",
        models="class Model: size = 1",
    )
    build(project.load())
    project.edit("models", "size = 1", "size, other = 1, 2")
    project.edit("flow", "TaskQueue(1", "TaskQueue(2")
    assert ((pipe := project.load()).accept(), pipe.outdated()) == (["loaded", "device"], {})
    project.edit("flow", '"0"}', '"0", "MODE": "fast"}')
    assert ((pipe := project.load()).accept(), build(pipe)) == ([], ["device"])


@pytest.fixture
def configured(project, monkeypatch):
    monkeypatch.setenv("SCALE", "1")
    project.write(
        flow="""
            import config, os
            RATE, SCALE = config.SETTINGS["rate"], int(os.environ["SCALE"])
            def helper(): return RATE * SCALE
            pipe.target(name="fit")(lambda: helper())""",
        config="import json, pathlib\nSETTINGS = json.loads(pathlib.Path('settings').read_text())",
    )
    Path("settings").write_text('{"rate": 2}')
    project.callq("make", "flow.py", "--workers", "1")
    return project


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "scale", "cause"), [(6, 1, "`settings`"), (2, 3, "`SCALE`")])
def test_what_an_import_read_is_not_code(configured, monkeypatch, rate, scale, cause):
    configured.load().prune()
    Path("settings").write_text(f'{{"rate": {rate}}}')
    monkeypatch.setenv("SCALE", str(scale))
    output, errors = configured.callq("accept", "flow.py")
    assert output == "accepted: nothing\n" and f"{cause} changed, and an import read it" in errors
    assert configured.run() == [["fit"], {"fit": "6"}]


@pytest.mark.slow
def test_a_change_that_a_build_found_harmless_does_not_prevent_it(configured):
    Path("settings").write_text('{"rate": 2, "title": "new"}')
    assert configured.run()[0] == []
    configured.edit("flow", "helper", "renamed")
    assert ((pipe := configured.load()).accept(), pipe.outdated()) == (["fit"], {})


@pytest.mark.slow
def test_an_input_that_changed_no_global_of_the_targets_does_not_prevent_it(configured):
    Path("settings").write_text('{"rate": 2, "title": "new"}')
    configured.edit("flow", "helper", "renamed")
    configured.edit("flow", "RATE", "SPEED")
    assert ((pipe := configured.load()).accept(), pipe.outdated()) == (["fit"], {})


@pytest.mark.slow
def test_a_constant_is_code_while_what_imports_read_is_the_same(configured):
    configured.edit("flow", 'config.SETTINGS["rate"]', "5")
    assert configured.callq("accept", "flow.py")[0] == "accepted: fit\n"
    assert configured.run() == [[], {"fit": "2"}]


@pytest.mark.slow
@pytest.mark.parametrize("listing", ["os.listdir('data')", "pathlib.Path('data').glob('*')"])
def test_a_folder_that_an_import_listed_is_not_code(project, listing):
    project.write(
        flow=f"""
            import os, pathlib
            FILES = sorted({listing})
            pipe.target(name="count")(lambda: len(FILES))"""
    )
    Path("data").mkdir()
    project.callq("make", "flow.py", "--workers", "1")
    Path("data", "new").touch()
    assert project.callq("accept", "flow.py")[0] == "accepted: nothing\n"
    assert project.run() == [["count"], {"count": "1"}]


@pytest.mark.slow
@pytest.mark.parametrize("edit", [('"fast"', '"exact"'), ('on="a"', 'on="b"')])
def test_a_value_in_a_queues_env_is_not_code(project, edit):
    project.write(
        flow="""
            import os
            def a(): return callq.TaskQueue(1, env={"MODE": "fast"})
            def b(): return callq.TaskQueue(1, env={"MODE": "exact"})
            pipe = callq.Pipeline(queues={"a": a, "b": b})
            pipe.target(name="fit", on="a")(lambda: os.environ["MODE"])"""
    )
    build(project.load())
    project.edit("flow", *edit)
    assert ((pipe := project.load()).accept(), build(pipe)) == ([], ["fit"])
    assert pipe.read("fit") == "exact"


def test_what_has_no_value_cannot_be_accepted(pipe):
    pipe.target(name="a")(lambda: 1 / 0)
    with pytest.raises(DefinitionError, match="no target `b`"):
        pipe.accept("b")
    assert pipe.accept() == [] and not pipe.store.exists()
    for _ in range(2):
        with pytest.raises(NotBuilt, match="no value to accept"):
            pipe.accept("a")
        build(pipe, keep_going=True)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the stores are of Python 3.11")
@pytest.mark.parametrize(
    ("version", "edit", "name"),
    [(2, ("random.randrange(1000))", "7)"), "points"), (3, ("scale(", "grow("), "scaled")],
)
def test_results_of_an_earlier_callq_are_accepted(project, monkeypatch, version, edit, name):
    shutil.copytree(Path(__file__).with_name(f"format_{version}"), ".", dirs_exist_ok=True)
    for each in ("TZ", *OF_THE_LOCALE):
        monkeypatch.delenv(each, raising=False)
    project.edit("flow", *edit)
    assert name in (pipe := project.load()).outdated(name)
    assert (pipe.accept(name), pipe.outdated(name), build(pipe, name)) == ([name], {}, [])


@pytest.mark.slow
def test_a_worker_that_imports_a_call_of_it_says_so_and_does_not_wait(renamed):
    renamed.edit("flow", "sys.argv[1:]", "0\nif 'CALLQ_WORKER' in os.environ: pipe.accept()")
    errors = renamed.callq("make", "flow.py", "--workers", "1", status=1)[1]
    assert "`accept` was called from within its own build" in errors


def test_the_command_names_a_target_below_whose_own_code_changed(renamed):
    renamed.edit(
        "flow", "sum(fit), sys.argv[1:]", "max(fit)\npipe.target(name='x')(lambda typo: 0)"
    )
    errors = renamed.callq("accept", "flow.py", "fit")[1]
    assert "`total` is still outdated: its code changed" in errors and "`fit` is" not in errors


def test_the_command_says_what_is_still_outdated(renamed):
    Path("base").write_text("20")
    output, errors = renamed.callq("accept", "flow.py", "fit")
    assert output == "accepted: fit\n" and "`base` is still outdated: file `base` changed" in errors
