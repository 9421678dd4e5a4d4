import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs.rig import redis_server
from support import wait_until

import callq
from callq.jobs import StoreError, StoreFull, SubscriptionLost
from callq.jobs.operations import Take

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
        (["appendfsync", "everysec"], "appendfsync everysec.*appendfsync always"),
        (["appendfsync", "no"], "appendfsync always"),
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
    assert admin.hget("callq:meta", "format") == b"3"
    admin.hset("callq:meta", "format", 4)
    before = {key: admin.dump(key) for key in admin.scan_iter()}
    for refused in (connect, queue.clear):
        with pytest.raises(StoreError, match="format 4, newer"):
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


def test_a_redis_that_will_not_say_how_it_syncs_is_accepted(tmp_path):
    with (
        redis_server(tmp_path, "--rename-command", "CONFIG", "") as server,
        callq.JobQueue("q", server.uri) as queue,
    ):
        assert queue.add_job("job")


def test_a_want_of_replicas_is_waited_out(queue, admin):
    admin.config_set("min-replicas-to-write", 1)
    with ThreadPoolExecutor() as threads:
        adding = threads.submit(queue.add_job, "job")
        wait_until(lambda: "errorstat_NOREPLICAS" in admin.info("errorstats"))
        admin.config_set("min-replicas-to-write", 0)
        assert queue.inspect(adding.result()).value == "job"


def user_with(admin, uri, rules):
    admin.execute_command("ACL", "SETUSER", "app", "reset", "on", ">pw", *rules.split())
    return uri.replace("//", "//app:pw@")


@pytest.mark.parametrize(("more", "volatile"), [("", True), ("+info", False)])
def test_a_user_without_dangerous_commands_can_do_everything(
    admin, uri, stack, caplog, more, volatile
):
    uri = user_with(admin, uri, f"~callq:* +@all -@dangerous {more}")
    queue = stack.enter_context(callq.JobQueue("q", uri, allow_volatile=volatile))
    news, future = queue.subscribe("news"), queue.submit("job")
    queue.mark_reset(queue.take(20)[0])
    queue.mark_done(queue.take(20)[0], queue.publish("message", "news"))
    assert (future.result(20), news.get(20), queue.stats().done) == (1, "message", 1)
    assert (queue.requeue(), queue.clear(), caplog.text) == (0, 0, "")


@pytest.mark.parametrize(
    ("rules", "advice"),
    [
        ("~* +@all -@dangerous", "`+info` in the ACL"),
        ("~* +@all -@scripting", "`+evalsha` in the ACL"),
        ("~* +@all -time", "`+time` in the ACL"),
        ("~other:* +@all", "`~callq:*` in the ACL"),
    ],
)
def test_a_user_is_told_what_to_allow(admin, uri, rules, advice):
    with pytest.raises(StoreError, match=re.escape(advice)):
        callq.JobQueue("q", user_with(admin, uri, rules))


def test_a_user_who_cannot_read_notices_polls_and_is_told(admin, uri, stack, caplog):
    queue = stack.enter_context(callq.JobQueue("q", user_with(admin, uri, "~* +@all -xread")))
    future = queue.submit("job")
    wait_until(lambda: "`+xread` in the ACL" in caplog.text)
    queue.mark_done(*queue.take())
    assert future.result(20) == "job"


@pytest.mark.parametrize("witness", ["the store", "the client"])
def test_a_step_back_of_its_clock_strands_no_job(queue, connect, admin, witness):
    """The skew puts the leases' clock an hour ahead, so removing it is that step."""
    admin.hset("callq:meta", "skew", 3600)
    queue.add_job("job", key="key")
    queue._client.store.run(Take(queue.name, "abc", 0.3))  # Nobody renews this.
    admin.hdel("callq:meta", "skew", *["seen"] * (witness == "the client"))
    consumer = queue if witness == "the client" else connect()
    assert consumer.take(timeout=20) == ("key", "job")


def test_a_message_is_stored_once_and_only_until_all_have_read_it(queue, admin):
    def stored():
        return sum(admin.memory_usage(key, samples=0) for key in admin.scan_iter())

    subscriptions = [queue.subscribe("news") for _ in range(10)]
    queue.publish(bytes(1_000_000), "news")
    assert 1_000_000 < stored() < 1_500_000
    for news in subscriptions:
        assert (news.get(20), news.get(0)) == (bytes(1_000_000), None)
    assert stored() < 100_000
