"""Looking at a job changes nothing, and only taking its result collects it."""

import asyncio
import signal
import threading
import weakref
from concurrent.futures import wait

import pytest
from jobs.rig import on_stores, report_progress
from support import wait_until

import callq
from callq.jobs import JobNotFound, JobStatus, ResultLost

pytestmark = pytest.mark.usefixtures("warm")


def finish(queue, result):
    queue.mark_done(queue.take()[0], result)


def is_stored(queue, job_id):
    try:
        return bool(queue.status(job_id))
    except JobNotFound:
        return False


@on_stores("sqlite", "redis", "http", "http_redis")
def test_status_follows_a_job_from_first_to_last(connect):
    queue, page = connect(max_attempts=1), connect()
    assert page.status(queue.add_job("later", delay=1000)) == JobStatus("delayed")
    queue.add_job("job", key=7)
    assert page.status(7) == JobStatus("waiting")
    queue.take()
    report_progress(queue, {"percent": 0})
    assert page.status(7) == JobStatus("held", {"percent": 0})
    queue.mark_reset(error=OSError("flaked"))
    failures = queue.inspect(7).failures
    assert [each.headline for each in failures] == ["OSError: flaked"]
    assert page.status(7) == JobStatus("dead", {"percent": 0}, None, failures)
    queue.requeue()
    queue.take()
    assert page.status(7) == JobStatus("held", None, None, failures)
    report_progress(queue, 0)
    queue.mark_done(result=[b"\xff"])
    assert [page.status(7), queue.status(7)] == [JobStatus("done", 0, [b"\xff"], failures)] * 2
    assert page.future(7).result(0) == [b"\xff"]
    assert not is_stored(queue, 7)


def test_status_raises_for_what_is_not_stored(queue, connect):
    submitted, added = queue.submit("job").job_id, queue.add_job("job")
    finish(queue, None)
    finish(queue, None)
    assert queue.status(submitted) == JobStatus("done")
    assert not is_stored(queue, added) and not is_stored(queue, "never")
    (future := queue.submit("job")).cancel()
    with pytest.raises(JobNotFound, match="it was cancelled"):
        queue.status(future.job_id)
    expiring = queue.add_job("job")
    finish(connect(result_ttl=0.01), "result")
    wait_until(lambda: not is_stored(queue, expiring))


def test_clearing_a_job_does_not_bring_back_its_keys_earlier_result(queue):
    queue.add_job(1, key="key")
    finish(queue, "earlier")
    queue.add_job(2, key="key")
    assert queue.status("key") == JobStatus("waiting")
    queue.clear()
    assert not is_stored(queue, "key")


def test_a_new_future_shows_the_present_state(queue, connect):
    job_id = queue.add_job("job")
    queue.take()
    report_progress(queue, "half")
    future = connect().future(job_id)
    assert (future.progress, future.done(), future.running()) == ("half", False, True)
    queue.mark_done(result="result")
    future = connect().future(job_id)
    assert (future.done(), future.progress) == (True, "half")
    assert isinstance(queue.future("never").exception(0), ResultLost)


def test_no_look_at_a_future_collects_its_result(queue, connect, run):
    future, called = queue.submit("job"), threading.Event()
    future.add_done_callback(lambda _: called.set())
    with pytest.raises(TimeoutError):
        future.result(0)
    finish(queue, "result")
    assert wait([future], 20).done and called.wait(20) and future.exception() is None
    assert run(f"print(queue.future({future.job_id!r}).done())").process.wait() == 0
    queue.close()
    assert connect().status(future.job_id).result == "result"
    assert future.result() == future.result() == "result"
    assert not is_stored(connect(), future.job_id)


def test_await_collects_a_result_unless_it_gives_up(queue, connect):
    future, page = queue.submit("job"), connect()

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)
        finish(queue, "result")
        assert future.exception(20) is None and is_stored(page, future.job_id)
        assert await future == "result" and not is_stored(page, future.job_id)

    asyncio.run(main())


def test_every_future_that_a_queue_has_for_a_job_gets_its_result(queue):
    first = queue.submit("job")
    finish(queue, "result")
    assert (queue.future(first.job_id).result(0), first.result(20)) == ("result", "result")


def test_a_dropped_future_is_no_longer_watched_unless_it_has_a_callback(queue):
    dropped, called = weakref.ref(queue.submit("a")), threading.Event()
    queue.submit("b").add_done_callback(lambda _: called.set())
    wait_until(lambda: dropped() is None)
    for result in "AB":
        finish(queue, result)
    assert called.wait(20)


def test_collecting_spares_the_result_of_a_later_job_with_the_key(queue, connect):
    first, other = queue.submit(1, key="key"), connect()
    finish(other, "same")
    wait([first], 20)
    other.add_job(2, key="key")
    finish(other, "same")
    assert first.result() == "same"
    assert other.status("key").result == "same"


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_future_never_takes_a_later_job_with_its_key_for_its_own(queue, connect, is_finished):
    first, other = queue.submit(1, key="key"), connect()
    with first._collector._lock:  # Its thread sees nothing of what happens meanwhile.
        finish(other, "first")
        other.add_job(2, key="key")
        assert not (first.cancel() or first.interrupt())
        other.take()
        assert not first.running()
        if is_finished:
            other.mark_done(result="second")
        first._collector._read(["key"])
    with pytest.raises(ResultLost, match="replaced"):
        first.result(20)
    assert other.status("key").state == ("done" if is_finished else "held")


@on_stores("sqlite")
def test_results_that_were_read_are_given_though_the_store_has_stalled(own_service, stack):
    queue = stack.enter_context(callq.JobQueue("q", own_service.uri, reconnect=1000))
    futures = [queue.submit(number) for number in range(3)]
    for _ in futures:
        queue.mark_done(*queue.take())
    wait(futures, 20)
    own_service.process.send_signal(signal.SIGSTOP)
    assert [future.result() for future in futures] == [0, 1, 2]
    own_service.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not any(is_stored(queue, future.job_id) for future in futures))
