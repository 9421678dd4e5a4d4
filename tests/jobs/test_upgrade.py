"""Stores that earlier formats wrote. Each folder's write.py says what they hold."""

import shutil
from pathlib import Path

import pytest
from jobs.rig import callq_server, redis_server
from support import slow

from callq import TaskInterrupted
from callq.jobs import JobFailed, JobNotFound, JobStatus
from callq.jobs.rules import LAPSED


def of_format(number):
    return pytest.mark.parametrize("old", [number], indirect=True)


@pytest.fixture(params=[1, 2], ids="format{}".format)
def old(request):
    return Path(__file__).parent / f"format{request.param}"


@pytest.fixture
def name():
    return "old"


@pytest.fixture(params=["sqlite", "redis", slow("http")])
def uri(request, old, tmp_path, stack):
    if request.param == "redis":
        pytest.importorskip("redis")
        # A log may begin with a snapshot.
        shutil.copy(old / "redis.rdb", tmp_path / "appendonly.aof")
        return stack.enter_context(redis_server(tmp_path)).uri
    file = shutil.copy(old / "jobs.db", tmp_path)
    if request.param == "sqlite":
        return file
    pytest.importorskip("aiohttp")
    return stack.enter_context(callq_server(tmp_path, store=file)).uri


def test_every_job_and_result_is_there_and_goes_on(queue, connect, old):
    done = queue.stats().done
    assert done == {"format1": 1, "format2": 2}[old.name]
    taken = [queue.take(timeout=20) for _ in range(3)]
    assert taken[0] == ("urgent", ["é", [5]])
    assert dict(taken[1:]) == {"held": {"n": 3}, "waiting": {"n": 4, "blob": b"\xff\0"}}
    held = queue.inspect("held")
    assert (held.attempts, held.errors) == (2, [LAPSED])
    for job_id, _ in taken:
        queue.mark_done(job_id, job_id)
    assert queue.future("held").result(20) == "held"
    assert queue.future("done").result(20) == {"answer": 42}
    assert (queue.inspect("delayed").state, queue.inspect("delayed").value) == ("delayed", {"n": 6})
    queue.close()
    stats = connect().stats()
    assert (stats.waiting, stats.delayed, stats.held, stats.dead, stats.done) == (
        0,
        1,
        0,
        1,
        done + 3,
    )


def test_an_old_result_can_be_polled_and_collected(queue):
    status = queue.status("done")
    assert (status.state, status.result, status.failures) == ("done", {"answer": 42}, [])
    assert queue.future("done").result(0) == {"answer": 42}
    with pytest.raises(JobNotFound):
        queue.status("done")


def test_collecting_an_old_result_spares_the_next_with_its_key(queue):
    future = queue.future("done")
    queue.add_job("again", key="done", priority=99)
    queue.mark_done(queue.take()[0], "new")
    assert (future.result(0), queue.status("done").result) == ({"answer": 42}, "new")


def test_an_old_job_can_be_watched_and_cancelled(queue):
    future = queue.future("delayed")
    assert (future.done(), queue.status("delayed")) == (False, JobStatus("delayed"))
    assert future.cancel() and queue.future("delayed").cancelled()


@of_format(2)
def test_progress_stops_and_the_details_of_errors_are_kept(queue):
    assert [queue.status(key).progress for key in ("done", "held")] == ["all of it", "half"]
    assert queue.future("cancelled").cancelled()
    assert isinstance(queue.future("interrupted").exception(0), TaskInterrupted)
    assert [(each.headline, bool(each.time)) for each in queue.status("dead").failures] == [
        ("reset in plain words", True),
        ("ExceptionGroup: two went wrong: ValueError: one", True),
    ]


@of_format(1)
def test_a_dead_jobs_errors_get_headlines_and_are_joined_by_new_ones(queue):
    with pytest.raises(JobFailed, match="two went wrong"):
        queue.future("dead").result(20)
    queue.requeue("dead")
    assert [queue.take()[0], queue.take()] == ["urgent", ("dead", {"n": 2})]
    queue.mark_reset("dead", OSError("new"))
    assert [(each.headline, bool(each.time)) for each in queue.inspect("dead").failures] == [
        ("reset in plain words", False),
        ("ExceptionGroup: two went wrong (2 sub-exceptions)", False),
        ("OSError: new", True),
    ]


@of_format(1)
def test_a_topic_that_had_a_subscriber_starts_afresh(queue):
    news = queue.subscribe("news")
    assert (queue.publish("new", "news"), news.get(20), news.get(0)) == (1, "new", None)
