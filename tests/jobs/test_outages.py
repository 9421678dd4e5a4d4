"""Servers that restart, pause or lose a reply."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from jobs.rig import Program, Proxy, callq_server, redis_server

import callq
from callq.jobs import StoreFull, StoreUnavailable
from callq.jobs.operations import Add, Renew, Take

pytestmark = pytest.mark.slow


def test_a_client_rides_out_a_restart(own_service, stack):
    queue = stack.enter_context(callq.JobQueue("q", own_service.uri))
    future, news = queue.submit("before"), queue.subscribe("news")
    held, _ = queue.take()
    own_service.kill()
    with ThreadPoolExecutor() as threads:
        adding = threads.submit(queue.add_job, "during")
        own_service.start()
        queue.mark_done(held, "result")
        assert queue.inspect(adding.result()).value == "during"
    assert (future.result(30), queue.count()) == ("result", 1)
    assert (queue.publish("after", "news"), news.get(30)) == (1, "after")


def assert_full_lease_after(outage, service, stack):
    """The holder is killed, so only the grant can keep its job."""
    queue = stack.enter_context(callq.JobQueue("q", service.uri))
    queue.take()
    job_id = queue.add_job("job")
    source = "queue.take(); print('taken'); sys.stdin.read()"
    holder = stack.enter_context(Program(source, "q", service.uri, lease=0.8))
    assert holder.hear() == "taken"
    outage_ends = outage(holder)
    assert queue.take(timeout=30) == (job_id, "job")
    assert time.monotonic() - outage_ends >= 0.8


def test_a_restart_grants_holders_a_full_lease(own_service, stack):
    def restart(holder):
        own_service.kill()
        holder.kill()
        time.sleep(0.8)
        ends = time.monotonic()
        own_service.start()
        return ends

    assert_full_lease_after(restart, own_service, stack)


def test_a_pause_of_the_server_that_outlasts_a_lease_grants_holders_a_full_lease(tmp_path, stack):
    pytest.importorskip("aiohttp")
    server = stack.enter_context(callq_server(tmp_path))

    def pause(holder):
        server.process.send_signal(signal.SIGSTOP)
        holder.kill()
        time.sleep(1.2)
        ends = time.monotonic()
        server.process.send_signal(signal.SIGCONT)
        return ends

    assert_full_lease_after(pause, server, stack)


def test_a_renewal_that_waits_for_a_stalled_redis_is_in_time(tmp_path, stack):
    pytest.importorskip("redis")
    server = stack.enter_context(redis_server(tmp_path))
    queue = stack.enter_context(callq.JobQueue("q", server.uri))
    queue.add_job("job")
    queue.take(), queue.release()  # Starts the heartbeat process before the lease below runs.
    store = queue._client.store
    store.run(Take("q", "a", 1.0))
    server.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        taking = threads.submit(queue.take)
        time.sleep(1.1)
        server.process.send_signal(signal.SIGCONT)
        assert taking.result() is None
    store.run(Renew("q", ["a"]))
    assert queue.stats().held == 1


@pytest.mark.parametrize("service", ["redis", "http", "http_redis"])
def test_a_request_whose_reply_is_lost_acts_once(request, service, name, stack):
    proxy = stack.enter_context(Proxy(request.getfixturevalue(f"shared_{service}")))
    queue = stack.enter_context(callq.JobQueue(name, proxy.uri))
    news = queue.subscribe("news")

    def losing_reply(operation, action, *arguments, **options):
        proxy.lose_reply_to, lost = operation, proxy.replies_lost
        answer = action(*arguments, **options)
        assert proxy.replies_lost == lost + 1
        return answer

    assert losing_reply(b"add", queue.add_job, "first", key="a") == "a"
    losing_reply(b"add", queue.add_job, "second")
    assert losing_reply(b"take", queue.take) == ("a", "first")
    losing_reply(b"fail", queue.mark_reset)
    assert (queue.count(), queue.inspect("a").attempts) == (2, 1)
    queue.take()
    losing_reply(b"finish", queue.mark_done, "a", "result")
    assert losing_reply(b"forget", losing_reply(b"status", queue.future, "a").result) == "result"
    assert losing_reply(b"publish", queue.publish, "once", "news") == 1
    assert (losing_reply(b"receive", news.get, 30), news.get(0)) == ("once", None)
    assert losing_reply(b"clear", queue.clear) == 1


def test_a_repeated_add_does_not_revive_a_job_that_finished_meanwhile(uri, queue):
    def add(number):
        return queue._client.store.run(Add(queue.name, ["a"], [b"\x01"]), (queue.name, number))

    assert add(2) == []
    with queue.pop() as job:
        assert job == 1
    assert add(2) == []
    with pytest.raises(callq.jobs.StoreError, match="overtaken"):
        add(1)
    assert queue.count() == 0


def test_a_full_disk_at_the_server_is_a_clear_error_that_loses_nothing(tmp_path, stack):
    pytest.importorskip("aiohttp")
    server = stack.enter_context(callq_server(tmp_path))
    queue = stack.enter_context(callq.JobQueue("q", server.uri))
    queue.add_job("before")
    process = psutil.Process(server.process.pid)
    usual = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (500_000, usual[1]))
    with pytest.raises(StoreFull, match="disk is full"):
        queue.add_job(bytes(1_000_000))
    process.rlimit(psutil.RLIMIT_FSIZE, usual)
    queue.add_job("after")
    assert [queue.inspect(job.id).value for job in queue.jobs()] == ["before", "after"]


def test_a_long_outage_is_an_error_and_the_job_can_still_be_finished(own_service, stack):
    queue = stack.enter_context(callq.JobQueue("q", own_service.uri, reconnect=0.1))
    future = queue.submit("job")
    queue.take()
    own_service.kill()
    with pytest.raises(StoreUnavailable, match=own_service.uri):
        queue.mark_done(future.job_id, "result")
    assert isinstance(future.exception(30), StoreUnavailable)
    own_service.start()
    callq.JobQueue("q", own_service.uri).close()  # Waits until Redis has loaded its data.
    queue.mark_done(future.job_id, "result")
    assert queue.future(future.job_id).result(30) == "result"


def test_a_job_may_take_longer_than_the_timeout_to_cross_a_slow_link(
    remote, name, stack, monkeypatch
):
    monkeypatch.setattr("callq.jobs.stores.remote._LEAST_TIMEOUT", 3)
    proxy = stack.enter_context(Proxy(remote))
    queue = stack.enter_context(callq.JobQueue(name, proxy.uri, reconnect=0))
    proxy.bytes_per_second = 15_000_000
    queue.add_job(bytes(90_000_000))
    assert queue.clear() == 1
