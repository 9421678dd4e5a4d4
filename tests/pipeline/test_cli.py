"""`callq make`, `outdated`, `graph` and `prune`, run as a user runs them."""

import os
import pty
import re
import termios
from contextlib import suppress
from pathlib import Path

import pytest
from pipeline.workspace import build

from callq.pipeline import DefinitionError
from callq.pipeline.loading import load

FLOW = """
import walk
@pipe.target
def n(): return [1, 2, 3]
@pipe.target(map="n")
def steps(n): return walk.step(n)
@pipe.target
def total(steps): return sum(steps)
"""


def test_make_outdated_graph_and_prune(project):
    project.write(flow=FLOW, walk="def step(n): return 6 // (n + 1)")
    output, _ = project.callq("make", "flow.py", "--workers", "1", "steps", "--backend", "thread")
    assert output.splitlines() == [
        "running n",
        "built   n",
        "running steps (3 branches)",
        "built   steps (3 branches)",
        "2 built, 0 skipped, 0 failed",
    ]
    project.edit("walk", "n + 1", "n - 1")
    assert project.callq("outdated", "flow.py")[0].splitlines() == [
        "steps: helper `walk.step` changed",
        "total: it has never been built",
    ]
    output, errors = project.callq("make", "flow.py", "--workers", "1", status=1)
    assert "blocked total" in output
    assert "failed for n=1" in errors and "walk.py" in errors and "ZeroDivisionError" in errors
    project.edit("flow", "import walk", "import walk; print('loading')")
    assert project.callq("graph", "flow.py")[0].split("\n    ")[:6] == [
        "flowchart LR",
        'n["n"]:::current',
        'steps[["steps"]]:::failed',
        'total["total"]:::outdated',
        "n --> steps",
        "steps --> total",
    ]
    project.edit("walk", "n - 1", "n + 5")
    project.callq("make", "flow.py", "--workers", "0")
    assert "values removed: 4 " in project.callq("prune", "flow.py")[0]


def test_a_terminal_gets_a_progress_bar(project):
    project.write(flow=FLOW, walk="def step(n): return n")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    process = project.start("-m", "callq", "make", "flow.py", "--workers", "0", stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    process.communicate(timeout=60)
    assert b"4/5" in shown


@pytest.mark.slow
@pytest.mark.parametrize("name", ["my flow.py", "v1.2.py", "pipeline.py"])
def test_any_file_name_and_encoding_works_even_if_it_builds_on_import(project, name):
    source = "import callq\npipe = callq.Pipeline()\n@pipe.target\ndef a(): return 1\n"
    source += "pipe.make(max_workers=1)\n" * (name == "pipeline.py")
    Path("sub").mkdir()
    Path("sub", name).write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert project.callq("make", f"sub/{name}", "--workers", "1")[0].endswith(" 0 failed\n")
    assert Path("sub/.callq/format").read_text() == "3\n"


def test_a_file_is_the_same_by_way_of_another_folder(project):
    project.write(flow="@pipe.target\ndef here(): return __file__")
    build(project.load())
    Path("sub").mkdir()
    assert project.callq("outdated", "sub/../flow.py")[0] == ""


@pytest.mark.slow
def test_mistakes_are_explained_without_a_traceback(project):
    project.write(flow=FLOW, walk="")
    _, errors = project.callq("make", "flow.py", "totl", status=1)
    assert errors == "callq: there is no target `totl` (did you mean `total`?)\n"
    _, errors = project.callq("make", "flow.py", "--backend", "pigeon", status=1)
    assert errors.startswith("callq: unknown backend 'pigeon'")
    assert "whole number" in project.callq("make", "flow.py", "--workers", "-1", status=2)[1]


def test_choosing_the_pipeline_in_a_file(project, monkeypatch):
    monkeypatch.setattr("sys.argv", ["callq"])
    project.write(flow="alias = pipe\nother = callq.Pipeline('other')", empty="", broken="1 / 0")
    assert load("flow.py:other").store.name == "other"
    for location, complaint in [
        ("flow.py", "choose flow.py:alias or flow.py:other"),
        ("empty.py", "defines no callq.Pipeline"),
        ("broken.py", r"(?s)line 1.*ZeroDivisionError"),
        ("absent.py", "no file absent.py"),
    ]:
        project.forget()
        with pytest.raises(DefinitionError, match=complaint):
            load(location)


def test_names_stay_text_in_a_graph(pipe):
    pipe.target(name='end"] --> <b>\n')(lambda: 0)
    pipe.target(name="end")(lambda: 0)
    assert '_0["end#34;#93; --#62; #60;b#62;#10;"]' in pipe.graph()
    assert '_1["end"]' in pipe.graph()


@pytest.mark.slow
def test_read_log_and_force_with_the_default_file(project):
    project.write(
        pipeline="""
            import callq, os, pathlib, warnings
            pipe = callq.Pipeline()
            @pipe.target
            def data(): return pathlib.Path("data").read_text() + os.getenv("SITE", "")
            @pipe.target(map={"n": [1, 0]})
            def fit(data, n):
                warnings.warn("careful")
                return len(data) / n"""
    )
    Path("data").write_text("text")
    assert project.callq("make", "data", "--workers", "1")[0].endswith(
        "1 built, 0 skipped, 0 failed\n"
    )
    assert "built   data" in project.callq("make", "--force", "data", "--workers", "0")[0]
    assert (
        project.callq("read", "data")
        == project.callq("read", "pipeline.py", "data")
        == ("text\n", "")
    )
    assert "ran because it was forced" in project.callq("log", "data")[0]
    Path("data").write_text("other")
    assert project.callq("read", "data")[1].endswith("is outdated: file `data` changed\n")
    project.callq("make", "--workers", "1", status=1)
    log = re.sub(r"at \d{4}-\d\d-\d\d [\d:]{8} after [\d.]+ s", "*", project.callq("log")[0])
    assert log.splitlines()[:10] == [
        "data: success *",
        "  ran because file `data` changed",
        "  read data",
        "  read $SITE",
        "fit (n=1): success *",
        "  ran because it has never been built",
        "  warning: careful",
        "fit (n=0): error *",
        "  ran because it has never been built",
        "  warning: careful",
    ]
    assert log.endswith("  ZeroDivisionError: division by zero\n")
    assert "name the one target" in project.callq("read", status=1)[1]
    assert "has no value" in project.callq("read", "fit", status=1)[1]


@pytest.mark.slow
def test_status_has_a_line_for_each_target(project):
    project.write(
        flow=FLOW + "pipe.target(name='bad')(lambda: 1 / 0)", walk="def step(n): return n"
    )
    assert project.callq("status", "flow.py", "total")[0] == "total  outdated  -  -  -  -\n"
    build(project.load(), keep_going=True)
    project.edit("flow", "sum(", "max(")
    lines = project.callq("status", "flow.py")[0].splitlines()
    assert [re.sub(r"[\d.]+ (B|m?s)\b", "*", " ".join(line.split())) for line in lines] == [
        "n current 1 branch * * * ago",
        "bad failed - - - -",
        "steps current 3 branches * * * ago",
        "total outdated 1 branch * * * ago",
    ]


@pytest.mark.slow
def test_log_summarises_many_branches_unless_asked_for_all(project):
    project.write(flow="pipe.target(name='a', map={'n': range(200)})(lambda n: 1 / (n % 20))")
    build(project.load(), keep_going=True)
    lines = project.callq("log", "flow.py")[0].splitlines()
    assert lines[0].startswith("a: 200 branches (190 success; 10 error), at ")
    assert lines[1:3] == [
        "  ran because it has never been built (200 of them)",
        "  ZeroDivisionError: division by zero (10 of them)",
    ]
    assert lines[3].startswith("a (n=0): error") and len(lines) < 40
    assert project.callq("log", "flow.py", "--all")[0].count("a (n=") == 200


@pytest.mark.slow
def test_status_shows_the_figures_of_the_value_that_is_current(project):
    project.write(flow="pipe.target(name='a')(lambda: bytes(2000))")
    for edit in ("2000", "9000"), ("9000", "2000"):
        build(project.load())
        project.edit("flow", *edit)
    assert project.callq("status", "flow.py")[0].startswith("a  current  1 branch  2.0 kB")


def test_a_dry_run_of_prune_only_counts(project):
    for number in (1, 2):
        project.write(flow=f"pipe.target(name='a')(lambda: {number})")
        build(project.load())
    before = project.snapshot()
    assert project.callq("prune", "--dry-run", "flow.py")[0] == "values to remove: 1 (5 bytes)\n"
    assert project.snapshot() == before
    assert project.callq("prune", "flow.py")[0] == "values removed: 1 (5 bytes)\n"
