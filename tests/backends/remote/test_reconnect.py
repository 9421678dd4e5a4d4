"""`callq worker --reconnect`, and the log of a queue that has no worker."""

import os
import signal
from contextlib import closing

import pytest
from remote.rig import LIVENESS, PATIENCE, Proxy, outcome
from support import is_gone, wait_until

import callq
from callq.cli import main
from callq.scheduler import absence
from callq.testing.tasks import note


def test_one_supervisor_serves_one_queue_after_another_with_new_workers(listen, worker):
    supervisor = worker("--reconnect")
    for turn in range(3):
        with listen() as q:
            assert q.submit(note, turn).result(PATIENCE) == [turn]
            assert q.submit(os.getppid).result() == supervisor.pid
    supervisor.terminate()
    assert outcome(supervisor)[0] == 0


@pytest.mark.slow
def test_it_dials_again_after_a_loss_and_its_late_reply_is_never_used(
    listen, worker, port, resources, gate
):
    def work():
        if callq.current().attempt == 1:
            gate.hold()
        return callq.current().attempt, os.getppid()

    link = resources.enter_context(closing(Proxy(port)))
    q, supervisor = listen(liveness=LIVENESS), worker("--reconnect", address=link.address)
    future = q.options(retries=1).submit(work)
    gate.wait_for()
    old = q.status().workers[0].pid
    link.stall()
    gate.open()
    wait_until(lambda: is_gone(old) and q.status().crashes)
    link.resume()
    assert future.result(PATIENCE) == (2, supervisor.pid)


def test_sigterm_drains_it_for_good(listen, worker, gate):
    q, supervisor = listen(), worker("--reconnect")
    running = q.submit(gate.hold)
    gate.wait_for()
    supervisor.send_signal(signal.SIGTERM)
    wait_until(lambda: q.status().workers[0].state == "stopping")
    gate.open()
    assert (running.result(PATIENCE), outcome(supervisor)[0]) == ("task", 0)


def test_a_wrong_key_ends_it_all_the_same(listen, worker, tmp_path):
    other = tmp_path / "other.key"
    assert main(["keygen", str(other)]) == 0
    listen()
    code, stderr = outcome(worker("--reconnect", key=other))
    assert (code, "wrong key" in stderr) == (1, True)


def test_a_queue_that_has_lost_its_worker_says_so(listen, worker, gate, caplog, monkeypatch):
    monkeypatch.setattr(absence, "FIRST_PAUSE", 0.05)
    q, supervisor = listen(), worker()
    q.submit(gate.hold)
    waiting = q.submit(abs, -1)
    gate.wait_for()
    caplog.clear()
    supervisor.kill()
    wait_until(lambda: caplog.text.count("tasks waiting and no worker") > 1)
    assert "Start one with `callq worker`" in caplog.text
    worker()
    assert waiting.result(PATIENCE) == 1
