"""Whether cost per task stays flat as the backlog and the pool grow, and what idling costs."""

import json
import statistics
import subprocess
import sys
import time

import psutil
import tasks

import callq

ROUNDS = 3


def measure(workers: int, count: int) -> tuple[float, float, float]:
    """Microseconds and bytes for each task, all queued before any runs, and idle CPU seconds."""
    me = psutil.Process()
    with callq.TaskQueue(workers) as q:
        q.ready().result()
        for future in [q.submit(tasks.no_op, n) for n in range(5000)]:
            future.result()
        processes = me.children()
        for process in processes:
            process.suspend()
        memory, started = me.memory_info().rss, time.perf_counter()
        futures = [q.submit(tasks.no_op, n) for n in range(count)]
        memory = me.memory_info().rss - memory
        for process in processes:
            process.resume()
        assert sum(future.result() for future in futures) == sum(range(count))
        seconds = time.perf_counter() - started
        time.sleep(0.2)
        before = sum(sum(process.cpu_times()[:2]) for process in [me, *processes])
        time.sleep(1)
        idle = sum(sum(process.cpu_times()[:2]) for process in [me, *processes]) - before
    return seconds / count * 1e6, memory / count, idle


def in_fresh_process(workers: int, count: int) -> list[float]:
    command = [sys.executable, __file__, str(workers), str(count)]
    figures: list[float] = json.loads(subprocess.check_output(command))
    return figures


def main() -> None:
    cases = [(2, 10_000), (2, 1_000_000), (2, 100_000), (64, 100_000)]
    rounds = [[in_fresh_process(*case) for case in cases] for _ in range(ROUNDS)]
    medians = [
        [statistics.median(figure) for figure in zip(*samples, strict=True)]
        for samples in zip(*rounds, strict=True)
    ]
    for (workers, count), (cost, _, idle) in zip(cases, medians, strict=True):
        print(f"{workers} workers, {count:,} tasks: {cost:.1f} µs a task; idle CPU {idle:.2f} s/s")
    print(f"1,000,000 against 10,000 tasks: {medians[1][0] / medians[0][0]:.2f} (target ≤ 1.5)")
    print(f"64 against 2 workers: {medians[3][0] / medians[2][0]:.2f} (target ≤ 1.5)")
    print(f"memory for each queued task: {medians[1][1]:.0f} bytes")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(*map(int, sys.argv[1:]))))
    else:
        main()
