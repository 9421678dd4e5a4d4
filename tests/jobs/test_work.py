"""`callq work`."""

import os
import signal
import subprocess
import time

import pytest
from jobs.rig import CALLQ, Proxy, callq_server, holding_the_lock, on_stores
from support import is_gone, wait_until

import callq
from callq.cli import main

HANDLERS = """
import asyncio, ctypes, os, pathlib, threading, time, callq

def load():
    global LOADS
    LOADS = globals().get("LOADS", 0) + 1

def load_slowly():
    handle({"gate": "loading"})

def load_badly():
    raise ValueError("no such model")

def load_once():
    os.mkdir("loaded")

async def connect():
    global LOOP
    LOOP = asyncio.get_running_loop()

async def fetch(job):
    callq.current().progress("started")
    await asyncio.sleep(job["seconds"])
    return LOOP is asyncio.get_running_loop()

class Problems(Exception):
    def __len__(self):
        return 0

def raise_a_falsy_error(job):
    raise Problems("none listed")

def lazy(job=None):
    yield job

def other(job):
    return "other", handle(job)

def handle_all(jobs):
    return [KeyError("mine") if job.get("refuse") else handle(job) for job in jobs]

def sizes(jobs):
    return [len(jobs)] * len(jobs)

def handle(job):
    with open("runs", "a") as runs:
        print(job.get("name"), file=runs)
    for step in job.get("steps", ()):
        callq.current().progress(step)
    if gate := job.get("gate"):
        pathlib.Path(f"{gate}.pid").write_text(str(os.getpid()))
        while not os.path.exists(f"{gate}.open"):
            time.sleep(0.01)
    if job.get("crash"):
        os._exit(3)
    if job.get("segfault"):
        ctypes.string_at(0)
    if kind := job.get("unstorable"):
        return {"set": {1}, "lock": threading.Lock(), "large": bytes(2_000_000)}[kind]
    return {"pid": os.getpid(), "loads": globals().get("LOADS"), "ratio": 1 / job.get("n", 1)}
"""


on_every_store = on_stores("sqlite", "redis", "http")


@pytest.fixture
def uri(request, tmp_path):
    kind = getattr(request, "param", "sqlite")
    return (
        str(tmp_path / "jobs.db")
        if kind == "sqlite"
        else request.getfixturevalue(f"shared_{kind}").uri
    )


@pytest.fixture
def work(tmp_path, uri, name, stack):
    (tmp_path / "handlers.py").write_text(HANDLERS)

    def start(*options, function="handlers:handle", queues=None):
        queues = queues or [name, function]
        command = [*CALLQ, "work", *queues, "--workers", "1", "--store", uri, *options]
        process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return start


def runs(folder):
    return (folder / "runs").read_text().split()


def hear(process, words):
    while words not in (line := process.stderr.readline()):
        assert line, f"it ended without saying {words!r}"


def worker_at(folder, gate):
    file = folder / f"{gate}.pid"
    return int(wait_until(lambda: file.exists() and file.read_text()))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["handlers"], "write module:function"),
        (["a:b", "r"], "'r' needs a module:function"),
        (["a:b", "--burst", "r"], "'r' needs a module:function"),
        (["a:b", "r,q", "a:c"], "'q' is named twice"),
        (["a:b", "r,", "a:c"], "a queue's name must have 1 to"),
        (["a:b", "--workers", "0"], "must be between 1"),
        (["a:b", "--batch", "0"], "must be between 1"),
        (["a:b", "--workers", "many"], "invalid int value: 'many'"),
    ],
)
def test_work_refuses_bad_arguments(capsys, words, message):
    with pytest.raises(SystemExit):
        main(["work", "q", *words])
    assert message in capsys.readouterr().err


def test_work_names_an_unknown_backend(monkeypatch, capsys):
    monkeypatch.setenv("CALLQ_BACKEND", "pigeon")
    assert main(["work", "q", "a:b"]) == 1
    assert capsys.readouterr().err.startswith("callq: unknown backend 'pigeon'")


def test_work_loads_once_and_a_bad_job_costs_only_itself(queue, work):
    work("--setup", "handlers:load", "--max-attempts", "1", "--timeout", "2")
    jobs = [{"n": 2}, {"n": 0}, {"unstorable": "set"}, {"gate": "shut"}, {"n": 4}, {"crash": 1}, {}]
    first, fails, unstorable, slow, second, crashes, last = map(queue.submit, jobs)
    assert first.result(60) | {"ratio": 0.25} == second.result(60)
    assert (first.result()["loads"], last.result(60)["loads"]) == (1, 1)
    assert "in handle" in str(fails.exception()) and "ZeroDivisionError" in str(fails.exception())
    assert "result has the type set" in str(unstorable.exception())
    assert "TaskTimeout" in str(slow.exception())
    assert "code 3" in str(crashes.exception())


def test_work_awaits_async_functions_on_one_loop(queue, work):
    work("--setup", "handlers:connect", function="handlers:fetch")
    stuck, bad, quick = map(queue.submit, [{"seconds": 1000}, {}, {"seconds": 0}])
    wait_until(lambda: stuck.progress or stuck.done())
    assert stuck.interrupt() and isinstance(stuck.exception(60), callq.TaskInterrupted)
    assert quick.result(60) is True
    assert queue.inspect(bad.job_id).failures[0].headline == "KeyError: 'seconds'"


@pytest.mark.slow
def test_work_takes_jobs_only_for_idle_workers_and_sigterm_drains(queue, work, tmp_path):
    futures = [queue.submit({"gate": gate}) for gate in "abc"]
    process = work("--workers", "2", "--setup", "handlers:load_slowly")
    worker_at(tmp_path, "loading")
    assert queue.count() == 3
    (tmp_path / "loading.open").touch()
    workers = [worker_at(tmp_path, gate) for gate in "ab"]
    assert queue.count() == 1
    process.terminate()
    hear(process, "Draining")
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


@pytest.mark.parametrize("way", ["Ctrl-C", "SIGTERM twice"])
def test_work_that_is_cut_short_gives_the_attempt_back(queue, work, tmp_path, way):
    job_id, process = queue.add_job({"gate": "shut"}), work()
    worker_at(tmp_path, "shut")
    process.send_signal(signal.SIGINT if way == "Ctrl-C" else signal.SIGTERM)
    if way != "Ctrl-C":
        hear(process, "Draining")
        process.terminate()
    process.wait()
    job = queue.inspect(job_id)
    assert (job.state, job.attempts, job.errors) == ("waiting", 0, [])


def test_sigterm_to_every_process_lets_the_job_finish(queue, work, tmp_path):
    future, process = queue.submit({"gate": "a"}), work()
    worker = worker_at(tmp_path, "a")
    process.terminate()
    os.kill(worker, signal.SIGTERM)
    hear(process, "Draining")
    (tmp_path / "a.open").touch()
    assert (process.wait(), future.result(60)["pid"]) == (0, worker)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "function", "message"),
    [
        (["--setup", "handlers:load_badly"], "handlers:handle", "no such model"),
        ([], "handlers.py:missing", "has no attribute 'missing'"),
        ([], "./handlers.py:missing", "has no attribute 'missing'"),
        ([], "handlers:lazy", "handlers:lazy is a generator"),
        (["--setup", "handlers:lazy"], "handlers:handle", "handlers:lazy is a generator"),
    ],
)
def test_work_that_cannot_start_says_why_and_takes_nothing(queue, work, options, function, message):
    job_id, process = queue.add_job({}), work(*options, function=function)
    assert message in process.communicate()[1]
    assert (process.returncode, queue.inspect(job_id).attempts) == (1, 0)


@pytest.mark.slow
def test_work_ends_if_a_crashed_worker_cannot_be_replaced(queue, work):
    queue.add_job({"crash": 1})
    process = work("--setup", "handlers:load_once")
    assert "FileExistsError" in process.communicate()[1]
    assert (process.returncode, queue.count()) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "cause"),
    [("set", "result has the type set"), ("lock", "has the type lock"), ("large", "too large")],
)
def test_a_result_that_cannot_be_stored_kills_its_job_at_once(
    work, name, tmp_path, stack, kind, cause
):
    server = stack.enter_context(callq_server(tmp_path, "--max-request-mb", "1"))
    queue = stack.enter_context(callq.JobQueue(name, server.uri))
    work("--store", server.uri)
    with pytest.raises(callq.jobs.JobFailed, match=cause):
        queue.submit({"unstorable": kind, "name": "once"}).result(60)
    queue.submit({"name": "next"}).result(60)
    assert (runs(tmp_path), queue.jobs("dead")[0].attempts) == (["once", "next"], 1)


def test_an_error_that_is_falsy_still_fails_its_job(queue, work):
    queue.add_job("job")
    process = work("--max-attempts", "1", "--burst", function="handlers:raise_a_falsy_error")
    assert process.wait(60) == 0
    assert [job.failures[-1].headline for job in queue.jobs("dead")] == ["Problems: none listed"]


def test_a_crash_is_headed_by_how_the_worker_died(queue, work):
    work("--max-attempts", "1")
    queue.submit({"segfault": 1}).exception(60)
    [failure] = queue.jobs("dead")[0].failures
    assert failure.type == "WorkerCrashed" and "killed by SIGSEGV" in failure.message


@on_every_store
def test_a_future_shows_progress_and_stops_its_job_for_good(queue, connect, work, tmp_path):
    work("--setup", "handlers:load")
    future, seen = queue.submit({"name": "long", "steps": [1, {"at": 2}], "gate": "shut"}), []
    future.add_progress_callback(seen.append)
    worker = worker_at(tmp_path, "shut")
    wait_until(lambda: seen and seen[-1] == {"at": 2})
    assert (future.progress, future.running(), future.cancel()) == ({"at": 2}, True, False)
    assert future.interrupt()
    assert isinstance(future.exception(60), callq.TaskInterrupted)
    assert (future.running(), future.interrupt()) == (False, False)

    quick = queue.submit({"name": "next", "steps": list(range(100))})
    assert quick.result(60) == {"pid": worker, "loads": 1, "ratio": 1}
    assert quick.progress == 99
    assert (runs(tmp_path), queue.stats()) == (["long", "next"], callq.jobs.Stats(done=1))


def test_jobs_cancel_stops_a_running_job(queue, work, uri, tmp_path):
    job_id = queue.add_job({"gate": "shut"})
    work()
    worker = worker_at(tmp_path, "shut")
    assert main(["jobs", "cancel", queue.name, job_id, "--store", uri]) == 0
    assert queue.submit({}).result(60)["pid"] == worker
    assert queue.stats() == callq.jobs.Stats(done=1)


def test_progress_that_is_too_large_costs_the_job_nothing(queue, work):
    process, future = work(), queue.submit({"steps": [bytes(200_000)]})
    assert (future.result(60)["ratio"], future.progress) == (1, None)
    hear(process, "its progress is not stored")


@on_every_store
def test_queues_are_served_in_order_each_by_its_function(connect, work, name, tmp_path):
    a, b, c = (connect(name + end) for end in ("a", "b", "c,d"))
    last, middle = c.submit({"name": "c"}), b.submit({"name": "b", "gate": "b"})
    a.add_job({"name": "a"})
    work(queues=[f"{a.name}, {b.name}", "handlers:handle", rf"{name}c\,d", "handlers:other"])
    worker_at(tmp_path, "b")
    a.add_job({"name": "late-a"})
    (tmp_path / "b.open").touch()
    assert (last.result(60)[0], middle.result(60)["ratio"]) == ("other", 1)
    assert runs(tmp_path) == ["a", "b", "late-a", "c"]
    assert c.submit({}).result(20)[0] == "other"  # Every queue wakes it.


@on_every_store
@pytest.mark.parametrize(
    "options", [["--preload", "first, colorsys"], ["--preload=./first.py", "--preload", "colorsys"]]
)
def test_preloaded_modules_come_before_the_setup(queue, work, tmp_path, options):
    (tmp_path / "first.py").write_text("")
    (tmp_path / "looks.py").write_text(
        "import sys\nFOUND = {'first', 'colorsys'} & set(sys.modules)\n"
        "def look(job=None): return sorted(FOUND)"
    )
    future = queue.submit({})
    assert work("--burst", "--setup", "looks:look", *options, function="looks:look").wait() == 0
    assert future.result(60) == ["colorsys", "first"]


@pytest.mark.parametrize(
    ("module", "said"), [("absent", "'absent'"), ("a-b", "'a-b'"), (",", "','")]
)
def test_a_bad_preload_is_named_and_costs_no_job(queue, work, module, said):
    queue.add_job({})
    process = work("--preload", module)
    assert said in process.communicate()[1]
    assert process.returncode != 0
    assert [job.attempts for job in queue.jobs()] == [0]


def test_a_burst_waits_for_retries_but_not_for_tomorrows_job(queue, work):
    queue.add_jobs([{}, {"n": 0}, {}])
    queue.add_job({}, delay=86400)
    assert work("--burst", "--max-attempts", "3").wait() == 0
    assert queue.stats() == callq.jobs.Stats(delayed=1, dead=1, done=2)


@on_every_store
def test_a_batch_is_up_to_n_of_the_jobs_that_wait(queue, work):
    futures = [queue.submit({}) for _ in range(7)]
    assert work("--batch", "3", "--burst", function="handlers:sizes").wait() == 0
    assert [future.result(60) for future in futures] == [3, 3, 3, 3, 3, 3, 1]


def test_one_bad_job_of_a_batch_fails_alone(queue, work):
    jobs = [{"n": 2}, {"n": 0}, {"refuse": True}, {"unstorable": "lock"}, {"n": 4}]
    first, raises, refused, unstorable, last = map(queue.submit, jobs)
    work("--batch", "5", "--max-attempts", "2", function="handlers:handle_all")
    assert [future.result(60)["ratio"] for future in (first, last)] == [0.5, 0.25]
    assert "ZeroDivisionError" in str(raises.exception(60))
    assert "KeyError" in str(refused.exception(60))
    assert "result has the type" in str(unstorable.exception(60))
    assert [queue.inspect(f.job_id).attempts for f in (raises, refused, unstorable)] == [2, 2, 1]


def test_a_batch_function_must_return_a_list(queue, work):
    futures = [queue.submit({}) for _ in range(2)]
    work("--batch", "2", "--max-attempts", "1", function="builtins:repr")
    assert all("must return a list of results, not str" in str(f.exception(60)) for f in futures)


def test_a_job_of_a_running_batch_can_be_cancelled(queue, work, tmp_path):
    cancelled, kept = queue.submit({"gate": "a"}), queue.submit({"n": 2})
    work("--batch", "2", function="handlers:handle_all")
    worker = worker_at(tmp_path, "a")
    assert cancelled.interrupt()
    assert isinstance(cancelled.exception(60), callq.TaskInterrupted)
    (tmp_path / "a.open").touch()
    assert kept.result(60) == {"pid": worker, "loads": None, "ratio": 0.5}

    alone = queue.submit({"gate": "shut"})
    worker_at(tmp_path, "shut")
    assert alone.interrupt()
    assert queue.submit({}).result(60)["pid"] == worker


def test_work_outlasts_a_suspended_holder_of_the_file(queue, work, uri):
    process = work()
    queue.submit({}).result(60)
    with holding_the_lock(uri) as holder:
        hear(process, f"process {holder.pid} holds the lock")
    assert queue.submit({}).result(60)


@pytest.mark.slow
@pytest.mark.parametrize("job", [{}, {"gate": "shut"}], ids=["idle", "busy"])
def test_ctrl_c_is_prompt_on_a_silent_connection(remote, work, name, tmp_path, stack, job):
    proxy = stack.enter_context(Proxy(remote))
    queue = stack.enter_context(callq.JobQueue(name, remote.uri))
    process = work("--store", proxy.uri, "--workers", "2", "--lease", "0.4")
    queue.submit({}).result(60)
    proxy.stall_at = b"take" if not job else None
    queue.add_job(job)
    if job:
        worker_at(tmp_path, "shut")
        proxy.flowing.clear()
    wait_until(lambda: not proxy.flowing.is_set())
    start = time.monotonic()
    process.send_signal(signal.SIGINT)
    assert "does not answer" in process.communicate()[1]
    assert process.returncode == 130
    assert time.monotonic() - start < 25  # A request takes 30 s to time out.
