"""The dead, the frozen and the cut-off are noticed. The busy and the slow are not."""

import ctypes
import os
import select
import signal
import subprocess
from contextlib import closing

import psutil
import pytest
from remote.rig import LIVENESS, PATIENCE, Proxy, hold_the_gil, outcome, running
from support import is_gone, script_command, wait_until

import callq

pytestmark = pytest.mark.slow

# With this, only an event can end a test in time, and never the limit.
NO_LIMIT = 3600


@pytest.fixture
def proxy(resources, port):
    return resources.enter_context(closing(Proxy(port)))


def test_a_killed_supervisor_costs_only_its_running_task(listen, worker, gate):
    q, doomed = listen(liveness=NO_LIMIT), worker()
    held, waiting = q.submit(gate.hold), q.submit(lambda: callq.current().attempt)
    gate.wait_for()
    pid = q.status().workers[0].pid
    doomed.kill()
    error = held.exception(PATIENCE)
    assert isinstance(error, callq.WorkerCrashed)
    assert "was lost with its connection" in str(error)
    wait_until(lambda: is_gone(pid))
    worker()
    assert waiting.result(PATIENCE) == 1


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
@pytest.mark.parametrize("direction", ["argument", "result"])
def test_a_death_in_the_middle_of_a_transfer_harms_no_other_task(
    listen, worker, port, resources, victim, direction
):
    slow = resources.enter_context(closing(Proxy(port, 20_000_000)))
    q, supervisor = listen(), worker(address=slow.address)
    pid, blob = q.submit(os.getpid).result(PATIENCE), bytes(10_000_000)
    large = q.submit(len, blob) if direction == "argument" else q.submit(bytes, len(blob))
    following = q.submit(abs, -1)
    wait_until(lambda: len(slow.carried) > 1_000_000)
    os.kill(pid if victim == "worker" else supervisor.pid, signal.SIGKILL)
    worker()
    if not isinstance(large.exception(PATIENCE), callq.WorkerCrashed):
        assert large.result() == (len(blob) if direction == "argument" else blob)
    assert following.result(PATIENCE) == 1


def test_a_frozen_worker_is_replaced(listen, worker):
    q = listen(liveness=LIVENESS)
    worker()
    frozen = q.submit(lambda: os.kill(os.getpid(), signal.SIGSTOP))
    assert f"was frozen for {LIVENESS} s" in str(frozen.exception(PATIENCE))
    assert q.submit(abs, -1).result(PATIENCE) == 1


def test_a_frozen_supervisor_is_given_up_and_its_late_reply_dropped(listen, worker, gate):
    def work():
        if callq.current().attempt == 1:
            gate.hold()
            gate.mark("replied")
        else:
            gate.wait_for("thawed")
        return callq.current().attempt

    q, frozen = listen(liveness=LIVENESS), worker()
    future = q.options(retries=1).submit(work)
    gate.wait_for()
    frozen.send_signal(signal.SIGSTOP)
    gate.open()
    gate.wait_for("replied")
    worker()
    wait_until(lambda: q.status().crashes and q.status().running)
    frozen.send_signal(signal.SIGCONT)
    assert outcome(frozen)[0] == 1
    gate.mark("thawed")
    assert (future.result(PATIENCE), q.status().crashes) == (2, 1)


def test_a_stalled_link_is_noticed_and_its_late_reply_ignored(listen, worker, proxy, gate):
    q, cut_off = listen(liveness=LIVENESS), worker(address=proxy.address)
    held = q.submit(gate.hold, "late")
    gate.wait_for("late")
    proxy.to_queue.clear()
    gate.open()
    assert f"was silent for {LIVENESS} s" in str(held.exception(PATIENCE))
    following = q.submit(str, "fresh")
    proxy.resume()
    code, stderr = outcome(cut_off)
    assert (code, following.done()) == (1, False)
    assert "connection to the queue was lost" in stderr
    worker()
    assert following.result(PATIENCE) == "fresh"


@pytest.mark.parametrize("result_bytes", [0, 50_000_000])
def test_a_worker_behind_a_stalled_link_exits(listen, worker, proxy, gate, result_bytes):
    q, cut_off = listen(liveness=LIVENESS), worker(address=proxy.address)
    future = q.submit(lambda: gate.hold() and bytes(result_bytes))
    gate.wait_for()
    pid = q.status().workers[0].pid
    proxy.stall()
    gate.open()
    assert isinstance(future.exception(PATIENCE), callq.WorkerCrashed)
    assert (outcome(cut_off)[0], is_gone(pid)) == (1, True)


def test_holding_the_gil_is_no_sign_of_death_on_either_side(listen, worker):
    q = listen(liveness=LIVENESS)
    worker()
    q.ready().result(PATIENCE)
    busy = q.submit(hold_the_gil(2 * LIVENESS + 1))
    assert busy.result(PATIENCE) == 0
    hold_the_gil(2 * LIVENESS + 1)()
    assert (q.submit(abs, -1).result(PATIENCE), q.status().crashes) == (1, 0)


def test_a_large_payload_on_a_slow_link_is_no_sign_of_death(listen, worker, port, resources):
    rate = 1_000_000
    slow = resources.enter_context(closing(Proxy(port, rate)))
    q, blob = listen(liveness=LIVENESS), os.urandom(5 * LIVENESS * rate // 2)
    worker(address=slow.address)
    assert q.submit(lambda data: data[::-1], blob).result(PATIENCE) == blob[::-1]
    assert q.status().crashes == 0


def test_a_worker_that_prints_faster_than_its_link_is_held_back(listen, worker, proxy, gate):
    def chatter():
        gate.hold()
        os.set_blocking(1, False)
        for megabytes in range(500):
            for _ in range(256):
                if not select.select([], [1], [], 1)[1]:
                    return gate.mark("held back") or megabytes
                os.write(1, b"x" * 4095 + b"\n")
        return gate.mark("held back")

    q = listen(output="discard")
    worker(address=proxy.address)
    future = q.submit(chatter)
    gate.wait_for()
    proxy.stall()
    gate.open()
    gate.wait_for("held back")
    proxy.resume()
    assert future.result(PATIENCE) is not None


@pytest.mark.parametrize(
    ("ending", "liveness"),
    [(signal.SIGKILL, NO_LIMIT), (signal.SIGSTOP, LIVENESS)],
)
def test_a_worker_in_c_code_exits_when_its_host_has_gone(
    worker, resources, tmp_path, address, ending, liveness
):
    script = f"""
        import ctypes, callq
        from callq_backends.zmq import ZmqBackend

        def stuck():
            print("stuck")
            ctypes.PyDLL(None).sleep(600)

        backend = ZmqBackend({address!r}, key_file="callq.key", liveness={liveness})
        callq.TaskQueue(1, backend=backend).submit(stuck).result()
    """
    argv, supervisor = script_command(tmp_path, script), worker()
    host = resources.enter_context(running(argv, cwd=tmp_path, stdout=subprocess.PIPE))
    assert b"stuck" in host.stdout.readline()
    (stuck,) = psutil.Process(supervisor.pid).children()
    host.send_signal(ending)
    assert (outcome(supervisor)[0], is_gone(stuck.pid)) == (1, True)


def test_a_task_in_c_code_can_be_killed_from_afar(listen, worker):
    def deaf():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).sleep(600)

    q = listen(grace=0.1)
    worker()
    assert isinstance(q.options(timeout=0.1).submit(deaf).exception(PATIENCE), callq.TaskTimeout)
    assert q.submit(abs, -1).result(PATIENCE) == 1
