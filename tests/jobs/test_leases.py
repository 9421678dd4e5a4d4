"""Who counts as alive, with real processes."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from jobs.rig import Program, Proxy, on_stores
from support import is_gone, wait_until

import callq
from callq.backend import WORKER_VARIABLE
from callq.jobs import LeaseLost
from callq.jobs.rules import LAPSED

# Redis and HTTP share the code that shows life.
one_store_of_each_kind = on_stores("sqlite", "http")


def test_a_consumer_keeps_its_job_while_it_holds_the_gil(queue, run):
    queue.add_job("long")
    consumer = run(
        """
        job_id, _ = queue.take()
        print("taken")
        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # PyDLL keeps the GIL.
        queue.mark_done(job_id)
        print("done")
        """,
        lease=1,
    )
    assert consumer.hear() == "taken"
    assert queue.take(timeout=1.5) is None
    consumer.tell()
    assert consumer.hear() == "done"


@one_store_of_each_kind
def test_a_delayed_job_and_a_long_one_each_run_once(connect):
    consumers, runs = [connect(lease=1) for _ in range(3)], []
    consumers[0].add_job({"name": "delayed", "takes": 0}, delay=1.3)
    consumers[0].add_job({"name": "long", "takes": 1.3})

    def consume(queue):
        while queue.stats().done < 2:
            with queue.pop(timeout=0.05) as job:
                if job:
                    runs.append(job["name"])
                    time.sleep(job["takes"])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(consume, consumers))
    assert sorted(runs) == ["delayed", "long"]


def test_a_killed_consumers_job_comes_back_though_its_fork_lives(queue, run):
    job_id = queue.add_job("job")
    consumer = run(
        """
        queue.take()
        if os.fork() == 0:
            queue.add_job("from the fork", delay=1000)
            print(os.getpid())
        sys.stdin.read()
        """,
        lease=0.3,
    )
    fork = int(consumer.hear())
    helpers = {child.pid for child in psutil.Process(consumer.process.pid).children()} - {fork}
    consumer.kill()
    assert queue.take(timeout=30) == (job_id, "job")
    assert not is_gone(fork)
    assert queue.inspect(job_id).errors == [LAPSED]
    wait_until(lambda: all(map(is_gone, helpers)))


@one_store_of_each_kind
def test_a_fork_neither_settles_nor_drops_its_parents_job(queue, run):
    queue.add_jobs(["parent's", "fork's"])
    consumer = run(
        """
        with queue.pop():
            if os.fork() == 0:
                with queue.pop() as job:
                    print(job)
                sys.exit()
            os.wait()
            print(queue.take(timeout=1.2))
        print(queue.stats().done)
        """,
        lease=1,
    )
    assert [consumer.hear() for _ in range(3)] == ["fork's", "None", "2"]


@pytest.mark.slow
def test_a_job_that_kills_its_consumers_dies_and_later_jobs_run(queue, run):
    queue.add_job("poison", key="poison")
    queue.add_job("wholesome")
    source = """
        with queue.pop() as job:
            print(job)
            if job == "poison":
                os._exit(1)
        """
    heard = []
    for _ in range(4):
        consumer = run(source, lease=0.1, max_attempts=3)
        heard.append(consumer.hear())
        consumer.process.wait()
        wait_until(lambda: queue.stats().held == 0)
    assert heard == ["poison"] * 3 + ["wholesome"]
    assert [(job.id, len(job.errors)) for job in queue.jobs("dead")] == [("poison", 3)]


@one_store_of_each_kind
@pytest.mark.parametrize(
    ("source", "attempts"),
    [
        ("with queue.pop(): signal.raise_signal(signal.SIGINT)", 0),
        ("queue.take(); signal.raise_signal(signal.SIGINT)", 0),
        ("queue.take(); del queue", 1),
    ],
)
def test_a_program_that_ends_returns_its_job_at_once(queue, run, source, attempts):
    job_id = queue.add_job("job")
    run(f"signal.signal(signal.SIGINT, signal.default_int_handler)\n{source}").process.wait()
    job = queue.inspect(job_id)
    assert (job.state, job.attempts) == ("waiting", attempts)


def test_a_consumer_behind_a_stalled_link_loses_its_job_and_its_say(remote, name, stack):
    proxy = stack.enter_context(Proxy(remote))
    cut_off = stack.enter_context(callq.JobQueue(name, proxy.uri, lease=0.3))
    other = stack.enter_context(callq.JobQueue(name, remote.uri))
    job_id = other.add_job("job")
    cut_off.take()
    proxy.flowing.clear()
    assert other.take(timeout=30) == (job_id, "job")
    proxy.flowing.set()
    with pytest.raises(LeaseLost):
        cut_off.mark_done(job_id, "late")
    other.mark_done(job_id, "in time")
    assert other.future(job_id).result(30) == "in time"


def test_a_heartbeat_process_that_is_killed_is_replaced(shared_http, name, stack):
    queue = stack.enter_context(callq.JobQueue(name, shared_http.uri))
    queue.add_job("job")
    source = "queue.take(); print('taken'); sys.stdin.read()"
    consumer = stack.enter_context(Program(source, name, shared_http.uri, lease=2))
    assert consumer.hear() == "taken"
    [heartbeat] = psutil.Process(consumer.process.pid).children()
    os.kill(heartbeat.pid, signal.SIGKILL)
    assert queue.take(timeout=2.3) is None


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a shell does the killing")
def test_a_heartbeat_process_ends_with_its_consumer_even_if_it_cannot_run(shared_http, name, stack):
    source = "queue.take(); print('asked'); sys.stdin.read()"
    consumer = stack.enter_context(Program(source, name, shared_http.uri))
    assert consumer.hear() == "asked"
    [heartbeat] = psutil.Process(consumer.process.pid).children()
    stack.callback(lambda: is_gone(heartbeat.pid) or heartbeat.kill())
    assert WORKER_VARIABLE in heartbeat.environ()
    heartbeat.suspend()
    wait_until(lambda: heartbeat.status() == psutil.STATUS_STOPPED)
    consumer.kill()
    wait_until(lambda: is_gone(heartbeat.pid))


def test_closing_leaves_no_process_thread_or_descriptor(uri, run):
    program = run(
        """
        import psutil, threading
        def footprint():
            process = psutil.Process()
            return process.num_fds(), threading.active_count(), process.children()
        queue.close()
        before = footprint()
        future, news = queue.submit(1), queue.subscribe("news")
        queue.take()
        queue.close()
        print(footprint() == before, queue.publish(1, "news"))
        del queue, future, news
        print(footprint() == before)
        """
    )
    assert [program.hear(), program.hear()] == ["True 0", "True"]


def test_closing_ends_a_take_that_is_waiting(queue):
    answers = []
    taker = threading.Thread(target=lambda: answers.append(queue.take(timeout=None)))
    taker.start()
    wait_until(lambda: queue.close() or answers)
    taker.join()
    assert answers == [None]
