"""JobQueue: the same queue on every store."""

import os
import reprlib
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from callq.jobs import checks, payloads
from callq.jobs.errors import DuplicateJob, JobNotFound, PayloadError
from callq.jobs.ids import new_job_ids
from callq.jobs.link import Hold, Link
from callq.jobs.operations import BATCH_BYTES, BATCH_ITEMS, RESULT_LIFETIME
from callq.jobs.records import STATES, JobInfo, State, Stats
from callq.jobs.results import Collector, JobFuture
from callq.jobs.stores import Address
from callq.jobs.topics import Subscription

_MAX_ERROR_LENGTH = 8000
_NONE = payloads.encode(None)
_reopening: dict[int, threading.Lock] = {}  # by process, since a fork may inherit a lock held


class JobQueue:
    """A durable queue of data. Threads may share one, and it may be forked or pickled.

    `uri` is a SQLite file, `redis://...` or `http://...`; the default is `CALLQ_URI`, else a file
    in the user's data directory. A job whose consumer is gone comes back within `lease` seconds.
    It gets the `max_attempts` that its consumer gives, else its producer's, else 5.
    """

    def __init__(
        self,
        name: str = "default",
        uri: str | os.PathLike[str] | None = None,
        *,
        lease: float = 30,
        max_attempts: int | None = None,
        result_ttl: float = RESULT_LIFETIME,
        token: str | None = None,
        reconnect: float = 60,
        allow_volatile: bool = False,
    ) -> None:
        self.name = checks.name(name, "name")
        self.lease = checks.lease(lease, "lease")
        self.result_ttl = checks.seconds(result_ttl, "result_ttl", least=0.001)
        self.max_attempts = (
            None if max_attempts is None else checks.positive(max_attempts, "max_attempts")
        )
        patience = checks.timeout(reconnect, "reconnect")
        self._address = Address.parse(uri, token, patience, allow_volatile)
        self._collector: Collector | None = Collector(Link(self._address, self.name))

    def add_job(
        self, value: Any, *, key: str | int | None = None, priority: int = 0, delay: float = 0
    ) -> str:
        """Store a job and return its id, which is `key` if one is given."""
        ids = new_job_ids(1) if key is None else [checks.key(key, "key")]
        return self._add(ids, _encode([value], "value"), priority, delay)[0]

    def add_jobs(
        self,
        values: Iterable[Any],
        *,
        keys: Iterable[str | int] | None = None,
        priority: int = 0,
        delay: float = 0,
    ) -> list[str]:
        """Store many jobs. A bad value adds none; duplicates are reported once the rest are in."""
        if isinstance(values, Mapping | str | bytes):
            raise TypeError(f"values must be a list of jobs, not one {type(values).__name__}")
        encoded = _encode(values, "values[{}]")
        ids = new_job_ids(len(encoded)) if keys is None else [checks.key(k, "a key") for k in keys]
        if len(ids) != len(encoded):
            raise ValueError(f"there are {len(encoded)} values but {len(ids)} keys")
        return self._add(ids, encoded, priority, delay)

    def submit(self, value: Any, *, priority: int = 0, delay: float = 0) -> JobFuture:
        """Store a job and return a future for the result that its consumer gives `mark_done`."""
        ids = self._add(new_job_ids(1), _encode([value], "value"), priority, delay, awaited=True)
        return self.future(ids[0])

    def future(self, job_id: str | int) -> JobFuture:
        """A future for a job that was added earlier, perhaps by another program."""
        return self._current().watch(checks.key(job_id, "job_id"))

    def take(self, timeout: float | None = 0) -> tuple[str, Any] | None:
        """Hold the next job and return its id and value, or None after `timeout` seconds."""
        taken = self._take(self._link, timeout)
        return taken and (taken[0].job_id, taken[1])

    @contextmanager
    def pop(self, timeout: float | None = 0) -> Iterator[Any]:
        """Hold the next job for a `with` block: done at its end, put back if anything is raised."""
        link = self._link
        if (taken := self._take(link, timeout)) is None:
            yield None
            return
        hold, value = taken
        try:
            yield value
            if link.has(hold):
                link.finish(hold, None, self.result_ttl)
        except BaseException as error:
            if link.has(hold):
                link.put_back(hold, _failure(error))
            raise

    def mark_done(self, job_id: str | int | None = None, result: Any = None) -> None:
        """Finish a held job. Raises LeaseLost if it is no longer this consumer's."""
        encoded = None if result is None else payloads.encode(result, "result")
        self._link.finish(self._hold_of(job_id), encoded, self.result_ttl)

    def mark_reset(
        self, job_id: str | int | None = None, error: str | BaseException = "reset by its consumer"
    ) -> None:
        """Put a held job back as a failed attempt."""
        self._link.fail(self._hold_of(job_id), _describe(error))

    def release(self, job_id: str | int | None = None) -> None:
        """Put a held job back as if it had not been taken."""
        self._link.release(self._hold_of(job_id))

    def count(self) -> int:
        """The number of jobs still to be taken, delayed ones included."""
        stats = self.stats()
        return stats.waiting + stats.delayed

    def stats(self) -> Stats:
        return Stats(*self._link.call("stats"))

    def jobs(self, state: State = "waiting", limit: int = 1000) -> list[JobInfo]:
        """The first jobs in a state: waiting ones in order of delivery, dead ones newest first."""
        if state not in STATES:
            raise ValueError(f"state must be one of {', '.join(STATES)}, not {state!r}")
        rows = self._link.call("jobs", state, checks.positive(limit, "limit"))
        return [JobInfo(*row) for row in rows]

    def inspect(self, job_id: str | int) -> JobInfo:
        """One job with its value, without taking it."""
        if (row := self._link.call("inspect", checks.job_id(job_id, "job_id"))) is None:
            raise JobNotFound(f"queue {self.name!r} has no job {job_id!r}")
        return JobInfo(*row[:-1], value=payloads.decode(row[-1]))

    def requeue(self, job_id: str | int | None = None) -> int:
        """Give a dead job, or all of them, a fresh set of attempts. Returns how many."""
        dead_id = None if job_id is None else checks.job_id(job_id, "job_id")
        requeued = int(self._link.call("requeue", dead_id))
        if dead_id and not requeued:
            raise JobNotFound(f"queue {self.name!r} has no dead job {job_id!r}")
        return requeued

    def discard(self, job_id: str | int) -> bool:
        """Remove a job that nobody holds. Returns whether there was one."""
        return bool(self._link.call("discard", checks.job_id(job_id, "job_id"), False))

    def clear(self) -> int:
        """Remove every job, in every state. Returns how many."""
        return int(self._link.call("clear"))

    def unstale_tasks(self, ttl: float = 300) -> int:
        """Put back the jobs that zaku clients took at least `ttl` seconds ago. Returns how many."""
        return int(self._link.call("unstale", checks.seconds(ttl or 0, "ttl")))

    def publish(self, value: Any, topic: str) -> int:
        """Send a message to the topic's present subscribers. Returns how many there are."""
        topic = checks.name(topic, "topic")
        return int(self._link.call("publish", topic, _encode([value], "value")[0]))

    def subscribe(self, topic: str, timeout: float | None = None) -> Subscription:
        """Receive what is published from now on. Iteration ends `timeout` seconds from now."""
        topic = checks.name(topic, "topic")
        return Subscription(self._link, topic, checks.timeout(timeout, "timeout"))

    def close(self) -> None:
        """Put back held jobs, fail pending futures and disconnect. Further use reconnects."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if (collector := self._collector) and collector.link.usable:
            collector.link.close(error)
            collector.join()

    def __repr__(self) -> str:
        return f"JobQueue(name={self.name!r}, uri={str(self._address)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_collector": None}

    @property
    def _link(self) -> Link:
        return self._current().link

    def _current(self) -> Collector:
        if self._collector is None or not self._collector.link.usable:
            with _reopening.setdefault(os.getpid(), threading.Lock()):
                if self._collector is None or not self._collector.link.usable:
                    self._collector = Collector(Link(self._address, self.name))
        return self._collector

    def _add(
        self,
        ids: list[str],
        encoded: list[bytes],
        priority: int,
        delay: float,
        awaited: bool = False,
    ) -> list[str]:
        priority, delay = checks.integer(priority, "priority"), checks.seconds(delay, "delay")
        duplicates = []
        for batch in _batches(encoded):
            duplicates += self._link.call(
                "add", ids[batch], encoded[batch], priority, delay, self.max_attempts, awaited
            )
        if duplicates:
            message = f"already waiting or held in queue {self.name!r}: {reprlib.repr(duplicates)}"
            raise DuplicateJob(message, duplicates)
        return ids

    def _take(self, link: Link, timeout: float | None) -> tuple[Hold, Any] | None:
        taken = link.take(self.lease, self.max_attempts, checks.timeout(timeout, "timeout"))
        if taken is None:
            return None
        hold, payload = taken
        try:
            return hold, payloads.decode(payload)
        except BaseException as error:
            link.put_back(hold, _failure(error))
            error.add_note(f"Job {hold.job_id!r} was put back.")
            raise

    def _hold_of(self, job_id: str | int | None) -> Hold:
        return self._link.find(None if job_id is None else checks.job_id(job_id, "job_id"))


def _encode(values: Iterable[Any], path: str) -> list[bytes]:
    encoded = payloads.encode_all(values, path)
    if _NONE in encoded:
        where = path.format(encoded.index(_NONE))
        raise PayloadError(f"{where} is None, which its reader would take for an empty queue")
    return encoded


def _batches(encoded: list[bytes]) -> Iterator[slice]:
    """Split a bulk add so that it neither holds up the store nor passes the server's limit."""
    start = size = 0
    for index, payload in enumerate(encoded):
        size += len(payload)
        if index - start == BATCH_ITEMS or (size > BATCH_BYTES and index > start):
            yield slice(start, index)
            start, size = index, len(payload)
    if encoded:
        yield slice(start, None)


def _failure(error: BaseException) -> str | None:
    """Ctrl-C is no fault of the job's."""
    return None if isinstance(error, KeyboardInterrupt) else _describe(error)


def _describe(error: str | BaseException) -> str:
    lines = traceback.format_exception(error) if isinstance(error, BaseException) else [str(error)]
    text = "".join(lines)
    if len(text) > _MAX_ERROR_LENGTH:
        text = f"{text[: _MAX_ERROR_LENGTH // 2]} ... {text[-_MAX_ERROR_LENGTH // 2 :]}"
    return text.strip().encode(errors="backslashreplace").decode()
