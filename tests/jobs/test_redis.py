import pytest
from jobs.rig import redis_server

import callq
from callq.jobs import StoreError, StoreFull, SubscriptionLost

redis = pytest.importorskip("redis")


@pytest.fixture
def server(tmp_path):
    with redis_server(tmp_path) as service:
        yield service


@pytest.fixture
def uri(server):
    return server.uri


@pytest.fixture
def admin(uri):
    with redis.Redis.from_url(uri, protocol=2) as client:
        yield client


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (["appendonly", "no"], "appendonly yes"),
        (["maxmemory", "1gb", "maxmemory-policy", "allkeys-lru"], "maxmemory-policy noeviction"),
    ],
)
def test_a_redis_that_would_lose_jobs_is_refused_unless_intended(connect, admin, settings, advice):
    admin.config_set(*settings)
    with pytest.raises(StoreError, match=f"{advice}.*allow_volatile=True"):
        connect()
    assert admin.dbsize() == 0
    assert connect(allow_volatile=True).add_job("job")


def test_a_newer_format_is_refused_untouched(queue, connect, admin):
    queue.add_job("job")
    assert admin.hget("callq:meta", "format") == b"2"
    admin.hset("callq:meta", "format", 3)
    before = {key: admin.dump(key) for key in admin.scan_iter()}
    for refused in (connect, queue.clear):
        with pytest.raises(StoreError, match="format 3, newer"):
            refused()
    assert {key: admin.dump(key) for key in admin.scan_iter()} == before


def test_a_full_redis_refuses_jobs_but_can_be_drained(queue, connect, admin):
    ids = queue.add_jobs(range(3))
    admin.config_set("maxmemory", 1)
    with pytest.raises(StoreFull, match="out of memory"):
        queue.add_job("one too many")
    consumer = connect()
    for job_id in ids:
        consumer.take()
        consumer.mark_done(job_id)
    assert consumer.take() is None


def test_a_password_is_used_and_never_shown(uri, admin):
    admin.config_set("requirepass", "p@ss")
    with pytest.raises(StoreError, match="refused the password") as raised:
        callq.JobQueue("q", uri.replace("//", "//:hunter2@"))
    assert "hunter2" not in str(raised.value)
    with callq.JobQueue("q", uri.replace("//", "//:p%40ss@")) as queue:
        assert queue.count() == 0


def test_what_a_finished_job_leaves_behind_expires(queue, admin):
    queue.add_job("job")
    queue.take()
    queue.mark_done(result="uncollected")
    news = queue.subscribe("news")
    queue.publish(1, "news"), queue.publish(1, "rpc-1")
    lifetimes = {key.decode().replace(queue.name, "Q"): admin.ttl(key) for key in admin.scan_iter()}
    lasting = {key for key, seconds in lifetimes.items() if seconds < 0}
    assert lasting == {"callq:meta", "callq:queues", f"callq:{len(queue.name)}:Q:counters"}
    assert max(lifetimes.values()) == pytest.approx(7 * 24 * 3600, abs=120)
    admin.delete(*admin.keys("*:subscription:*"))
    with pytest.raises(SubscriptionLost):
        news.get(0)
