"""Damaged, locked and older stores, and large values."""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from pipeline.workspace import build
from support import wait_until

import callq
from callq.pipeline import NotBuilt, OutdatedWarning, StoreError
from callq.pipeline.code.environment import OF_THE_LOCALE
from callq.pipeline.store.store import ResultStore

POINTS = [1277, 2214]  # As callq 0.1.0 read them from the store in format_1.
SQUARES = """
@pipe.target
def n(): return list(range(4))
@pipe.target(map="n")
def square(n):
    with open("log", "a") as log: print(n, file=log)
    return n * n + 1000
@pipe.target
def total(square): return sum(square)
"""

# Forks a build for each moment, and kills it at that call into the system from the store's code.
KILLER = """
import os, shutil, signal, sys
import callq.pipeline, filelock
from flow import pipe

WRITERS = "journal.py", "objects.py"

def die_at(moment):
    def watch(frame, event, function):
        nonlocal moment
        if event == "c_return" and function.__name__ in ("open", "write", "flush", "replace"):
            while frame and not frame.f_code.co_filename.endswith(WRITERS):
                frame = frame.f_back
            if frame and (moment := moment - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(watch)

def in_child(action):
    if (child := os.fork()) == 0:
        action()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def recover():
    pipe.make(max_workers=0)
    assert pipe.read("total") == 4014 and pipe.outdated() == {}

callq.TaskQueue
for moment in range(0, 40, 2):
    shutil.rmtree(pipe.store, ignore_errors=True)
    print(in_child(lambda: (die_at(moment), pipe.make(max_workers=0))), in_child(recover))
"""


@pytest.mark.slow
def test_a_kill_at_twenty_moments(project):
    project.write(flow=SQUARES, killer=KILLER)
    assert project.python("killer.py")[0].splitlines() == [f"{-signal.SIGKILL} 0"] * 20


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_build_keeps_its_finished_branches(project, stop):
    stall = "    while n == 3 and os.path.exists('stall'): time.sleep(0.01)\n    return n * n"
    project.write(flow="import os, time" + SQUARES.replace("    return n * n", stall))
    Path("stall").touch()
    process = project.start("flow.py")
    journal = project.store / "journal"
    wait_until(lambda: journal.exists() and journal.read_text().count('"result", "square"') == 3)
    wait_until(lambda: "3" in Path("log").read_text())
    process.send_signal(stop)
    process.communicate(timeout=60)
    Path("stall").unlink()
    assert project.run()[1]["total"] == "4014"
    assert Path("log").read_text().split() == ["0", "1", "2", "3", "3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data.replace(b"1", b"0").replace(b"\x03", b"\x04"),
        lambda data: b"\xff\n" * 20,
        None,
    ],
    ids=["truncated", "emptied", "altered", "garbage", "deleted"],
)
def test_damage_to_any_file_is_repaired(project, damage):
    project.write(flow=SQUARES)
    pipe = project.load()
    build(pipe)
    for path, data in project.snapshot().items():
        path.write_bytes(damage(data)) if damage else path.unlink()
        build(pipe)
        assert (pipe.read("square"), pipe.read("total")) == ([1000, 1001, 1004, 1009], 4014)
        assert pipe.outdated() == {}


def test_a_damaged_object_is_named_refused_and_rebuilt_alone(pipe):
    pipe.target(name="a")(lambda: "marker")
    pipe.target(name="b")(lambda a: len(a))
    build(pipe)
    (path,) = (p for p in (pipe.store / "objects").iterdir() if b"marker" in p.read_bytes())
    path.write_bytes(path.read_bytes().replace(b"marker", b"forged"))
    assert "damaged" in pipe.outdated()["a"]
    with pytest.raises(NotBuilt, match="damaged"):
        pipe.read("a")
    assert (build(pipe), pipe.read("a")) == (["a"], "marker")


@pytest.mark.slow
def test_four_builds_at_once_run_each_branch_once(project):
    project.write(flow=SQUARES)
    processes = [project.start("flow.py") for _ in range(4)]
    outputs = [json.loads(process.communicate(timeout=100)[0]) for process in processes]
    assert [values["total"] for _, values in outputs] == ["4014"] * 4
    assert Path("log").read_text().split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize("version", ["4\n", "\ufeff4\r\n"])
def test_a_newer_store_is_refused_untouched(project, version):
    project.write(flow=SQUARES)
    pipe = project.load()
    build(pipe)
    (project.store / "format").write_text(version)
    (project.store / "lock").unlink(missing_ok=True)
    before = project.snapshot()
    for action in (pipe.make, pipe.outdated, pipe.graph, pipe.prune, lambda: pipe.read("n")):
        with pytest.raises(StoreError, match="format 4, which is newer"):
            action()
    assert project.snapshot() == before


def test_a_file_in_place_of_the_store_is_refused(tmp_path):
    (tmp_path / "store").write_text("mine")
    with pytest.raises(StoreError, match="store"):
        callq.Pipeline(tmp_path / "store").make()


def test_the_store_lies_beside_the_file_and_checks_write_nothing(project, monkeypatch):
    project.write(flow=SQUARES)
    monkeypatch.chdir(project.folder.parent)
    pipe = project.load()
    assert pipe.store == project.store
    assert len(pipe.outdated()) == 3 and pipe.prune() == (0, 0)
    assert not project.store.exists()


def test_prune_removes_only_what_is_no_longer_used(project):
    project.write(
        flow=SQUARES + "@pipe.target\ndef gone(): return 'gone'",
        other="import callq\npipe = callq.Pipeline()\n@pipe.target\ndef kept(): return 'kept'",
    )
    build(project.load())
    other = __import__("other").pipe
    build(other)
    project.write(flow=SQUARES.replace("range(4)", "range(3)"))
    pipe = project.load()
    build(pipe)
    notes = project.store / "objects" / "notes.txt"
    notes.touch()
    before = project.snapshot()
    foreseen = pipe.prune(dry_run=True)
    assert project.snapshot() == before
    assert foreseen == pipe.prune() and foreseen.objects == 4  # `gone`, a branch, `n`, `total`.
    assert pipe.outdated() == other.outdated() == {}
    assert notes.exists() and pipe.prune() == (0, 0)


@pytest.mark.parametrize("edit", [("n * 2", "n * 3"), ("[1, 2]", "[3]")])
def test_prune_keeps_what_is_up_to_date_after_an_edit_is_undone(project, edit):
    project.write(
        flow="pipe.target(name='a', map={'n': [1, 2]})(lambda n: n * 2)\n"
        "pipe.target(name='b')(lambda a: sum(a))"
    )
    for each in edit, reversed(edit):
        build(project.load())
        project.edit("flow", *each)
    assert (pipe := project.load()).prune(dry_run=True) == pipe.prune() == (0, 0)
    assert (pipe.outdated(), build(pipe), pipe.read("a"), pipe.read("b")) == ({}, [], [2, 4], 6)


def notebook(**values):
    cells = {"callq": callq}
    exec("pipe = callq.Pipeline()", cells)
    for name, value in values.items():
        exec(f"pipe.target(name={name!r})(lambda: {value})", cells)
    return cells["pipe"]


def test_prune_in_one_notebook_leaves_anothers_results(project):
    for fit in (1, 2):
        build(notebook(fit=fit))
        build(notebook(plot=10 * fit))
    assert notebook(plot=20).prune().objects == 1
    assert [build(notebook(fit=fit)) for fit in (1, 2)] == [[], []]


def test_prune_leaves_the_results_of_any_other_pipeline(project):
    top = "import callq\npipe = callq.Pipeline()\n"
    project.write(
        flow="pipe.target(name='a')(lambda: 1)\n"
        "second = callq.Pipeline()\nsecond.target(name='b')(lambda: 2)",
        moved=top + "pipe.target(name='c')(lambda: 3)",
    )
    pipe = project.load()
    others = [sys.modules["flow"].second, __import__("moved").pipe, notebook(d=4)]
    assert [build(each) for each in (pipe, *others)] == [["a"], ["b"], ["c"], ["d"]]
    Path("moved.py").rename("moved.txt")
    assert pipe.prune() == others[-1].prune() == (0, 0)


def test_a_stored_value_is_read_whichever_file_built_it(project):
    project.write(
        flow="pipe.target(name='a')(lambda: 1)\npipe.target(name='b', map={'n': [2]})(lambda n: n)"
    )
    build(project.load())
    stub = notebook(a="1 / 0")
    stub.target(name="b", map={"n": [0]})(lambda n: 1 / n)
    with pytest.warns(OutdatedWarning, match="its value is from flow.py"):
        assert (stub.read("a"), stub.read("b")) == (1, [2])
    build(stub, keep_going=True)
    with pytest.warns(OutdatedWarning):
        assert (stub.read("a"), stub.read("b")) == (1, [2])


@pytest.fixture(params=["code", "data", "branches"])
def version(request, project):
    """Gives the pipeline as it was at one of many builds, which differ in that one way."""

    def at(number):
        factor, size, start = (number * (request.param == x) for x in ("code", "data", "branches"))
        Path("data").write_text("x" * size)
        pipe = callq.Pipeline(project.store)
        branches = {"n": range(10 * start, 10 * start + 10)}
        pipe.target(name="a", map=branches)(lambda n: n + factor + len(Path("data").read_text()))
        return pipe

    return at


@pytest.mark.slow
def test_earlier_results_leave_the_journal_but_are_reused_until_prune(project, version):
    for number in range(30):
        assert build(version(number)) == ["a"]
        assert len((project.store / "journal").read_text().splitlines()) < 160
    assert notebook().prune() == (0, 0)
    assert [build(version(number)) for number in (0, 15, 29)] == [[], [], []]
    assert version(29).prune().objects
    assert [build(version(number)) for number in (29, 0)] == [[], ["a"]]


@pytest.mark.slow
def test_archived_versions_of_the_data_are_found_without_reading_each(project, pipe, monkeypatch):
    def build_with(choice, number):
        Path("choice").write_text(choice)
        Path(choice).write_text(str(number))
        return build(pipe)

    pipe.target(name="a", map={"n": range(40)})(
        lambda n: n + int(Path(Path("choice").read_text()).read_text())
    )
    for number in range(20):
        build_with("xy"[number % 2], number)
    looked_up, inputs = set(), ResultStore.inputs
    monkeypatch.setattr(ResultStore, "inputs", lambda *x: looked_up.add(x[1]) or inputs(*x))
    assert build_with("x", 100) == ["a"] and len(looked_up) < 10
    for number in (3, 8, 0, 15):
        assert build_with("xy"[number % 2], number) == [] and pipe.read("a")[0] == number
    assert build_with("y", 8) == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: b"\xff" * 5000])
def test_a_damaged_archive_only_makes_a_target_rerun(project, damage):
    def at(number):
        (pipe := callq.Pipeline(project.store)).target(name="a", map={"n": range(60)})(
            lambda n: n + number
        )
        return pipe

    for number in range(4):
        build(at(number))
    archive = project.store / "archive"
    archive.write_bytes(damage(archive.read_bytes()))
    assert [build(at(number)) for number in (0, 4, 5, 6, 7, 4)] == [["a"]] * 5 + [[]]


@pytest.mark.slow
def test_the_journal_does_not_grow_without_end(pipe):
    pipe.target(name="a", cue="always")(lambda: 1)
    for _ in range(80):
        build(pipe)
    assert len((pipe.store / "journal").read_text().splitlines()) < 120


@pytest.fixture
def old(project):
    """A project with a store of format 1, whose last build failed."""
    shutil.copytree(Path(__file__).with_name("format_1"), project.folder, dirs_exist_ok=True)
    return project.load()


@pytest.mark.parametrize("first", ["read", "prune"])
def test_every_value_in_a_store_of_format_1_can_be_read(old, first):
    if first == "prune":
        old.prune()
    with pytest.warns(OutdatedWarning):
        found = [old.read(name) for name in ("sizes", "costly", "source", "number", "blocked")]
        assert [point.x for point in old.read("points")] == POINTS
    assert found == [[1, 2], [10, 20], "number.txt", 1, 2]
    assert (old.store / "format").read_text() == ("1\n" if first == "read" else "3\n")


def test_results_of_format_1_rebuild_once_with_their_seeds_unless_their_cue_is_never(old):
    Path("number.txt").write_text("1\n")
    assert all("built by an earlier callq" in reason for reason in old.outdated().values())
    assert set(build(old)) == {"sizes", "points", "source", "number", "blocked"}
    assert [point.x for point in old.read("points")] == POINTS
    assert (build(old), old.read("costly")) == ([], [10, 20])


@pytest.fixture
def format_2(project, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format_2"), project.folder, dirs_exist_ok=True)
    for name in ("TZ", *OF_THE_LOCALE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UNIT", "m")
    return project.load()


@pytest.mark.filterwarnings("ignore::callq.pipeline.OutdatedWarning")
@pytest.mark.parametrize("first", ["read", "prune"])
def test_every_value_in_a_store_of_format_2_can_be_read(format_2, first):
    if first == "prune":
        format_2.prune()
    values = [format_2.read(x) for x in ("number", "label", "sites", "draws", "lines", "inverse")]
    assert values == [1, "1 m", ["sites/a.txt", "sites/b.txt"], [10224, 10224], 1, 1.0]
    assert [point.x for point in format_2.read("points")] == [1085, 2803]
    assert type(format_2.branches("inverse")[0].error) is ZeroDivisionError
    assert (format_2.store / "format").read_text() == ("2\n" if first == "read" else "3\n")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="another Python rebuilds everything")
def test_results_of_format_2_stay_up_to_date_where_their_record_allows(format_2, monkeypatch):
    assert format_2.outdated() == {
        "draws": "it has a new branch",
        "lines": "it was built by an earlier callq, which kept no record of the programs it ran",
        "inverse": "its last build failed or did not finish",
    }
    assert build(format_2, keep_going=True) == ["draws", "lines"]
    first, second = format_2.read("draws")
    assert first == 10224 != second
    Path("number.txt").write_text("2\n")
    assert build(format_2, "inverse", "label") == []  # The results from before the last build.
    monkeypatch.setenv("UNIT", "km")
    assert format_2.outdated("label") == {"label": "environment variable `UNIT` changed"}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="another Python rebuilds everything")
def test_results_of_format_3_stay_up_to_date_and_so_do_those_in_its_archive(project, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format_3"), project.folder, dirs_exist_ok=True)
    for name in ("TZ", *OF_THE_LOCALE):
        monkeypatch.delenv(name, raising=False)
    pipe = project.load()
    for number in (9, 1, 4):
        Path("number.txt").write_text(f"{number}\n")
        assert (build(pipe), pipe.read("scaled")[1]) == ([], number % 7)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_large_values_pass_through_files_and_leave_none_behind(pipe, workers):
    def large():
        return np.arange(5e6).reshape(2, -1).T, bytes(20_000_000), bytearray(20_000_000)

    pipe.target(large)
    pipe.target(name="sizes")(lambda large: [large[0].sum(), *map(len, large)])
    pipe.target(name="broken")(lambda: [bytes(1_000_000), (n for n in ())])
    pipe.make(max_workers=workers, keep_going=True)
    assert pipe.read("sizes") == [np.arange(5e6).sum(), 2_500_000, 20_000_000, 20_000_000]
    assert pipe.read("large")[0].flags.writeable and not (pipe.store / "incoming").exists()


@pytest.mark.parametrize("kind", [bytes, bytearray, np.array, lambda x: np.array([x, x])])
def test_the_last_byte_of_a_large_value_counts(pipe, kind):
    data = bytearray(17_000_000)
    pipe.target(name="size")(lambda: len(value[0]))
    for last, runs in [(0, 1), (0, 0), (1, 1)]:
        data[-1] = last
        value = [kind(data)]
        assert len(build(pipe)) == runs
