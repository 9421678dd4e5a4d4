"""On Redis and HTTP, whoever waits is silent until a notice wakes them.

Waiters also look every 30 s unasked, so each wait here is shorter than that.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs.rig import Proxy, callq_server
from support import wait_until

import callq

pytestmark = pytest.mark.slow


@pytest.fixture(params=["redis", "http", "http_redis"])
def service(request):
    return request.getfixturevalue(f"shared_{request.param}")


@pytest.fixture
def uri(service):
    return service.uri


@pytest.fixture
def proxy(service, stack):
    return stack.enter_context(Proxy(service))


@pytest.fixture
def threads(stack):
    return stack.enter_context(ThreadPoolExecutor(8))


@pytest.fixture
def waiter(proxy, threads, name, stack):
    return stack.enter_context(callq.JobQueue(name, proxy.uri))


def fall_silent(proxy, after):
    """Returns once the operation `after` was sent, and then nothing for longer than any poll."""
    wait_until(lambda: any(after in data for data in proxy.carried))

    def is_silent():
        before = len(proxy.carried)
        time.sleep(0.4)
        return len(proxy.carried) == before

    wait_until(is_silent, timeout=15)


def test_a_consumer_a_future_and_a_subscriber_are_each_woken(waiter, proxy, queue, threads):
    future = waiter.submit("job")
    queue.take()
    taking, reading = threads.submit(waiter.take, None), threads.submit(waiter.subscribe("a").get)
    fall_silent(proxy, after=b"take")
    queue.mark_done(result="result")
    assert future.result(10) == "result"
    queue.publish("message", "a")
    assert reading.result(10) == "message"
    queue.add_job("next", key="next")
    assert taking.result(10) == ("next", "next")


@pytest.mark.parametrize("way", ["release", "mark_reset", "requeue", "delay", "lapse"])
def test_a_consumer_is_woken_however_a_job_comes(waiter, proxy, connect, threads, way):
    queue = connect(max_attempts=1 if way == "requeue" else 5, lease=1 if way == "lapse" else 600)
    if way != "delay":
        queue.add_job("job", key="key")
        queue.take()
    if way == "requeue":
        queue.mark_reset()
    taking = threads.submit(waiter.take, None)
    fall_silent(proxy, after=b"take")
    if way == "delay":
        queue.add_job("job", key="key", delay=0.2)
    elif way == "lapse":
        queue._client.store.drop(queue._client.find("key").token)
    else:
        getattr(queue, way)()
    assert taking.result(10) == ("key", "job")


def test_one_add_wakes_as_many_consumers_as_it_has_jobs(waiter, proxy, queue, threads):
    takes = [threads.submit(waiter.take, None) for _ in range(4)]
    fall_silent(proxy, after=b"take")
    queue.add_jobs(range(4))
    assert sorted(taking.result(10)[1] for taking in takes) == [0, 1, 2, 3]


def test_a_future_is_woken_by_a_clear(waiter, proxy, queue):
    future = waiter.submit("job")
    fall_silent(proxy, after=b"get_outcomes")
    queue.clear()
    assert isinstance(future.exception(10), callq.jobs.ResultLost)


def test_closing_ends_a_subscribers_wait(waiter, proxy, threads):
    reading = threads.submit(waiter.subscribe("a").get)
    fall_silent(proxy, after=b"receive")
    waiter.close()
    assert reading.result(10) is None


def test_a_consumer_is_woken_after_a_restart(own_service, threads, stack):
    queue = stack.enter_context(callq.JobQueue("q", own_service.uri))
    assert queue.take(timeout=0.01) is None  # Its listener is running now.
    taking = threads.submit(queue.take, None)
    own_service.kill()
    own_service.start()
    queue.add_job("job", key="key")
    assert taking.result(20) == ("key", "job")


def test_the_servers_clients_are_woken_by_a_program_that_uses_its_file(tmp_path, threads, stack):
    pytest.importorskip("aiohttp")
    proxy = stack.enter_context(Proxy(stack.enter_context(callq_server(tmp_path))))
    remote = stack.enter_context(callq.JobQueue("q", proxy.uri))
    local = stack.enter_context(callq.JobQueue("q", tmp_path / "served.db"))
    future = remote.submit("first")
    local.take()
    taking = threads.submit(remote.take, None)
    fall_silent(proxy, after=b"take")
    local.mark_done(result="result")
    local.add_job("second", key="key")
    assert (future.result(10), taking.result(10)) == ("result", ("key", "second"))


@pytest.mark.parametrize("service", ["http", "http_redis"], indirect=True)
def test_consumers_that_the_server_let_sleep_still_get_a_lapsed_job(
    proxy, queue, name, threads, stack
):
    consumers = [stack.enter_context(callq.JobQueue(name, proxy.uri, lease=1)) for _ in range(6)]

    def take_and_vanish(consumer):
        job_id, _ = consumer.take(None)
        consumer._client.store.drop(consumer._client.find(job_id).token)
        return job_id

    takes = [threads.submit(take_and_vanish, consumer) for consumer in consumers]
    fall_silent(proxy, after=b"take")
    queue.max_attempts = 10
    job_ids = [queue.add_job("job")]
    assert [taking.result(20) for taking in takes] == job_ids * 6
