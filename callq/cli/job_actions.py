"""The actions of `callq jobs`."""

import os
import pprint
import shlex
import sys
import time
import unicodedata
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from callq.errors import CallqError
from callq.jobs import JobInfo, JobNotFound, PayloadError, Stats, payloads
from callq.jobs import operations as op
from callq.jobs.records import STATES
from callq.jobs.stores import JobStore, StoreAddress, open_store

_RECONNECT_SECONDS = 5
_WIDEST_NAME = 40
_WIDEST_ERROR = 100


def list_jobs(arguments: Namespace) -> int:
    if arguments.queue is None:
        return _list_queues(arguments)
    queue, states = arguments.queue, [arguments.state] if arguments.state else STATES
    with _open(arguments) as store:
        jobs = [job for s in states for job in store.run(op.ListJobs(queue, s, arguments.limit))]
        stats = store.run(op.GetStats(queue))
    header = ["ID", "STATE", "PRIORITY", "ATTEMPTS", "ADDED", "LAST ERROR"]
    _print_table([header, *(_row(job.info()) for job in jobs)])
    if (more := sum(getattr(stats, state) for state in states) - len(jobs)) > 0:
        print(f"and {more} more; raise --limit to see them")
    return 0


def inspect_job(arguments: Namespace) -> int:
    with _open(arguments) as store:
        stored = store.run(op.Inspect(arguments.queue, arguments.id, with_payload=True))
        job = store.run(op.GetStatus(arguments.queue, arguments.id))
    if job.state in ("cancelled", "interrupted", "gone"):
        raise job.not_found(arguments.queue)
    # A job that is done has left only its outcome.
    cells = _row(stored.info()) if stored and job.state != "done" else [_name(job.id), job.state]
    _print_table(list(zip(["id", "state", "priority", "attempts", "added"], cells, strict=False)))
    data = {"value": stored and stored.payload, "progress": job.progress, "result": job.result}
    sections = [(title, _pretty(payload)) for title, payload in data.items() if payload]
    for failure in job.failures:
        title = f"error at {_format_time(failure.time)}" if failure.time else "error"
        sections.append((title, failure.text))
    for title, text in sections:
        print(f"\n{title}:", *(f"  {_printable(line)}" for line in text.splitlines()), sep="\n")
    return 0


def _pretty(payload: bytes) -> str:
    try:
        return pprint.pformat(payloads.decode(payload), sort_dicts=False)
    except PayloadError as error:  # The errors matter most when a payload cannot be read.
        return str(error)


def requeue_jobs(arguments: Namespace) -> int:
    ids = list(dict.fromkeys(arguments.ids)) or [None]
    with _open(arguments) as store:
        counts = [store.run(op.Requeue(arguments.queue, job_id)) for job_id in ids]
    print(f"Requeued {sum(counts)}")
    _refuse_missing(arguments.queue, "dead", ids, counts)
    return 0


def cancel_jobs(arguments: Namespace) -> int:
    ids = list(dict.fromkeys(arguments.ids))
    with _open(arguments) as store:
        replies = [store.run(op.Cancel(arguments.queue, job_id)) for job_id in ids]
    running = replies.count("stopping")
    print(f"Cancelled {sum(map(bool, replies))}" + (f" ({running} running)" if running else ""))
    _refuse_missing(arguments.queue, "waiting, delayed or held", ids, replies)
    return 0


def _refuse_missing(
    queue: str, state: str, ids: Sequence[str | None], replies: Sequence[object]
) -> None:
    """Raise for the ids that were not found. It comes last, so a wrong id stops no other."""
    if missing := [repr(key) for key, reply in zip(ids, replies, strict=True) if key and not reply]:
        raise JobNotFound(f"queue {queue!r} has no {state} job {', '.join(missing)}")


def _list_queues(arguments: Namespace) -> int:
    rows = [["QUEUE", *map(str.upper, STATES), "DONE", "OLDEST WAIT"]]
    with _open(arguments) as store:
        for name in sorted(store.run(op.ListQueues())):
            stats = store.run(op.GetStats(name)) or Stats()
            counts = [str(getattr(stats, state)) for state in (*STATES, "done")]
            rows.append([_name(name), *counts, f"{stats.oldest_wait:.0f} s"])
    _print_table(rows)
    return 0


@contextmanager
def _open(arguments: Namespace) -> Iterator[JobStore]:
    """Open the store itself. A JobQueue would create a mistyped file or queue."""
    address = StoreAddress.parse(
        arguments.store, None, _RECONNECT_SECONDS, arguments.allow_volatile
    )
    if arguments.store and address.kind == "sqlite" and not os.path.exists(address.uri):
        raise CallqError(f"there is no store at {address}")
    with closing(open_store(address)) as store:
        if arguments.queue is not None and store.run(op.GetStats(arguments.queue)) is None:
            raise CallqError(
                f"there is no queue {arguments.queue!r} in {address}; `callq jobs` lists them"
            )
        yield store


def _row(job: JobInfo) -> list[str]:
    error = _printable(job.failures[-1].headline[:_WIDEST_ERROR]) if job.failures else ""
    return [
        _name(job.id),
        job.state,
        str(job.priority),
        str(job.attempts),
        _format_time(job.added),
        error,
    ]


def _format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    """A long name has a line to itself, as in `df`, so it stays whole and widens no other row."""
    widths = [
        max(width for width in map(_width, column) if index or width <= _WIDEST_NAME)
        for index, column in enumerate(zip(*rows, strict=True))
    ]
    for name, *others in rows:
        if _width(name) > _WIDEST_NAME:
            print(name)
            name = ""
        cells = zip([name, *others], widths, strict=True)
        print("  ".join(cell + " " * (width - _width(cell)) for cell, width in cells).rstrip())


def _name(text: str) -> str:
    """Quote a name so that it cannot look like several columns, or reorder the next ones."""
    word = _printable(shlex.quote(text) if " " in text else text)
    is_right_to_left = any(unicodedata.bidirectional(c) in ("R", "AL") for c in word)
    return word + _encodable("\N{LEFT-TO-RIGHT MARK}") * is_right_to_left


def _printable(text: str) -> str:
    """Escape control characters: other people's names and errors must not drive the terminal."""
    return _encodable("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))


def _encodable(text: str) -> str:
    """Escape what stdout cannot encode. On Windows, redirected output has 256 characters."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _width(text: str) -> int:
    """The width in terminal columns. A combining mark takes none, and a wide character two."""
    seen = [c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf")]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in seen)
