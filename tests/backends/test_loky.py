"""What the loky backend must survive, beyond the contract."""

import ctypes
import errno
import os
import sys
import time

import pytest
from support import run_script

import callq
from callq_backends.processes import loky_worker

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="they cannot wait for its pipes")
@pytest.mark.parametrize("library", PATCHES)
def test_it_works_with_green_threads_and_lets_them_run(tmp_path, library):
    source = f"""
        {PATCHES[library]}
        import os, threading, time, callq

        def wait_for_the_callers_thread():
            print("x" * 300_000)
            while not os.path.exists("ran"):
                time.sleep(0.01)

        with callq.TaskQueue(1, backend="loky", output="discard") as q:
            data = os.urandom(5_000_000)
            assert q.submit(bytes, data).result() == data
            waiting = q.submit(wait_for_the_callers_thread)
            threading.Timer(0.05, os.mkdir, ["ran"]).start()
            waiting.result()
            timed = q.options(timeout=0.05).submit(time.sleep, 600)
            assert isinstance(timed.exception(), callq.TaskTimeout)
            assert q.submit(os._exit, 3).exception().exitcode == 3
            assert q.submit(pow, 2, 8).result() == 256
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize("error", [OSError(errno.EINVAL, "too large"), MemoryError("too large")])
@pytest.mark.parametrize("step", ["read", "write"])
def test_an_error_in_moving_bytes_fails_only_its_task(make, monkeypatch, step, error):
    real = getattr(loky_worker, step)

    def fail_for_large_messages(end, subject):
        if subject.in_message if step == "read" else len(subject[1]) > 100_000 or subject[2]:
            raise error
        return real(end, subject)

    monkeypatch.setattr(loky_worker, step, fail_for_large_messages)
    q = make(backend="loky")
    large, small = q.submit(bytes, bytes(1_000_000)), q.submit(abs, -1)
    with pytest.raises(callq.WorkerCrashed, match=r"could not be .*too large"):
        large.result()
    assert small.result() == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="a folder that is in use cannot be deleted")
def test_workers_start_from_a_deleted_folder(tmp_path):
    source = """
        import os, callq
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        with callq.TaskQueue(1, backend="loky", max_tasks_per_child=1) as q:
            assert q.submit(os.getpid).result() != q.submit(os.getpid).result()
            assert isinstance(q.submit(os.getcwd).exception(), FileNotFoundError)
    """
    run_script(tmp_path, source)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_crash_in_the_middle_of_a_reply_is_seen_while_a_fork_holds_the_pipe(make):
    def die_halfway():
        if ctypes.CDLL(None).fork() == 0:  # behind Python's back, so nothing is closed
            time.sleep(600)
        real = loky_worker.write
        loky_worker.write = lambda write, message: real(
            lambda data: write(data[:1000]) and os._exit(5), message
        )
        return bytes(1_000_000)

    assert make(backend="loky").submit(die_halfway).exception().exitcode == 5


def test_a_frozen_app_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(callq.Unsupported, match="frozen app"):
        callq.TaskQueue(backend="loky")
