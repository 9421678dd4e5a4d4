"""The caller's own threads and callbacks, at the moments that matter."""

import os
import threading
import time

import pytest
from support import wait_until

import callq
from callq.queue.lanes import Lane, WideningLane
from callq.testing.tasks import note


def in_a_thread(fn):
    thread = threading.Thread(target=fn)
    thread.start()
    thread.join()


@pytest.mark.parametrize("ending", ["shutdown", "kill_workers"])
def test_a_task_submitted_during_a_shutdown_still_ends(make, gate, monkeypatch, ending):
    def admit_then_submit():
        admit_arrivals()
        if threading.current_thread() is threading.main_thread() and not late:
            in_a_thread(lambda: late.append(q.submit(abs, -1)))

    q, late = make(), []
    q.submit(gate.hold)
    gate.wait_for()
    q.submit(abs, 0)  # with a backlog, a submit takes no lock
    admit_arrivals = q._engine._admit_arrivals
    monkeypatch.setattr(q._engine, "_admit_arrivals", admit_then_submit)
    q.shutdown(wait=False) if ending == "shutdown" else q.kill_workers()
    gate.open()
    q.shutdown()
    assert late[0].done()


def test_a_task_goes_before_less_urgent_ones_that_were_sent_ahead(make, gate, monkeypatch):
    monkeypatch.setattr("callq.scheduler.dispatch.STALL_SECONDS", 600)
    monkeypatch.setattr("callq.scheduler.core.AHEAD_SECONDS", 1e6)
    q = make()
    q.submit(gate.wait_for, "submitted")
    q.submit(gate.hold)
    for _ in range(300):
        q.options(priority=-1).submit(note, "later")
    gate.mark("submitted")
    gate.wait_for()
    first = q.submit(note, "first")
    gate.open()
    assert first.result() == ["first"]


def test_a_caller_that_polls_hands_back_to_the_driver(make):
    def polled_by_the_caller():
        q.submit(abs, 1).result()
        return threading.get_ident() in pollers

    q, pollers = make(2), set()
    poll = q._engine.backend.poll
    q._engine.backend.poll = lambda timeout: pollers.add(threading.get_ident()) or poll(timeout)
    q.ready().result()
    for call in [(time.sleep, 0.01), (print,), (int, "x"), (os._exit, 1)]:
        pollers.clear()
        wait_until(lambda: any(polled_by_the_caller() for _ in range(200)))
        q.submit(*call).exception(30)
        wait_until(q.submit(abs, 1).done)  # which polls nothing
    assert q.status().crashes == 1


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


def test_a_timeout_goes_ahead_of_waiting_callbacks(make, gate, monkeypatch):
    monkeypatch.setattr("callq.queue.lanes.PATIENCE", 600)  # so that no thread comes to help
    q, over = make(), threading.Event()
    q.submit(gate.hold).add_done_callback(lambda _: over.wait(60))
    gate.open()
    error = q.options(timeout=0.01).submit(time.sleep, 600).exception(30)
    over.set()
    assert isinstance(error, callq.TaskTimeout)


def test_a_timeout_follows_its_tasks_output(make, monkeypatch):
    class SlowStream(list):
        def write(self, text):
            time.sleep(0.05)
            self.append(text)

    def work():
        try:
            time.sleep(600)
        finally:
            print("tidied up")

    monkeypatch.setattr("callq.queue.actions._OUTPUT_SECONDS", 60)
    monkeypatch.setattr("sys.stdout", stream := SlowStream())
    assert isinstance(make().options(timeout=0.05).submit(work).exception(), callq.TaskTimeout)
    assert stream == ["[callq worker 0] tidied up\n"]


def test_a_callback_may_shut_down_its_own_session(make, gate):
    session, over = make().session(), threading.Event()
    session.submit(gate.hold).add_done_callback(lambda _: session.shutdown() or over.set())
    gate.open()
    assert over.wait(30)


def test_work_that_reaches_a_lane_as_it_closes_still_runs():
    def put_behind_the_end():
        wait_until(lambda: not lane._work.empty())
        lane.put(ran.append, "late")

    lane, ran, begun = Lane("test"), [], threading.Event()
    lane.start()
    lane.put(lambda: begun.set() or put_behind_the_end())
    begun.wait()
    lane.close()
    assert ran == ["late"]


def test_a_closing_lane_still_widens():
    lane, behind, waited = WideningLane("test", lambda: None), threading.Event(), []
    lane.start()
    lane.put(lambda: waited.append(behind.wait(30)))
    lane.put(behind.set)
    lane.close()
    assert waited == [True]
