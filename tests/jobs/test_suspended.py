"""A SQLite store whose lock another process holds."""

import fcntl
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs.rig import callq_server, holding_the_lock

import callq
from callq.jobs import StoreUnavailable
from callq.jobs.stores.sqlite import locks

pytestmark = pytest.mark.slow


@pytest.fixture
def uri(tmp_path):
    return str(tmp_path / "jobs.db")


def test_every_transaction_and_close_waits_for_the_one_lock(run, uri):
    program = run(
        """
        callq.jobs.stores.sqlite.locks.STALL = 600
        print("ready")
        for action in (lambda: queue.add_job(1), queue.close):
            input()
            action()
            print("did it")
        """
    )
    assert program.hear() == "ready"
    for _ in range(2):
        with open(f"{uri}-lock", "r+") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX, 1, 0)
            program.tell()
            assert program.is_silent_for(0.15)
        assert program.hear() == "did it"


@pytest.mark.parametrize("through", ["file", "server"])
def test_take_keeps_to_its_timeout_and_other_calls_name_the_holder(uri, tmp_path, stack, through):
    place = uri if through == "file" else stack.enter_context(callq_server(tmp_path, store=uri)).uri
    patient = stack.enter_context(callq.JobQueue("q", place, reconnect=600))
    hasty = stack.enter_context(callq.JobQueue("q", place, reconnect=0.2))
    patient.add_job("first", key="first")
    with ThreadPoolExecutor() as threads:
        with holding_the_lock(uri) as holder:
            adding = threads.submit(patient.add_job, "second", key="second")
            taking = threads.submit(hasty.take, None)
            assert (patient.take(timeout=0.2), patient.take()) == (None, None)
            with pytest.raises(StoreUnavailable, match=f"process {holder.pid} holds the lock"):
                hasty.add_job("refused")
            assert not (adding.done() or taking.done())
        assert (taking.result(), adding.result()) == (("first", "first"), "second")
    assert [job.id for job in patient.jobs()] == ["second"]


def test_opening_forking_and_closing_do_not_wait_for_ever(run, connect, uri):
    program = run(
        """
        queue.add_job("job")
        queue.take()
        print("ready")
        input()
        if os.fork() == 0:
            os._exit(0)
        queue.close()
        """
    )
    assert program.hear() == "ready"
    with holding_the_lock(uri) as holder:
        program.tell()
        assert program.process.wait() == 0
        with pytest.raises(StoreUnavailable, match=f"process {holder.pid} "):
            connect(reconnect=0)
    assert connect().stats().held == 1


def test_a_consumer_that_is_stopped_in_a_transaction_loses_nothing(queue, run):
    queue.add_jobs([1, 2])
    consumer = run(
        """
        from callq.jobs.stores.sqlite.space import DiskSpace
        DiskSpace.allocate = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)  # just before COMMIT
        print(queue.take()[0])
        os._exit(0)
        """
    )
    os.waitid(os.P_PID, consumer.process.pid, os.WSTOPPED)
    assert queue.take(timeout=0.1) is None
    consumer.process.send_signal(signal.SIGCONT)
    assert len({consumer.hear(), queue.take(timeout=20)[0]}) == 2


def test_take_does_not_mistake_a_long_write_for_an_empty_queue(queue, uri, monkeypatch):
    """The waiter's every look finds the file newly written, as during a large transaction."""
    queue.add_job("job", key="key")
    monkeypatch.setattr(locks, "_last_written", lambda path: time.monotonic_ns())
    with ThreadPoolExecutor() as threads:
        with holding_the_lock(uri):
            taking = threads.submit(queue.take)
            with pytest.raises(TimeoutError):
                taking.result(2 * locks.STALL)
        assert taking.result() == ("key", "job")


def test_take_waits_for_a_holder_that_is_running_but_has_yet_to_write(queue, run):
    queue.add_job("job", key="key")
    holder = run(
        """
        def compute():
            print("locked")
            end = time.monotonic() + 1.5
            while time.monotonic() < end:
                pass
        queue._client.store._file.exclusively(compute)
        """
    )
    assert holder.hear() == "locked"
    assert queue.take() == ("key", "job")
