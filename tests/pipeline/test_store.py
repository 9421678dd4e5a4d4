"""Damaged, locked and older stores, and large values."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from pipeline.workspace import build
from support import wait_until

import callq
from callq.pipeline import NotBuilt, OutdatedWarning, StoreError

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


def test_a_kill_at_twenty_moments(project):
    project.write(flow=SQUARES, killer=KILLER)
    assert project.python("killer.py")[0].splitlines() == [f"{-signal.SIGKILL} 0"] * 20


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


def test_four_builds_at_once_run_each_branch_once(project):
    project.write(flow=SQUARES)
    processes = [project.start("flow.py") for _ in range(4)]
    outputs = [json.loads(process.communicate(timeout=100)[0]) for process in processes]
    assert [values["total"] for _, values in outputs] == ["4014"] * 4
    assert Path("log").read_text().split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize("version", ["3\n", "\ufeff3\r\n"])
def test_a_newer_store_is_refused_untouched(project, version):
    project.write(flow=SQUARES)
    pipe = project.load()
    build(pipe)
    (project.store / "format").write_text(version)
    (project.store / "lock").unlink(missing_ok=True)
    before = project.snapshot()
    for action in (pipe.make, pipe.outdated, pipe.graph, pipe.prune, lambda: pipe.read("n")):
        with pytest.raises(StoreError, match="format 3, which is newer"):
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
    assert pipe.prune().objects == 4  # `gone`, a branch, and the old `n` and `total`.
    assert pipe.outdated() == other.outdated() == {}
    assert notes.exists() and pipe.prune() == (0, 0)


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
    assert (old.store / "format").read_text() == ("1\n" if first == "read" else "2\n")


def test_results_of_format_1_rebuild_once_with_their_seeds_unless_their_cue_is_never(old):
    Path("number.txt").write_text("1\n")
    assert all("built by an earlier callq" in reason for reason in old.outdated().values())
    assert set(build(old)) == {"sizes", "points", "source", "number", "blocked"}
    assert [point.x for point in old.read("points")] == POINTS
    assert (build(old), old.read("costly")) == ([], [10, 20])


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
