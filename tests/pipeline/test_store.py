"""Damaged or locked stores."""

import json
import signal
from pathlib import Path

import pytest
from pipeline.workspace import build
from support import wait_until

import callq
from callq.pipeline import NotBuilt, StoreError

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
