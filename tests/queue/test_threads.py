"""The caller's own threads and callbacks, at the moments that matter."""

import concurrent.futures
import threading
import time
from fractions import Fraction

import pytest
from support import wait_until

import callq
from callq.queue.executors import ElasticExecutor


def test_a_progress_callback_that_is_being_added_holds_nothing_up(make, gate):
    def work():
        callq.current().progress("half")
        return gate.hold()

    future, seen = make().submit(work), []
    wait_until(lambda: future.progress)
    future.add_progress_callback(lambda value: gate.open() or seen.append(future.result(30)))
    assert seen == ["task"]


def test_a_slow_progress_callback_skips_to_the_latest_values(make, gate):
    def work():
        gate.hold()
        for n in range(6):
            callq.current().progress(n)
            time.sleep(0.06)

    def show(value):
        wait_until(lambda: not q.status().running)
        seen.append(value)

    q, seen = make(), []
    future = q.submit(work)
    future.add_progress_callback(show)
    gate.open()
    future.result()
    assert len(seen) <= 4 and seen[-1] == 5


def test_a_slow_progress_callback_delays_no_other_task(make, gate):
    q, over = make(), threading.Event()
    future = q.submit(lambda: callq.current().progress(gate.hold()))
    future.add_progress_callback(lambda _: over.wait(60))
    gate.open()
    assert q.submit(lambda: print("next") or [1]).result(30) == [1]
    assert not future.done()
    over.set()


def test_a_timeout_goes_ahead_of_waiting_callbacks(make, gate):
    q, over = make(), threading.Event()
    q.submit(gate.hold).add_done_callback(lambda _: over.wait(60))
    gate.open()
    error = q.options(timeout=0.01).submit(time.sleep, 600).exception(30)
    over.set()
    assert isinstance(error, callq.TaskTimeout)


def test_a_timeout_follows_its_tasks_output(make, monkeypatch):
    class SlowStream(list):
        def write(self, text):
            time.sleep(0.02)
            self.append(text)

    def work():
        try:
            time.sleep(600)
        finally:
            print("tidied up")

    monkeypatch.setattr("sys.stdout", stream := SlowStream())
    assert isinstance(make().options(timeout=0.05).submit(work).exception(), callq.TaskTimeout)
    assert stream == ["[callq worker 0] tidied up\n"]


def test_a_callback_may_shut_down_its_own_session(make, gate):
    session, over = make().session(), threading.Event()
    session.submit(gate.hold).add_done_callback(lambda _: session.shutdown() or over.set())
    gate.open()
    assert over.wait(30)


def test_a_closing_executor_still_grows():
    executor, behind, waited = ElasticExecutor("test"), threading.Event(), []
    executor.put(lambda: waited.append(behind.wait(30)))
    executor.put(behind.set)
    executor.close()
    assert waited == [True]


@pytest.mark.parametrize("ending", ["shutdown", "kill_workers"])
def test_tasks_that_race_with_a_shutdown_are_refused_or_end(make, ending):
    def submit_until_refused():
        with pytest.raises(RuntimeError, match="after shutdown"):
            while True:
                futures.append(q.submit(abs, -1))
                time.sleep(0)

    for _ in range(10):
        q, futures = make(backend="thread"), []
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            racers = [threads.submit(submit_until_refused) for _ in range(3)]
            wait_until(futures.__len__)
            getattr(q, ending)()
        q.shutdown()
        assert [racer.result() for racer in racers] == [None] * 3
        assert all(future.done() for future in futures)


def test_results_and_timeouts_arrive_however_many_callbacks_block(make, gate):
    def block(_):
        blocked.append(q.submit(Fraction, 1, 3).result())  # which needs unpickling
        release.wait(100)

    q, blocked, release = make(2), [], threading.Event()
    q.broadcast(gate.hold)
    for n in range(300):
        q.submit(abs, n).add_done_callback(block)
    gate.open()
    try:
        wait_until(lambda: len(blocked) == 300, 90)
        assert q.submit(Fraction, 1, 2).result(30) == Fraction(1, 2)
        error = q.options(timeout=0.01).submit(time.sleep, 600).exception(30)
        assert isinstance(error, callq.TaskTimeout)
    finally:
        release.set()


def test_cancelling_runs_the_callbacks_before_it_returns(make, gate):
    q, seen = make(), []
    q.submit(gate.hold)
    waiting = q.submit(abs, 1)
    waiting.add_done_callback(lambda _: seen.append(threading.current_thread()))
    assert waiting.cancel()
    assert seen == [threading.current_thread()]
