"""Stores that format 1 wrote. format1/write.py says what they hold."""

import shutil
from pathlib import Path

import pytest
from jobs.rig import callq_server, redis_server

from callq.jobs import JobFailed
from callq.jobs.rules import LAPSED

OLD = Path(__file__).parent / "format1"


@pytest.fixture
def name():
    return "old"


@pytest.fixture(params=["sqlite", "redis", "http"])
def uri(request, tmp_path, stack):
    if request.param == "redis":
        pytest.importorskip("redis")
        shutil.copy(
            OLD / "redis.rdb", tmp_path / "appendonly.aof"
        )  # A log may begin with a snapshot.
        return stack.enter_context(redis_server(tmp_path)).uri
    file = shutil.copy(OLD / "jobs.db", tmp_path)
    if request.param == "sqlite":
        return file
    pytest.importorskip("aiohttp")
    return stack.enter_context(callq_server(tmp_path, store=file)).uri


def test_every_job_and_result_is_there_and_goes_on(queue, connect):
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
    assert (stats.waiting, stats.delayed, stats.held, stats.dead, stats.done) == (0, 1, 0, 1, 4)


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


def test_a_topic_that_had_a_subscriber_starts_afresh(queue):
    news = queue.subscribe("news")
    assert (queue.publish("new", "news"), news.get(20), news.get(0)) == (1, "new", None)
