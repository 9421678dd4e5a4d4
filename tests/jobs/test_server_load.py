"""`callq server` when its store is slow, or its requests are large."""

import fcntl
import http.client
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from jobs.rig import callq_server, holding_the_lock

from callq.jobs.operations import Take

pytestmark = pytest.mark.slow

pytest.importorskip("aiohttp")


@pytest.fixture
def server(tmp_path, stack):
    return stack.enter_context(callq_server(tmp_path, "--max-request-mb", "64"))


@pytest.fixture
def uri(server):
    return server.uri


@pytest.mark.parametrize("trouble", ["a slow store", "a paused server"])
def test_trouble_that_recurs_keeps_no_dead_holders_job(queue, server, tmp_path, trouble):
    queue.add_job("job")
    queue._client.store.run(Take(queue.name, "abc", 3))  # Nobody renews this.
    for _ in range(12):
        if trouble == "a slow store":
            with open(tmp_path / "served.db-lock", "r+") as lock:
                fcntl.lockf(lock, fcntl.LOCK_EX, 1, 0)
                threading.Timer(1.2, fcntl.lockf, (lock, fcntl.LOCK_UN, 1, 0)).start()
                queue.count()
        else:
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(1.2)
            server.process.send_signal(signal.SIGCONT)
        if queue.take(timeout=1):
            return
    pytest.fail("the lease of 3 s never ended")


def test_a_store_that_is_away_for_longer_than_a_lease_costs_no_living_holder_its_job(
    queue, connect, tmp_path
):
    holder = connect(lease=2)
    job_id = holder.add_job("job")
    holder.take()
    with ThreadPoolExecutor() as threads:
        with holding_the_lock(tmp_path / "served.db"):
            counting = threads.submit(queue.stats)
            assert queue.take(timeout=2.5) is None
        assert (counting.result().held, queue.take()) == (1, None)
    holder.mark_done(job_id)


def peak_memory(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def test_many_large_requests_and_replies_wait_their_turn(queue, server):
    """Together they are 960 MB each way. The room is 128 MB, and one more is being copied."""
    value, at_rest = bytes(40_000_000), psutil.Process(server.process.pid).memory_info().rss
    with ThreadPoolExecutor(24) as threads:
        list(threads.map(queue.add_job, [value] * 24))
        assert all(threads.map(lambda _: queue.take()[1] == value, range(24)))
    assert peak_memory(server) - at_rest < 400_000_000


def test_a_large_request_waits_for_room_while_smaller_ones_pass(queue, server, stack):
    def begin_upload(size):
        connection = stack.enter_context(
            closing(http.client.HTTPConnection("127.0.0.1", server.port))
        )
        # It is more than the sockets hold, so the server is reading by the time that it is sent.
        connection.request("PUT", "/tasks", bytes(30_000_000), {"Content-Length": str(size)})
        return connection

    first, _ = begin_upload(60_000_000), begin_upload(60_000_000)
    with ThreadPoolExecutor() as threads:
        large = threads.submit(queue.add_job, bytes(20_000_000), key="large")
        queue.add_job(bytes(1_000_000), key="small")
        with pytest.raises(TimeoutError):
            large.result(1)
        first.close()
        assert large.result() == "large"
