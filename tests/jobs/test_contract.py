"""What a queue does, checked alike on every store."""

import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from support import slow, wait_until

from callq.jobs import (
    DuplicateJob,
    JobNotFound,
    LeaseLost,
    PayloadError,
)

pytestmark = [
    pytest.mark.parametrize("uri", ["sqlite", "redis", "http", slow("http_redis")], indirect=True),
    pytest.mark.usefixtures("warm"),
]


def drain(queue):
    values = []
    while taken := queue.take():
        values.append(taken[1])
        queue.mark_done(taken[0])
    return values


def counts(queue):
    stats = queue.stats()
    return stats.waiting, stats.delayed, stats.held, stats.dead, stats.done


def test_a_job_passes_through_each_state(queue):
    assert queue.take() is None
    job_id = queue.add_job({"seed": 1, "blob": b"\xff\0", "text": "é"})
    assert (queue.count(), counts(queue)) == (1, (1, 0, 0, 0, 0))
    assert queue.take() == (job_id, {"seed": 1, "blob": b"\xff\0", "text": "é"})
    assert (queue.count(), counts(queue)) == (0, (0, 0, 1, 0, 0))
    assert queue.take() is None
    queue.mark_done(job_id)
    assert counts(queue) == (0, 0, 0, 0, 1)


def test_first_in_first_out_within_a_priority(queue):
    priorities = [0, 5, -1, 2**53, 2**53 - 1] * 3
    for index, priority in enumerate(priorities):
        queue.add_job(index, key=f"key-{99 - index}", priority=priority)
    expected = sorted(range(15), key=lambda index: -priorities[index])
    assert [job.priority for job in queue.jobs()] == sorted(priorities, reverse=True)
    assert drain(queue) == expected


def test_a_job_that_is_put_back_keeps_its_place(queue):
    queue.add_jobs(["a", "b"])
    queue.take()
    queue.mark_reset()
    assert drain(queue) == ["a", "b"]


def test_a_delayed_job_waits_and_then_has_its_priority(queue):
    queue.add_job("much later", delay=1000)
    assert (queue.take(), queue.count(), counts(queue)) == (None, 1, (0, 1, 0, 0, 0))
    queue.add_job("plain")
    start = time.monotonic()
    queue.add_job("urgent", priority=1, delay=0.1)
    wait_until(lambda: queue.stats().waiting == 2)
    assert time.monotonic() - start >= 0.1
    assert drain(queue) == ["urgent", "plain"]


def test_take_waits_for_its_timeout_or_a_job(queue, connect):
    start = time.monotonic()
    assert queue.take(timeout=0.05) is None
    assert time.monotonic() - start >= 0.05
    with ThreadPoolExecutor() as threads:
        taking = threads.submit(queue.take, timeout=None)
        job_id = connect().add_job("late")
        assert taking.result() == (job_id, "late")


def test_a_key_is_a_duplicate_while_waiting_or_held(queue):
    assert queue.add_job("first", key=7) == "7"
    with pytest.raises(DuplicateJob, match="'7'"):
        queue.add_job("second", key="7")
    assert queue.take() == ("7", "first")
    with pytest.raises(DuplicateJob):
        queue.add_job("third", key=7)
    queue.mark_done(7)
    queue.add_job("fourth", key=7)
    assert drain(queue) == ["fourth"]


def test_bulk_adds_keep_their_order_across_batches(queue):
    ids = queue.add_jobs(index for index in range(10_050))
    assert queue.count() == len(set(ids)) == 10_050
    assert [job.id for job in queue.jobs(limit=20_000)] == ids
    assert queue.inspect(ids[-1]).value == 10_049
    assert queue.add_jobs([]) == []
    assert queue.clear() == 10_050


def test_a_bulk_add_reports_duplicates_and_adds_the_rest(connect):
    queue = connect(max_attempts=1)
    queue.add_jobs(["dies", "old"], keys=["dead", "waiting"])
    queue.take()
    queue.mark_reset()
    with pytest.raises(DuplicateJob) as raised:
        queue.add_jobs([1, 2, 3, 4, 5], keys=["waiting", "dead", "new", "new", "dead"])
    assert raised.value.keys == ["waiting", "new", "dead"]
    assert counts(queue) == (3, 0, 0, 0, 0)
    assert drain(queue) == ["old", 2, 3]


def test_one_bad_value_adds_nothing(queue):
    with pytest.raises(PayloadError, match=r"values\[1\]\['tags'\] has the type set"):
        queue.add_jobs([{"tags": []}, {"tags": {1}}])
    assert queue.count() == 0


def test_a_large_payload_arrives_whole(queue):
    blob = bytes(range(256)) * 20_000
    queue.add_jobs([blob, blob[1:]])
    assert drain(queue) == [blob, blob[1:]]


def test_oldest_wait_looks_at_every_priority(queue):
    assert queue.stats().oldest_wait == 0
    added = queue.inspect(queue.add_job("old")).added
    queue.add_job("new", priority=1)
    age = time.time() - added
    assert age <= queue.stats().oldest_wait <= time.time() - added


def test_clear_empties_one_queue_only(queue, connect, name):
    others = [connect(f"{name}{suffix}") for suffix in (":b", ":jobs", "*", "' OR 1 --", " ü\n")]
    for each in [queue, *others]:
        each.add_jobs(["a", "b"], keys=["a", "b"])
    queue.add_job("delayed", delay=100)
    queue.take()
    assert queue.clear() == 3
    assert counts(queue) == (0, 0, 0, 0, 0)
    with pytest.raises(LeaseLost):
        queue.mark_done("a")
    assert others[2].clear() == 2
    assert [each.count() for each in others] == [2, 2, 0, 2, 2]


def test_pop_finishes_the_job_or_gives_none(queue):
    queue.add_job({})
    with queue.pop() as job:
        assert job == {}
    with queue.pop() as job:
        assert job is None
    assert counts(queue) == (0, 0, 0, 0, 1)


@pytest.mark.parametrize(
    ("error", "attempts"), [(ValueError("bad"), 1), (SystemExit(0), 1), (KeyboardInterrupt(), 0)]
)
def test_pop_puts_the_job_back_on_any_exception(queue, error, attempts):
    job_id = queue.add_job("job")
    with pytest.raises(type(error)), queue.pop():
        raise error
    job = queue.inspect(job_id)
    assert (job.state, job.attempts, len(job.errors)) == ("waiting", attempts, attempts)
    assert all(type(error).__name__ in text for text in job.errors)


def test_ctrl_c_just_as_the_store_gives_a_job_costs_no_attempt(queue):
    job_id, store = queue.add_job("job"), queue._client.store

    def interrupted(*arguments):
        del store.run
        store.run(*arguments)
        raise KeyboardInterrupt

    store.run = interrupted
    with pytest.raises(KeyboardInterrupt):
        queue.take()
    assert queue.take() == (job_id, "job")
    assert queue.inspect(job_id).attempts == 1


def test_pop_keeps_the_error_when_the_job_was_lost_meanwhile(queue):
    queue.add_job("job")
    with pytest.raises(SystemExit), queue.pop():
        queue.clear()
        sys.exit(1)


def test_only_the_holder_settles_a_job(queue, connect):
    job_id, other = queue.add_job("job"), connect()
    queue.take()
    for refused in (other.mark_done, other.mark_reset, other.release):
        with pytest.raises(LeaseLost):
            refused(job_id)
    queue.mark_reset(job_id)
    other.take()
    with pytest.raises(LeaseLost):
        queue.mark_done(job_id)
    other.mark_done(job_id)


def test_a_former_holder_is_refused_even_in_the_same_object(queue):
    queue.add_job("first", key="key")
    queue.take()
    queue.clear()
    queue.add_job("second", key="key")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(queue.take).result() == ("key", "second")
        with pytest.raises(LeaseLost):
            queue.mark_done("key")
        thread.submit(queue.mark_done, "key").result()


def test_the_id_is_needed_when_several_jobs_are_held(queue):
    with pytest.raises(LeaseLost, match="no job is held"):
        queue.mark_reset()
    queue.add_jobs([1, 2])
    queue.take(), queue.take()
    with pytest.raises(ValueError, match="2 jobs are held"):
        queue.mark_reset()


def test_repeated_failures_back_off_and_end_on_the_dead_list(connect):
    queue = connect(max_attempts=3)
    job_id = queue.add_job({"n": 1})
    queue.take()
    queue.mark_reset(error="one")
    assert queue.take() == (job_id, {"n": 1})
    start = time.monotonic()
    queue.mark_reset(error="two \udc80")
    assert queue.take(timeout=30) == (job_id, {"n": 1})
    assert time.monotonic() - start >= 0.5
    queue.mark_reset(error=ValueError("three" + "!" * 100_000))
    assert (queue.take(), counts(queue)) == (None, (0, 0, 0, 1, 0))
    [dead] = queue.jobs("dead")
    assert (dead.id, dead.attempts, dead.errors[:2]) == (job_id, 3, ["one", "two \\udc80"])
    assert dead.errors[2].startswith("ValueError: three") and len(dead.errors[2]) < 10_000
    assert queue.inspect(job_id).value == {"n": 1}


def test_dead_jobs_are_requeued_or_discarded(connect):
    queue = connect(max_attempts=1)
    for key in queue.add_jobs(range(4), keys="abcd"):
        queue.take()
        assert not queue.discard(key)
        queue.mark_reset()
    assert [job.id for job in queue.jobs("dead")] == list("dcba")
    assert queue.requeue("b") == 1
    assert (queue.inspect("b").state, queue.inspect("b").attempts) == ("waiting", 0)
    with pytest.raises(JobNotFound):
        queue.requeue("b")
    assert queue.discard("c")
    with pytest.raises(JobNotFound):
        queue.inspect("c")
    assert queue.requeue() == 2
    assert [job.id for job in queue.jobs()] == list("abd")


def test_the_limit_is_the_consumers_or_else_the_producers(connect):
    connect(max_attempts=1).add_jobs([1, 2], keys=["a", "b"])
    for consumer in (connect(), connect(max_attempts=2)):
        consumer.take()
        consumer.mark_reset()
    assert [consumer.inspect(key).state for key in "ab"] == ["dead", "waiting"]


def test_release_gives_the_attempt_back(connect):
    queue = connect(max_attempts=1)
    job_id = queue.add_job("job")
    queue.take()
    assert queue.inspect(job_id).attempts == 1
    queue.release()
    assert queue.inspect(job_id).attempts == 0
    assert drain(queue) == ["job"]


def test_closing_puts_held_jobs_back_and_the_queue_reopens(queue):
    job_id = queue.add_job("job")
    queue.take()
    queue.close()
    assert queue.inspect(job_id).state == "waiting"
    assert drain(pickle.loads(pickle.dumps(queue))) == ["job"]


def test_threads_share_a_queue_and_no_job(queue):
    queue.add_jobs(range(100))
    with ThreadPoolExecutor(4) as threads:
        shares = list(threads.map(drain, [queue] * 4))
    assert sorted(value for share in shares for value in share) == list(range(100))


def test_a_message_reaches_each_present_subscriber_of_its_topic(queue, connect, name):
    assert queue.publish("too early", "news") == 0
    first, second = queue.subscribe("news"), connect().subscribe("news")
    strangers = [queue.subscribe("news:sport"), connect(f"{name}-2").subscribe("news")]
    assert [queue.publish({"n": n}, topic="news") for n in range(2)] == [2, 2]
    assert first.get(30) == {"n": 0}
    queue.publish({"n": 2}, "news")
    assert [next(first), next(first), first.get(0)] == [{"n": 1}, {"n": 2}, None]
    assert [second.get(30)["n"] for _ in range(3)] == [0, 1, 2]
    assert [stranger.get(0) for stranger in strangers] == [None, None]
    first.close()
    assert (queue.publish("last", "news"), list(first)) == (1, [])


def test_a_subscription_with_a_timeout_ends_after_what_had_arrived(queue):
    with queue.subscribe("news", timeout=0) as news:
        queue.publish("a", "news"), queue.publish("b", "news")
        assert list(news) == ["a", "b"]
    assert list(queue.subscribe("news", timeout=0.02)) == []
    assert queue.publish("c", "news") == 0


def test_an_rpc_reply_waits_for_its_caller(queue):
    assert [queue.publish(n, "rpc-1") for n in (1, 2)] == [0, 0]
    replies = queue.subscribe("rpc-1")
    queue.publish(3, "rpc-1")
    assert [replies.get(30) for _ in range(3)] == [1, 2, 3]


def test_a_slow_subscriber_misses_nothing_while_others_come_and_go(queue):
    slow = queue.subscribe("news")
    for number in range(3):
        with queue.subscribe("news") as quick:
            queue.publish(number, "news")
            assert (quick.get(30), quick.get(0)) == (number, None)
    assert [slow.get(0) for _ in range(4)] == [0, 1, 2, None]
    late = queue.subscribe("news")
    queue.publish(3, "news")
    assert (slow.get(30), late.get(30), late.get(0)) == (3, 3, None)


def test_each_failure_keeps_its_type_message_and_time(connect):
    queue, start = connect(max_attempts=2), time.time()
    job_id = queue.add_job("job")
    for error in (KeyError("frame"), "in words\nand more"):
        queue.take()
        queue.mark_reset(error=error)
    first, second = queue.inspect(job_id).failures
    assert (first.type, first.message, first.text) == ("KeyError", "'frame'", "KeyError: 'frame'")
    assert (second.headline, second.text) == ("in words", "in words\nand more")
    assert start <= first.time <= second.time <= time.time()


@pytest.mark.parametrize("way", ["pop", "mark_reset", "close"])
def test_a_job_whose_result_cannot_be_stored_is_not_run_again(queue, way):
    job_id = queue.add_job("job")
    with pytest.raises(PayloadError), queue.pop() if way == "pop" else nullcontext(queue.take()):
        queue.mark_done(result={1})
    if way != "pop":
        getattr(queue, way)()
    job = queue.inspect(job_id)
    assert (job.state, job.attempts) == ("dead", 1)
    assert job.failures[0].headline.startswith("PayloadError: result has the type set")
