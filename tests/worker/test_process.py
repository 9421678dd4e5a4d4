"""What a worker's interpreter has in common with the caller's and with its siblings'."""

import logging
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from support import ROOT, run_script, script_command, wait_until

import callq


def output_of(folder, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=folder, text=True, timeout=100).strip()


def test_a_queues_workers_hash_strings_alike(make, backend, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    q = make(2, backend=backend)
    assert q.submit(os.getenv, "PYTHONHASHSEED").result() is None
    first = q.submit(hash, "word").result()
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    q.resize(3)
    q.ready().result()
    assert [future.result() for future in q.broadcast(hash, "word")] == [first] * 3


def test_a_hash_seed_that_was_chosen_holds(make, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    expected = int(output_of(tmp_path, "-c", "print(hash('word'))"))
    assert make().submit(hash, "word").result() == expected
    assert make().submit(os.getenv, "PYTHONHASHSEED").result() == "7"
    monkeypatch.delenv("PYTHONHASHSEED")
    assert make(env={"PYTHONHASHSEED": "7"}).submit(hash, "word").result() == expected


@pytest.mark.slow
def test_workers_get_the_callers_options(backend, tmp_path):
    source = f"""
        import sys, callq
        def options(): return sys._xoptions, sys.flags.optimize, sys.pycache_prefix
        print(callq.TaskQueue(1, backend={backend!r}).submit(options).result() == options())
    """
    given = ["-O", "-Xno_debug_ranges", "-Xutf8", f"-Xpycache_prefix={tmp_path}", "-Xours=a b"]
    assert output_of(tmp_path, *given, script_command(tmp_path, source)[1]) == "True"


def test_each_worker_is_a_child_with_a_name_of_its_own(make, backend, caplog):
    def who():
        own, parent = multiprocessing.current_process(), multiprocessing.parent_process()
        return own.name, own._identity, parent.pid, parent.is_alive()

    q = make(2, backend=backend)
    q.options(worker=1).submit(logging.warning, "before multiprocessing is imported").result()
    assert [record.processName for record in caplog.records] == ["CallqProcess-2"]
    for n in 1, 2:
        found = q.options(worker=n - 1).submit(who).result()
        assert found == (f"CallqProcess-{n}", (n,), os.getpid(), True)


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /dev/shm")
def test_shared_memory_outlasts_a_worker_that_opened_it(tmp_path):
    source = """
        import os, callq
        from multiprocessing import resource_tracker, shared_memory

        def fill(passed, name):
            opened = shared_memory.SharedMemory(name)
            passed.buf[0] = opened.buf[1] = 7
            made = shared_memory.SharedMemory(create=True, size=1)
            shared_memory.SharedMemory(create=True, size=1).unlink()
            resource_tracker._resource_tracker._stop()  # as at the worker's end, but with no race
            return made

        ours = shared_memory.SharedMemory(create=True, size=2)
        with callq.TaskQueue(1, backend="subprocess") as q:
            theirs = q.submit(fill, ours, ours.name).result()
        assert list(ours.buf) == [7, 7]
        for segment in ours, theirs:
            assert os.path.exists(f"/dev/shm/{segment.name}")
            segment.unlink()
    """
    assert run_script(tmp_path, source).stderr == ""


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /dev/shm")
@pytest.mark.parametrize("options", ["", "backend='loky'", "mp_context='fork'"])
def test_shared_memory_that_a_task_forgets_lasts_as_long_as_the_program(tmp_path, options):
    source = f"""
        import os, callq
        from multiprocessing import shared_memory

        def make():
            return shared_memory.SharedMemory(create=True, size=1).name

        with callq.TaskQueue(1, {options}) as q:
            path = "/dev/shm/" + q.submit(make).result()
        assert os.path.exists(path)
        print(path)
    """
    path = run_script(tmp_path, source).stdout.strip()
    assert path.startswith("/dev/shm/")
    wait_until(lambda: not os.path.exists(path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["", "backend='loky'", "preload=['json']", "mp_context='fork'", "mp_context='spawn'"]
)
def test_coverage_measures_tasks_as_the_guide_says(tmp_path, options):
    pytest.importorskip("coverage")
    guide = (ROOT / "docs/guide.md").read_text()
    (settings,) = re.findall(r"```toml\n(\[tool.coverage.*?)```", guide, re.DOTALL)
    (tmp_path / "pyproject.toml").write_text(settings)
    (tmp_path / "sums.py").write_text("def double(n):\n    n *= 2\n    return n\n")
    source = f"""
        import callq, sums
        if __name__ == "__main__":
            with callq.TaskQueue(1, {options}) as q:
                q.submit(sums.double, 1).result()
    """
    script = script_command(tmp_path, source)[1]
    output_of(tmp_path, "-m", "coverage", "run", "--include=sums.py", script)
    output_of(tmp_path, "-m", "coverage", "combine")
    report = "-m", "coverage", "report", "--include=sums.py", "--format=total"
    assert output_of(tmp_path, *report) == "100"


def test_stopping_a_task_logs_no_crash_of_the_workers_that_it_started(make, gate, caplog):
    def nest():
        with callq.TaskQueue(
            1, initializer=signal.signal, initargs=(signal.SIGTERM, signal.SIG_DFL)
        ) as inner:
            inner.ready().result()  # SIGTERM now kills it, as it does one that is still starting
            with suppress(BaseException):
                gate.hold()
            wait_until(lambda: inner.status().crashes)
        return logging.warning("all has been reported")

    task = make().submit(nest)
    gate.wait_for()
    task.interrupt()
    task.exception()
    assert caplog.messages == ["all has been reported"]


def test_a_thread_that_outlasts_its_workers_loop_can_still_report(make, tmp_path):
    def leave_a_thread(path):
        def report():
            threading.main_thread().join()
            context.progress("late")
            path.touch()

        context = callq.current()
        threading.Thread(target=report).start()

    q = make(1)
    q.submit(leave_a_thread, tmp_path / "reported").result()
    q.shutdown()
    assert (tmp_path / "reported").exists()
