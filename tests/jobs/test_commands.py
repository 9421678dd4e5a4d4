"""`callq jobs` and `callq work`."""

import os
import signal
import subprocess

import pytest
from jobs.rig import CALLQ, callq_server
from support import is_gone, wait_until

import callq
from callq.cli import main

HANDLERS = """
import os, pathlib, time

def load():
    global LOADS
    LOADS = globals().get("LOADS", 0) + 1

def load_slowly():
    handle({"gate": "loading"})

def load_badly():
    raise ValueError("no such model")

def load_once():
    os.mkdir("loaded")

def handle(job):
    if gate := job.get("gate"):
        pathlib.Path(f"{gate}.pid").write_text(str(os.getpid()))
        while not os.path.exists(f"{gate}.open"):
            time.sleep(0.01)
    if job.get("crash"):
        os._exit(3)
    if job.get("unstorable"):
        return {1}
    return {"pid": os.getpid(), "loads": globals().get("LOADS"), "ratio": 1 / job.get("n", 1)}
"""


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


@pytest.fixture
def work(tmp_path, uri, name, stack):
    (tmp_path / "handlers.py").write_text(HANDLERS)

    def start(*options, function="handlers:handle"):
        command = [*CALLQ, "work", name, function, "--workers", "1", *options]
        process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return start


def worker_at(folder, gate):
    file = folder / f"{gate}.pid"
    return int(wait_until(lambda: file.exists() and file.read_text()))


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


def test_jobs_explains_a_wrong_name_and_creates_nothing(connect, jobs, tmp_path):
    connect("renders")
    assert "no queue 'rendres'" in jobs("list", "rendres", status=1)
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


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["handlers"], "write module:function"),
        (["a:b", "--workers", "0"], "must be between 1"),
        (["a:b", "--workers", "many"], "invalid int value: 'many'"),
    ],
)
def test_work_refuses_bad_arguments(capsys, words, message):
    with pytest.raises(SystemExit):
        main(["work", "q", *words])
    assert message in capsys.readouterr().err


def test_work_names_an_unknown_backend(uri, monkeypatch, capsys):
    monkeypatch.setenv("CALLQ_BACKEND", "pigeon")
    assert main(["work", "q", "a:b"]) == 1
    assert capsys.readouterr().err.startswith("callq: unknown backend 'pigeon'")


def test_work_loads_once_and_a_bad_job_costs_only_itself(queue, work):
    work("--setup", "handlers:load", "--max-attempts", "1", "--timeout", "2")
    jobs = [{"n": 2}, {"n": 0}, {"unstorable": 1}, {"gate": "shut"}, {"n": 4}, {"crash": 1}, {}]
    first, fails, unstorable, slow, second, crashes, last = map(queue.submit, jobs)
    assert first.result(60) | {"ratio": 0.25} == second.result(60)
    assert (first.result()["loads"], last.result(60)["loads"]) == (1, 1)
    assert "in handle" in str(fails.exception()) and "ZeroDivisionError" in str(fails.exception())
    assert "result has the type set" in str(unstorable.exception())
    assert "TaskTimeout" in str(slow.exception())
    assert "code 3" in str(crashes.exception())


def test_work_takes_jobs_only_for_idle_workers_and_sigterm_drains(queue, work, tmp_path):
    futures = [queue.submit({"gate": gate}) for gate in "abc"]
    process = work("--workers", "2", "--setup", "handlers:load_slowly")
    worker_at(tmp_path, "loading")
    assert queue.count() == 3
    (tmp_path / "loading.open").touch()
    workers = [worker_at(tmp_path, gate) for gate in "ab"]
    assert queue.count() == 1
    process.terminate()
    while "Draining" not in process.stderr.readline():
        assert process.poll() is None
    for gate in "ab":
        (tmp_path / f"{gate}.open").touch()
    assert process.wait() == 0
    assert [future.result(60)["pid"] for future in futures[:2]] == workers
    assert queue.inspect(futures[2].job_id).attempts == 0
    assert all(map(is_gone, workers))


def test_work_does_not_wait_for_a_set_up_before_it_stops(work, tmp_path):
    process = work("--setup", "handlers:load_slowly")
    worker = worker_at(tmp_path, "loading")
    assert "Feeding" in process.stderr.readline()
    process.terminate()
    assert process.wait() == 0 and is_gone(worker)


def test_work_does_not_answer_a_new_job_with_the_result_of_a_cleared_one(queue, work, tmp_path):
    queue.add_job({"gate": "old", "n": 1}, key="key")
    work("--workers", "2")
    worker_at(tmp_path, "old")
    queue.clear()
    queue.add_job({"gate": "new", "n": 2}, key="key")
    worker_at(tmp_path, "new")
    (tmp_path / "old.open").touch()
    queue.submit({}).result(60)  # Runs on the old job's worker, so that job has ended.
    (tmp_path / "new.open").touch()
    assert queue.future("key").result(60)["ratio"] == 0.5


@pytest.mark.parametrize("way", ["Ctrl-C", "SIGTERM twice", "SIGTERM to the worker too"])
def test_work_that_is_cut_short_gives_the_attempt_back(queue, work, tmp_path, way):
    job_id, process = queue.add_job({"gate": "shut"}), work()
    worker = worker_at(tmp_path, "shut")
    process.send_signal(signal.SIGINT if way == "Ctrl-C" else signal.SIGTERM)
    if way != "Ctrl-C":
        while "Draining" not in process.stderr.readline():
            assert process.poll() is None
        os.kill(process.pid if way == "SIGTERM twice" else worker, signal.SIGTERM)
    process.wait()
    job = queue.inspect(job_id)
    assert (job.state, job.attempts, job.errors) == ("waiting", 0, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "number", "status"), [({"gate": "shut"}, signal.SIGINT, 130), ({}, signal.SIGTERM, 0)]
)
def test_work_can_be_stopped_while_its_store_is_away(
    work, name, tmp_path, stack, job, number, status
):
    server = stack.enter_context(callq_server(tmp_path))
    queue = stack.enter_context(callq.JobQueue(name, server.uri))
    process = work("--store", server.uri, "--workers", "2")
    queue.add_job(job)
    queue.submit({}).result(60)
    server.kill()
    process.send_signal(number)
    assert process.wait(30) == status  # It would wait 60 s for the store.


@pytest.mark.parametrize(
    ("options", "function", "message"),
    [
        (["--setup", "handlers:load_badly"], "handlers:handle", "no such model"),
        ([], "handlers.py:missing", "has no attribute 'missing'"),
    ],
)
def test_work_that_cannot_start_says_why_and_takes_nothing(queue, work, options, function, message):
    job_id, process = queue.add_job({}), work(*options, function=function)
    assert message in process.communicate()[1]
    assert (process.returncode, queue.inspect(job_id).attempts) == (1, 0)


def test_work_ends_if_a_crashed_worker_cannot_be_replaced(queue, work):
    queue.add_job({"crash": 1})
    process = work("--setup", "handlers:load_once")
    assert "FileExistsError" in process.communicate()[1]
    assert (process.returncode, queue.count()) == (1, 1)
