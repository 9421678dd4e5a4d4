"""The actions of `callq jobs`."""

import os
import pprint
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing

from callq.errors import CallqError
from callq.jobs import JobInfo, JobNotFound, JobQueue, PayloadError, Stats, payloads
from callq.jobs.records import STATES
from callq.jobs.stores import Address, Store, open_store


def list_jobs(arguments: Namespace) -> int:
    if arguments.queue is None:
        return _list_queues(arguments)
    with _existing_queue(arguments) as queue:
        states = [arguments.state] if arguments.state else STATES
        jobs = [job for state in states for job in queue.jobs(state, arguments.limit)]
        total = sum(getattr(queue.stats(), state) for state in states)
    header = ["ID", "STATE", "PRIORITY", "ATTEMPTS", "ADDED", "LAST ERROR"]
    _print_table([header, *map(_row, jobs)])
    if total > len(jobs):
        print(f"and {total - len(jobs)} more; raise --limit to see them")
    return 0


def inspect_job(arguments: Namespace) -> int:
    # Not JobQueue.inspect: the errors matter most when the payload cannot be read.
    with closing(_open(arguments)) as store:
        row = store.call("inspect", arguments.queue, arguments.id)
    if row is None:
        raise JobNotFound(f"queue {arguments.queue!r} has no job {arguments.id!r}")
    job = JobInfo(*row[:-1])
    try:
        value = pprint.pformat(payloads.decode(row[-1]), sort_dicts=False)
    except PayloadError as error:
        value = str(error)
    _print_table(
        list(zip(["id", "state", "priority", "attempts", "added"], _row(job), strict=False))
    )
    for title, text in [("value", value), *(("error", error) for error in job.errors)]:
        print(f"\n{title}:", *(f"  {_printable(line)}" for line in text.splitlines()), sep="\n")
    return 0


def requeue_jobs(arguments: Namespace) -> int:
    with _existing_queue(arguments) as queue:
        print(f"Requeued {sum(map(queue.requeue, arguments.ids or [None]))}")
    return 0


def _list_queues(arguments: Namespace) -> int:
    rows: list[list[object]] = [["QUEUE", *map(str.upper, STATES), "DONE", "OLDEST WAIT"]]
    with closing(_open(arguments)) as store:
        for name in sorted(store.call("queues")):
            stats = Stats(*store.call("stats", name))
            counts = [getattr(stats, state) for state in STATES]
            rows.append([name, *counts, stats.done, f"{stats.oldest_wait:.0f} s"])
    _print_table(rows)
    return 0


def _open(arguments: Namespace) -> Store:
    address = Address.parse(arguments.store, allow_volatile=arguments.allow_volatile)
    if arguments.store and address.kind == "sqlite" and not os.path.exists(address.uri):
        raise CallqError(f"there is no store at {address}")  # Opening it would make one.
    return open_store(address)


def _existing_queue(arguments: Namespace) -> JobQueue:
    """A JobQueue would create the queue, and a mistyped name should not."""
    with closing(_open(arguments)) as store:
        if arguments.queue not in store.call("queues"):
            raise CallqError(f"there is no queue {arguments.queue!r}; `callq jobs` lists them")
    return JobQueue(arguments.queue, arguments.store, allow_volatile=arguments.allow_volatile)


def _row(job: JobInfo) -> list[object]:
    added = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.added))
    last_line = job.errors[-1].rpartition("\n")[2][:100] if job.errors else ""
    return [job.id, job.state, job.priority, job.attempts, added, last_line]


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _printable(text: str) -> str:
    """Names and errors come from other people, and must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
