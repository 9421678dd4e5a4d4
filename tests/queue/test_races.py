"""Faults at awkward moments, many times over."""

import concurrent.futures
import os
import random
import signal
import subprocess
import time

import pytest
from support import is_gone, wait_until

import callq
from callq.testing.tasks import note

pytestmark = pytest.mark.slow


def test_an_interrupt_never_hits_the_next_task(make, backend):
    def spin(value):
        until = time.perf_counter() + 0.001
        while time.perf_counter() < until:
            callq.current().progress(value)
        return value

    q, chance = make(backend=backend), random.Random(1)
    pid = q.submit(os.getpid).result()
    for n in range(1000 if backend == "subprocess" else 150):
        first, second = q.submit(spin, "first"), q.submit(spin, n)
        time.sleep(chance.uniform(0, 0.002))
        if first.interrupt():
            assert first.cancelled() or isinstance(first.exception(), callq.TaskInterrupted)
        else:
            assert first.result() == "first"
        assert second.result() == n
    assert q.submit(os.getpid).result() == pid


def test_a_kill_during_a_large_transfer_costs_at_most_that_task(make, backend):
    q, chance, blob = make(2, backend=backend), random.Random(2), bytes(50_000_000)
    victim, other = q.options(worker=0), q.options(worker=1)
    for _ in range(20):
        for call in [(len, blob), (bytes, len(blob))]:
            pid = victim.submit(os.getpid).result()
            large, after = victim.submit(*call), victim.submit(abs, -1)
            time.sleep(chance.uniform(0, 0.02))
            os.kill(pid, signal.SIGKILL)
            errors = [future.exception() for future in (large, after) if future.exception()]
            assert [type(error) for error in errors] in ([], [callq.WorkerCrashed])
            assert other.submit(abs, -2).result() == 2


@pytest.mark.parametrize("backend", ["subprocess", "zmq"])
def test_replies_sent_just_before_a_crash_still_arrive(make, backend):
    def work(n):
        return n if n < 60 else os._exit(3)

    q = make(backend=backend)
    for _ in range(4):
        futures = [q.submit(work, n) for n in range(61)]
        assert [future.result() for future in futures[:60]] == list(range(60))
        assert futures[60].exception().exitcode == 3


def test_terminating_in_the_middle_of_large_results(make, backend):
    q = make(4, backend=backend)
    q.ready().result()
    pids = [worker.pid for worker in q.status().workers]
    futures = [q.submit(bytes, 20_000_000) for _ in range(40)]
    futures[0].result()
    q.terminate_workers()
    q.shutdown()
    assert not concurrent.futures.wait(futures, 0).not_done
    assert all(map(is_gone, pids))


def test_workers_come_and_go_and_each_task_runs_once(make, tmp_path):
    def record(n):
        with open(tmp_path / "ran", "a") as file:
            print(n, file=file)

    q, chance, futures = make(4, idle_timeout=0.02), random.Random(3), []
    for n in range(200):
        futures.append(q.submit(record, n))
        time.sleep(chance.uniform(0.015, 0.025))
    assert [future.result() for future in futures] == [None] * 200
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(200))
    wait_until(lambda: not q.status().workers)
    assert q.status().crashes == 0


def test_the_minimum_and_a_sessions_worker_stay(make):
    floor, tied = make(3, min_workers=2, idle_timeout=0.01), make(2, idle_timeout=0.01)
    session = tied.session()
    session.submit(note, 1)
    floor.ready().result(), tied.ready().result()
    wait_until(lambda: (len(floor.status().workers), len(tied.status().workers)) == (2, 1))
    assert session.submit(note, 2).result() == [1, 2]
    session.close()
    wait_until(lambda: not tied.status().workers)
    assert len(floor.status().workers) == 2


def test_a_timeout_ends_the_tasks_commands_but_not_an_earlier_tasks(make, tmp_path):
    def start_helper():
        callq.current().state.helper = subprocess.Popen(["sleep", "600"])

    def run_commands():
        os.chdir(tmp_path)
        os.system("trap '' TERM; sleep 600 & echo $! > orphan")
        os.system("sleep 600")

    q = make(grace=100)
    q.submit(start_helper)
    error = q.options(timeout=1).submit(run_commands).exception()
    assert isinstance(error, callq.TaskTimeout)
    wait_until(lambda: is_gone(int((tmp_path / "orphan").read_text())))
    assert q.submit(lambda: callq.current().state.helper.poll()).result() is None


def test_an_interrupt_waits_for_an_import_to_finish(make, gate, tmp_path, monkeypatch):
    source = f"import pathlib, time\npathlib.Path({str(gate.folder)!r}, 'task.mark').touch()\n"
    (tmp_path / "slow_module.py").write_text(source + "time.sleep(0.3)")
    monkeypatch.syspath_prepend(tmp_path)
    q = make(grace=100)
    future = q.submit(exec, "import slow_module, time; time.sleep(600)", {})
    gate.wait_for()
    future.interrupt()
    assert isinstance(future.exception(), callq.TaskInterrupted)
    assert q.submit(eval, "'slow_module' in __import__('sys').modules", {}).result()
