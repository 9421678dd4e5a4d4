"""The futures of jobs, checked alike on every store."""

import asyncio
import sys
import threading
from concurrent.futures import CancelledError, Future, wait

import pytest
from jobs.rig import on_stores

import callq
from callq.jobs import DuplicateJob, JobFailed, PayloadError, ResultLost, Stats, StoreError

pytestmark = [on_stores("sqlite", "redis", "http", "http_redis"), pytest.mark.usefixtures("warm")]


def test_futures_get_results_in_any_order(queue, connect):
    futures, consumer = [queue.submit(index) for index in range(30)], connect()
    for job_id, index in reversed([consumer.take() for _ in futures]):
        consumer.mark_done(job_id, index)
    assert all(isinstance(future, Future) for future in futures)
    assert [future.result(30) for future in futures] == list(range(30))


def test_pop_answers_a_future_with_none_or_a_result(queue):
    futures = [queue.submit("a"), queue.submit("b")]
    with queue.pop():
        pass
    with queue.pop():
        queue.mark_done(result={"ok": True})
    assert [future.result(30) for future in futures] == [None, {"ok": True}]


def test_a_result_waits_for_a_future_that_comes_later_and_is_collected_once(queue, connect):
    job_id = queue.add_job("job")
    queue.take()
    with pytest.raises(PayloadError, match=r"result\[0\]"):
        queue.mark_done(job_id, [object()])
    queue.mark_done(job_id, 42)
    assert connect().future(job_id).result(30) == 42
    assert isinstance(queue.future(job_id).exception(30), ResultLost)


def test_a_reused_key_never_gets_the_earlier_result(queue):
    for result in ("stale", None):
        queue.add_job("job", key="key")
        queue.take()
        queue.mark_done("key", result)
    assert isinstance(queue.future("key").exception(30), ResultLost)


def test_an_uncollected_result_expires(connect):
    queue = connect(result_ttl=0.01)
    job_id = queue.add_job("job")
    queue.take()
    queue.mark_done(job_id, "result")
    assert queue.take(timeout=0.03) is None
    with pytest.raises(ResultLost, match="expired"):
        queue.future(job_id).result(30)
    assert connect().result_ttl == 7 * 24 * 3600


def test_every_future_ends(connect):
    queue = connect(max_attempts=1)
    dies, cleared = queue.submit("dies"), queue.submit("cleared")
    queue.take()
    queue.mark_reset(error="out of memory")
    with pytest.raises(JobFailed, match="out of memory"):
        dies.result(30)
    queue.clear()
    assert isinstance(cleared.exception(30), ResultLost)
    orphan = queue.submit("outlives the queue")
    queue.close()
    assert isinstance(orphan.exception(0), StoreError)
    assert "callq-results" not in [thread.name for thread in threading.enumerate()]
    assert queue.count() == 1


def test_a_callback_that_exits_strands_no_other_future(queue, caplog):
    exits, other = queue.submit("a"), queue.submit("b")
    exits.add_done_callback(lambda _: sys.exit())
    for result in "AB":
        queue.mark_done(queue.take()[0], result)
    assert (exits.result(30), other.result(30)) == ("A", "B")
    assert "SystemExit" in caplog.text


def test_cancel_removes_a_job_that_was_never_taken(queue):
    started, unstarted = queue.submit("a"), queue.submit("b")
    queue.take()
    assert (started.cancel(), unstarted.cancel(), unstarted.cancel()) == (False, True, True)
    assert wait([unstarted], timeout=30).done == {unstarted}
    with pytest.raises(CancelledError):
        unstarted.result()
    assert queue.stats() == Stats(held=1)


def test_more_futures_and_larger_results_than_fit_in_one_look_all_arrive(queue, connect):
    ids = queue.add_jobs(range(300))
    for job_id, number in [queue.take() for _ in ids]:
        queue.mark_done(job_id, bytes(5_000_000) if number < 3 else number)
    futures = list(map(connect().future, ids))
    assert [future.result(20) for future in futures] == [bytes(5_000_000)] * 3 + [*range(3, 300)]


def test_a_future_can_be_awaited_and_outlasts_a_coroutine_that_gives_up(connect):
    queue = connect(max_attempts=1)
    good, bad, cancelled = (queue.submit(job) for job in "abc")

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(good, 0.01)
        queue.mark_done(queue.take()[0], "result")
        queue.mark_reset(queue.take()[0], "broken")
        cancelled.cancel()
        return await asyncio.gather(good, bad, cancelled, return_exceptions=True)

    result, *errors = asyncio.run(main())
    assert (result, [*map(type, errors)]) == ("result", [JobFailed, asyncio.CancelledError])


def test_running_is_true_exactly_while_the_job_is_held(queue, connect):
    future, consumer, seen = queue.submit("job"), connect(), []
    for step in (consumer.take, consumer.mark_reset, consumer.take, consumer.mark_done):
        seen.append(future.running())
        step()
    assert [*seen, future.running()] == [False, True, False, True, False]


def test_interrupt_cancels_a_job_that_awaits_another_attempt(queue, connect):
    future = queue.submit("job")
    queue.mark_reset(queue.take()[0])
    assert (future.cancel(), future.interrupt(), future.cancelled()) == (False, True, True)
    assert queue.stats() == Stats()


@pytest.mark.parametrize("end", ["mark_reset", "release", "close"])
def test_an_interrupted_job_is_never_offered_again(queue, connect, end):
    future, consumer = queue.submit("job"), connect()
    consumer.take()
    assert future.interrupt() and future.running()
    getattr(consumer, end)()
    assert isinstance(future.exception(20), callq.TaskInterrupted)
    assert queue.stats() == Stats()


def test_an_interrupted_job_that_finishes_anyway_gives_its_result(queue):
    future = queue.submit("job")
    queue.take()
    future.interrupt()
    queue.mark_done(result="made it")
    assert future.result(20) == "made it"


@pytest.mark.parametrize(("attempts", "error"), [(1, JobFailed), (5, callq.TaskInterrupted)])
def test_a_future_ends_when_a_lease_does_though_no_consumer_is_left(queue, run, attempts, error):
    future = queue.submit("job")
    consumer = run("queue.take(); print('taken'); input()", lease=1, max_attempts=attempts)
    assert consumer.hear() == "taken"
    if error is callq.TaskInterrupted:
        future.interrupt()
    consumer.kill()
    assert isinstance(future.exception(20), error)


def test_submit_takes_a_key_and_each_use_gets_its_own_result(queue):
    futures = []
    for number in range(10):
        futures.append(queue.submit(number, key="poster"))
        with pytest.raises(DuplicateJob, match="poster"):
            queue.submit("again", key="poster")
        queue.mark_done(*queue.take())
    assert [(each.job_id, each.result(20)) for each in futures] == [
        ("poster", n) for n in range(10)
    ]


def test_a_program_that_ends_on_its_result_leaves_none_in_the_store(queue, run):
    producer = run("print(queue.submit('job').result(60))")
    job_id, _ = queue.take(timeout=60)
    queue.mark_done(job_id, "result")
    assert (producer.hear(), producer.process.wait()) == ("result", 0)
    assert isinstance(queue.future(job_id).exception(20), ResultLost)


def test_a_late_reply_about_a_keys_last_job_does_not_end_its_next(queue):
    first = queue.submit(1, key="poster")
    queue.mark_done(*queue.take())
    assert first.result(20) == 1
    collector, futures = first._collector, []
    collector.join()
    run = collector.client.store.run

    def run_then_submit(operation):
        del collector.client.store.run
        reply = run(operation)
        futures.append(queue.submit(2, key="poster"))
        return reply

    # The collector's thread may pick an id just before another thread ends that future.
    collector.client.store.run = run_then_submit
    collector._read(["poster"])
    queue.mark_done(*queue.take())
    assert futures[0].result(20) == 2
