"""`callq jobs`."""

import os
import re
import subprocess
from concurrent.futures import CancelledError

import pytest
from jobs.rig import CALLQ, report_progress

import callq
from callq.cli import main


@pytest.fixture
def uri(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLQ_URI", str(tmp_path / "jobs.db"))
    return str(tmp_path / "jobs.db")


@pytest.fixture
def jobs(capsys):
    def command(*words, status=0):
        assert main(["jobs", *words]) == status
        return "".join(capsys.readouterr())

    return command


def test_jobs_lists_inspects_and_requeues(connect, jobs):
    queue = connect("renders", max_attempts=1)
    queue.add_jobs([{"scene": n} for n in range(4)], keys=["a", "b\x1b[2J", "c", "d"])
    for _ in range(2):
        queue.take()
        queue.mark_reset(error="Traceback\nMemoryError: \x1b[31m")
    assert jobs().splitlines()[1].split()[:6] == ["renders", "2", "0", "0", "2", "0"]
    dead = jobs("list", "renders", "--state", "dead")
    assert [line.split()[0] for line in dead.splitlines()] == ["ID", "b\\x1b[2J", "a"]
    assert "MemoryError: \\x1b[31m" in dead
    assert "and 2 more" in jobs("list", "renders", "--limit", "1")
    report = jobs("inspect", "renders", "a")
    assert "{'scene': 0}" in report and "  Traceback\n  MemoryError" in report
    assert jobs("requeue", "renders", "a") == jobs("requeue", "renders") == "Requeued 1\n"
    assert queue.count() == 4


def test_inspect_shows_progress_and_a_result_and_collects_nothing(connect, jobs):
    queue = connect("renders")
    queue.add_job({"scene": 1}, key="a")
    queue.mark_reset(queue.take()[0], "flaked")
    queue.take()
    report_progress(queue, "half")
    assert re.search(r"state +held.*progress:\n  'half'", jobs("inspect", "renders", "a"), re.S)
    queue.mark_done(result=[42])
    shown = jobs("inspect", "renders", "a")
    assert re.search(r"state +done.*'half'.*result:\n  \[42\].*flaked", shown, re.S)
    assert queue.future("a").result(0) == [42]
    assert "no job 'a'" in jobs("inspect", "renders", "a", status=1)


def test_jobs_takes_options_between_its_words(connect, jobs, uri):
    queue = connect("renders", max_attempts=1)
    queue.add_jobs(["a", "b", "c"], keys=["a", "b", "c"])
    for _ in range(3):
        queue.mark_reset(queue.take()[0])
    assert jobs("requeue", "renders", "--store", uri, "a") == "Requeued 1\n"
    assert jobs("requeue", "renders", "b", "--store", uri, "c") == "Requeued 2\n"
    assert jobs("cancel", "renders", "a", "--store", uri, "b") == "Cancelled 2\n"
    assert jobs("list", "--state", "Waiting", "renders").splitlines()[1].startswith("c ")


def test_jobs_explains_a_wrong_name_and_creates_nothing(connect, jobs, uri, tmp_path):
    connect("renders")
    assert f"no queue 'rendres' in {uri};" in jobs("list", "rendres", status=1)
    assert "no job 'x'" in jobs("inspect", "renders", "x", status=1)
    assert "no dead job 'x'" in jobs("requeue", "renders", "x", status=1)
    assert "rendres" not in jobs()
    assert "no store at" in jobs("--store", str(tmp_path / "jbos.db"), status=1)
    assert not list(tmp_path.glob("jbos*"))


def test_jobs_ends_quietly_when_its_reader_has_left(uri):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        finished = subprocess.run([*CALLQ, "jobs"], stdout=pipe, stderr=subprocess.PIPE)
    assert (finished.returncode, finished.stderr) == (141, b"")


def test_jobs_takes_the_store_before_or_after_its_action(shared_http, jobs, name):
    callq.JobQueue(name, shared_http.uri).close()
    assert name in jobs("--store", shared_http.uri, "list")
    assert name in jobs("list", "--uri", shared_http.uri)


def test_jobs_shows_the_type_and_message_and_every_error_with_its_time(connect, jobs):
    queue = connect("renders", max_attempts=2)
    queue.add_job({}, key="a")
    for error in (OSError("first"), ExceptionGroup("frames", [ValueError("bad\nand more")])):
        queue.take()
        queue.mark_reset(error=error)
    assert jobs("list", "renders").endswith("  ExceptionGroup: frames: ValueError: bad\n")
    errors = re.findall(r"error at \d{4}-.{14}:\n  (.*)", jobs("inspect", "renders", "a"))
    assert errors[0] == "OSError: first" and len(errors) == 2


def test_an_odd_name_disturbs_no_other_line_or_column(connect, jobs):
    connect("plain")
    before = jobs().splitlines()
    for name in ("x" * 1000, "a 7", "\u202eb", "渲染", "אב"):
        connect(name)
    header, spaced, plain, long, its_counts, hebrew, mark, wide = jobs().splitlines()
    assert [header.split(), plain.split()] == [line.split() for line in before]
    counts = plain.removeprefix("plain    ")
    assert (long, its_counts) == ("x" * 1000, " " * 9 + counts)
    assert [spaced, mark, wide, hebrew] == [
        name + counts for name in ("'a 7'    ", "\\u202eb  ", "渲染     ", "אב\u200e       ")
    ]


def test_requeue_asks_only_for_the_queue(capsys):
    with pytest.raises(SystemExit):
        main(["jobs", "requeue"])
    assert capsys.readouterr().err.endswith("required: QUEUE\n")


def test_cancel_goes_on_past_a_wrong_id(connect, jobs):
    queue = connect("renders")
    held, waiting = queue.submit(1, key="held"), queue.submit(2, key="waiting")
    queue.take()
    said = jobs("cancel", "renders", "wrong", "held", "waiting", status=1)
    assert "Cancelled 2 (1 running)" in said and "held job 'wrong'" in said
    queue.mark_reset()
    assert isinstance(held.exception(30), callq.TaskInterrupted)
    with pytest.raises(CancelledError):
        waiting.result(30)
    assert queue.stats() == callq.jobs.Stats()


def test_a_name_is_shown_whatever_the_outputs_encoding(tmp_path):
    store = str(tmp_path / "jobs.db")
    callq.JobQueue("שלום é", store).close()
    shown = subprocess.check_output(
        [*CALLQ, "jobs", "--store", store], env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert r"'\u05e9\u05dc\u05d5\u05dd é'" in shown.decode("cp1252")
