"""JobQueue on SQLite against huey's SQLite queue, both syncing every commit.

Contestants take turns in short rounds, so that a busy moment hits them alike, and each figure
is a median. Run `python benchmarks/jobs.py`; TMPDIR chooses the disk.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from huey import SqliteHuey

import callq

ROUNDS = 21
JOBS = 300
BULK_JOBS = 10_000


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


def main() -> None:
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


if __name__ == "__main__":
    main()
