"""JobQueue's throughput on SQLite, and how it waits on Redis and HTTP.

Throughput is against huey's SQLite queue, both syncing every commit. Contestants take turns in
short rounds, so that a busy moment hits them alike, and each figure is a median.

Run `python benchmarks/jobs.py [throughput|waiting]`; TMPDIR chooses the disk.
"""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from huey import SqliteHuey

import callq

ROUNDS = 21
JOBS = 300
BULK_JOBS = 10_000

SUBMITS = 9
IDLE_SPELL = 1.5
IDLE_SECONDS = 30  # a whole cycle of a waiter's own checks

CONSUMERS = """
import sys, threading, callq

def consume(queue):
    while True:
        queue.mark_done(*queue.take(timeout=None))

for _ in range(int(sys.argv[2])):
    queue = callq.JobQueue("benchmark", sys.argv[1])
    queue.take()
    threading.Thread(target=consume, args=(queue,)).start()
print(flush=True)
"""


def job(index: int) -> dict[str, int]:
    return {"job_id": index, "seed": index * 100}


def rate(count: int, action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return count / (time.perf_counter() - start)


def cycle_rate(queue: callq.JobQueue) -> float:
    def cycle() -> None:
        for index in range(JOBS):
            queue.add_job(job(index))
        for _ in range(JOBS):
            taken = queue.take()
            assert taken is not None
            queue.mark_done(taken[0])

    return rate(JOBS, cycle)


def bulk_rate(queue: callq.JobQueue) -> float:
    jobs = [job(index) for index in range(BULK_JOBS)]
    measured = rate(BULK_JOBS, lambda: queue.add_jobs(jobs))
    assert queue.clear() == BULK_JOBS
    return measured


def filled(path: Path, count: int) -> callq.JobQueue:
    queue = callq.JobQueue("benchmark", path)
    queue.add_jobs(job(index) for index in range(count))
    return queue


def measure(folder: Path) -> dict[str, float]:
    huey = SqliteHuey(filename=str(folder / "huey.db"), fsync=True)
    enqueue = huey.task(name="job")(lambda value: None)
    empty, bulk = filled(folder / "empty.db", 0), filled(folder / "bulk.db", 0)
    thousand, million = filled(folder / "1k.db", 1000), filled(folder / "1m.db", 1_000_000)
    rounds = []
    for _ in range(ROUNDS):
        adds = rate(JOBS, lambda: [enqueue(job(index)) for index in range(JOBS)])
        takes = rate(JOBS, lambda: [huey.dequeue() for _ in range(JOBS)])
        rounds.append(
            {
                "huey: add": adds,
                "huey: add + take": 1 / (1 / adds + 1 / takes),
                "callq: add + take + done": cycle_rate(empty),
                "callq: bulk add": bulk_rate(bulk),
                "callq: 1,000 waiting": cycle_rate(thousand),
                "callq: 1,000,000 waiting": cycle_rate(million),
            }
        )
    for queue in (empty, bulk, thousand, million):
        queue.close()
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def throughput() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rates = measure(Path(folder))
    for name, value in rates.items():
        print(f"{name:28}{value:10,.0f} jobs/s")
    print()
    for top, bottom, target in [
        ("callq: add + take + done", "huey: add + take", "at least 0.5"),
        ("callq: bulk add", "huey: add", "at least 10"),
        ("callq: 1,000 waiting", "callq: 1,000,000 waiting", "at most 1.5"),
    ]:
        print(f"{f'{top} / {bottom}':50}{rates[top] / rates[bottom]:7.2f}  (target: {target})")


@contextmanager
def running(*command: object) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@contextmanager
def server(kind: str, folder: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
    command = {
        "redis": ["redis-server", "--bind", "127.0.0.1", "--dir", folder, *durable],
        "http": [sys.executable, "-m", "callq", "server", "--store", f"{folder}/jobs.db"],
    }[kind]
    with running(*command, "--port", port):
        yield f"{kind}://127.0.0.1:{port}"


def submit_after_idling(queue: callq.JobQueue) -> float:
    """The median milliseconds from `submit` to its result."""
    times = []
    for index in range(SUBMITS):
        time.sleep(IDLE_SPELL)
        start = time.perf_counter()
        assert queue.submit(job(index)).result(60) == job(index)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def idle_load() -> float:
    """The percent of a core that the server, the consumers and their heartbeats use together."""
    processes = psutil.Process().children(recursive=True)

    def nanoseconds() -> int:  # `cpu_times` is rounded to 10 ms for each process
        threads = [path for each in processes for path in Path(f"/proc/{each.pid}/task").iterdir()]
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)

    before = nanoseconds()
    time.sleep(IDLE_SECONDS)
    return (nanoseconds() - before) / 1e9 / IDLE_SECONDS * 100


def waiting() -> None:
    for kind in ("redis", "http"):
        with ExitStack() as stack:
            uri = stack.enter_context(
                server(kind, stack.enter_context(tempfile.TemporaryDirectory()))
            )
            queue = stack.enter_context(callq.JobQueue("benchmark", uri))
            stack.enter_context(running(sys.executable, "-c", CONSUMERS, uri, 1))
            alone = submit_after_idling(queue)
            for _ in range(9):
                stack.enter_context(running(sys.executable, "-c", CONSUMERS, uri, 11))
            crowded, load = submit_after_idling(queue), idle_load()
        print(f"{kind}: submit to result, 1 idle consumer    {alone:6.1f} ms  (target: under 10)")
        print(f"{kind}: submit to result, 100 idle consumers {crowded:6.1f} ms")
        print(f"{kind}: CPU of 100 idle consumers and store  {load:6.2f} %   (target: under 2)")


if __name__ == "__main__":
    parts = {"throughput": throughput, "waiting": waiting}
    for part in sys.argv[1:] or parts:
        parts[part]()
