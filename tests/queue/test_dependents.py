"""Futures as arguments, beyond what the contract says of them."""

import asyncio
import decimal
import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import numpy as np
import pytest
from support import run_script, wait_until

import callq
from callq.testing.contract.keys import count
from callq.testing.tasks import Model


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ending", ["result", "error", "cancel"])
def test_a_long_chain_needs_no_recursion_and_no_thread_for_each(make, workers, ending):
    q, start, error = make(workers), Future(), KeyError()
    q.ready().result()  # without pidfds, each worker's launch starts a thread
    last, threads = start, threading.active_count()
    for _ in range(5000):
        last = q.submit(int.__add__, last, 1)
    assert q.status().pending == 5000 and threading.active_count() <= threads + 1
    if ending == "result":
        start.set_result(0)
        assert last.result() == 5000
    elif ending == "error":
        start.set_exception(error)
        assert last.exception() is error
    else:
        start.cancel()
        wait_until(last.cancelled)
    assert q.status().pending == 0


def test_the_finished_parts_of_a_graph_are_freed(make, gate):
    q, start, never = make(), Future(), Future()
    middle = q.submit(np.ones, start)
    last = q.submit(lambda _, gate: gate.hold(), middle, gate)
    unwanted = q.submit(print, middle, never)
    start.set_result(3)
    references = [weakref.ref(each) for each in (start, middle, middle.result(), unwanted)]
    gate.wait_for()
    unwanted.cancel()
    del start, middle, unwanted
    wait_until(lambda: gc.collect() >= 0 and not any(each() is not None for each in references))
    assert last.running()


def test_a_result_is_pickled_once_for_all_that_await_it(make):
    pickled = []

    class Counted:
        def __reduce__(self):
            pickled.append(1)
            return int, ()

    q, slow = make(), Future()
    tasks = [q.submit(abs, slow) for _ in range(20)]
    slow.set_result(Counted())
    assert [task.result() for task in tasks] == [0] * 20 and pickled == [1]


@pytest.mark.parametrize("make_value", [lambda: [1, 2, 3], lambda: np.full(100_000, 6e-5)])
def test_an_edit_of_a_result_does_not_reach_the_tasks_that_awaited_it(make, make_value):
    q = make()
    with ThreadPoolExecutor(1) as threads:
        for pause, executor in itertools.product([0, 1e-4, 2e-3] * 10, (q, threads)):
            first = executor.submit(lambda pause: time.sleep(pause) or make_value(), pause)
            second = q.submit(np.sum, first)
            first.result()[:] = [0]
            assert second.result() == pytest.approx(6)


def test_an_inputs_callback_may_wait_for_the_task(make, gate):
    q, seen = make(2), Future()
    first = q.submit(gate.hold)
    first.add_done_callback(lambda _: seen.set_result(second.result()))
    second = q.submit(str.upper, first)
    gate.open()
    assert seen.result(30) == "TASK"


def test_a_keys_state_outlasts_its_ttl_while_a_task_of_it_awaits_an_input(make, gate):
    def keep():
        callq.current().session.model = Model("b", gate)

    q, slow = make(), Future()
    first = q.session("a", ttl=0.2).submit(lambda: gate.hold() and count())
    held = q.session("a", ttl=0.2).submit(lambda _: count(), slow)
    gate.open()
    first.result()
    q.session("b", ttl=0.4).submit(keep)
    gate.wait_for("freed b")  # so the time has passed
    slow.set_result(0)
    assert held.result() == 2


def test_a_cancelled_item_does_not_end_a_map(make):
    (cancelled := Future()).cancel()
    results = make().map(abs, [cancelled, -2])
    with pytest.raises(CancelledError):
        next(results)
    assert list(results) == [2]


def test_the_program_ends_though_tasks_await_streams_that_nobody_reads(tmp_path):
    source = """
        import itertools, callq
        queues = [callq.TaskQueue(1), callq.TaskQueue(1)]
        streams = [q.stream(itertools.count) for q in queues]
        tasks = [q.submit(str, stream.future) for q, stream in zip(queues, streams[::-1])]
    """
    run_script(tmp_path, source)


def test_the_task_has_the_globals_and_settings_of_its_submit(make):
    script = {"__name__": "script", "decimal": decimal}
    exec("RATE = 1\ndef read(_): return RATE, decimal.getcontext().prec", script)
    q, slow = make(), Future()
    with decimal.localcontext(prec=3):
        task = q.submit(script["read"], slow)
    script["RATE"] = 2
    slow.set_result(script["read"])  # which reaches the new value
    assert task.result() == (1, 3)


def test_a_result_may_be_a_handle(make):
    q, shared, model = make(), Future(), Future()
    task = q.submit(lambda *args: args, shared, model)
    shared.set_result(q.share([1]))
    model.set_result(q.resource(dict, a=2))
    del shared, model
    assert task.result() == ([1], {"a": 2})


def test_a_future_anywhere_else_is_refused(make):
    q, done, holder = make(), Future(), Future()
    done.set_result(1)
    holder.set_result([done])
    script = {"__name__": "script", "done": done}
    for refused in (
        q.setup(print, done),
        q.submit(lambda: done.result()),
        q.submit(eval("lambda: done", script)),
        q.submit(print, holder),
    ):
        with pytest.raises(callq.SerializationError, match="only among a task's arguments"):
            refused.result()

    async def of_asyncio():
        return q.submit(print, asyncio.get_running_loop().create_future()).exception()

    assert "must be awaited" in str(asyncio.run(of_asyncio()))


def test_max_pending_counts_it_at_submit_and_never_refuses_it_later(make, gate):
    q, slow = make(max_pending=2), Future()
    tasks = [q.submit(abs, slow) for _ in range(2)]
    with pytest.raises(callq.QueueFull):
        q.submit(abs, slow)
    q.ready().result()
    tasks += [q.submit(gate.hold) for _ in range(3)]
    slow.set_result(-1)
    wait_until(lambda: q.status().pending == 4 and not q._client.dependents.held)
    gate.open()
    assert [task.result() for task in tasks[:2]] == [1, 1]


def test_a_stream_that_nobody_reads_holds_up_nothing(make):
    def endless(_):
        while True:
            yield

    q, slow = make(), Future()
    dropped, unread = q.stream(endless, slow).future, q.stream(endless, slow)
    threading.Thread(
        target=lambda: wait_until(lambda: q._client.closing) and slow.set_result(0)
    ).start()
    q.shutdown()
    assert (dropped.status, unread.future.status) == ("cancel", "cancel")


def test_a_dropped_queue_and_the_programs_end_wait_for_it(tmp_path):
    source = """
        import time, callq
        cpu = callq.TaskQueue(1)
        callq.TaskQueue(1).submit(print, "done", cpu.submit(time.sleep, 0.5))
    """
    assert "done None" in run_script(tmp_path, source).stdout


def test_an_error_in_the_block_cancels_what_still_awaits_an_input():
    with pytest.raises(KeyError), callq.TaskQueue(1) as q:
        task = q.submit(abs, Future())
        raise KeyError
    assert task.cancelled()
