"""JobQueue: the same queue on every store."""

import os
import reprlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from callq.jobs import checks, payloads
from callq.jobs import operations as op
from callq.jobs.client import Hold, StoreClient
from callq.jobs.deletions import finish_deleting
from callq.jobs.errors import DuplicateJob, JobNotFound, PayloadError, RequestTooLarge
from callq.jobs.ids import new_job_ids, new_stamp
from callq.jobs.records import STATES, JobInfo, JobState, JobStatus, Stats
from callq.jobs.results import JobFuture, ResultCollector
from callq.jobs.rules import BATCH_BYTES, BATCH_ITEMS, RECONNECT, RESULT_LIFETIME
from callq.jobs.stores import StoreAddress
from callq.jobs.topics import Subscription

_NONE = payloads.encode(None)
# By pid, since a fork may inherit a lock that is held.
_reopen_locks: dict[int, threading.Lock] = {}


class JobQueue:
    """A durable queue of data. Threads may share one, and it may be forked or pickled.

    `uri` is a SQLite file, `redis://...` or `http://...`; the default is `CALLQ_URI`, else a file
    in the user's data directory. A job whose consumer is gone comes back within `lease` seconds.
    It gets the `max_attempts` that its consumer gives, else its producer's, else 5. Results that
    this consumer gives wait `result_ttl` seconds to be collected.

    A store that is out of reach is tried for `reconnect` seconds. `token` is for `callq server`,
    and `allow_volatile` accepts a Redis that can lose jobs.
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
        reconnect: float = RECONNECT,
        allow_volatile: bool = False,
    ) -> None:
        self.name = checks.name(name, "name")
        self.lease = checks.lease(lease, "lease")
        self.result_ttl = checks.seconds(result_ttl, "result_ttl", least=0.001)
        self.max_attempts = (
            None if max_attempts is None else checks.positive(max_attempts, "max_attempts")
        )
        patience = checks.timeout(reconnect, "reconnect")
        self._address = StoreAddress.parse(uri, token, patience, allow_volatile)
        self._collector: ResultCollector | None = None
        try:
            self._run(op.Create(self.name))
        except BaseException:
            self.close()
            raise

    def add_job(
        self, value: Any, *, key: str | int | None = None, priority: int = 0, delay: float = 0
    ) -> str:
        """Store a job and return its id, which is `key` if one is given."""
        return self._add([_job_id(key)], _encode([value], "value"), priority, delay)[0]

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

    def submit(
        self, value: Any, *, key: str | int | None = None, priority: int = 0, delay: float = 0
    ) -> JobFuture:
        """Store a job and return a future for the result that its consumer gives `mark_done`."""
        job_id, encoded, stamp = _job_id(key), _encode([value], "value"), new_stamp()
        self._add([job_id], encoded, priority, delay, stamp, awaited=True)
        return self._current_collector().watch(job_id, stamp)

    def future(self, job_id: str | int) -> JobFuture:
        """A future for a job that was added earlier, perhaps by another program."""
        return self._current_collector().resume(self._outcome(checks.key(job_id, "job_id")))

    def status(self, job_id: str | int) -> JobStatus:
        """A job's state, progress, result and failures. Asking changes and collects nothing.

        Raises JobNotFound if neither the job nor a result of it is stored.
        """
        job = self._outcome(checks.job_id(job_id, "job_id"))
        if job.state in ("cancelled", "interrupted", "gone"):
            raise job.not_found(self.name)
        progress, result = (payloads.decode(x) if x else None for x in (job.progress, job.result))
        return JobStatus(job.state, progress, result, job.failures)

    def take(self, timeout: float | None = 0) -> tuple[str, Any] | None:
        """Hold the next job and return its id and value, or None after `timeout` seconds."""
        taken = self._take(self._client, timeout)
        return taken and (taken[0].job_id, taken[1])

    @contextmanager
    def pop(self, timeout: float | None = 0) -> Iterator[Any]:
        """Hold the next job for a `with` block: done at its end, put back if anything is raised."""
        client = self._client
        if (taken := self._take(client, timeout)) is None:
            yield None
            return
        hold, value = taken
        try:
            yield value
            if client.has(hold):
                client.finish(hold, None, self.result_ttl)
        except BaseException as error:
            if client.has(hold):
                client.put_back(hold, error)
            raise

    def mark_done(self, job_id: str | int | None = None, result: Any = None) -> None:
        """Finish a held job. Raises LeaseLost if it is no longer this consumer's.

        If `result` cannot be stored, the job stays held so that another can be given. Should it
        fail instead, it dies at once: its work is done, and is not repeated.
        """
        hold = self._hold_of(job_id)
        try:
            encoded = None if result is None else payloads.encode(result, "result")
            self._client.finish(hold, encoded, self.result_ttl)
        except (PayloadError, RequestTooLarge) as error:
            hold.unstorable = error
            raise

    def mark_reset(
        self, job_id: str | int | None = None, error: str | BaseException = "reset by its consumer"
    ) -> None:
        """Put a held job back as a failed attempt."""
        self._client.fail(self._hold_of(job_id), error)

    def release(self, job_id: str | int | None = None) -> None:
        """Put a held job back as if it had not been taken."""
        self._client.release(self._hold_of(job_id))

    def count(self) -> int:
        """The number of jobs still to be taken, delayed ones included."""
        stats = self.stats()
        return stats.waiting + stats.delayed

    def stats(self) -> Stats:
        """The number of jobs in each state."""
        return self._run(op.GetStats(self.name)) or Stats()

    def jobs(self, state: JobState = "waiting", limit: int = 1000) -> list[JobInfo]:
        """The first jobs in a state: waiting ones in order of delivery, dead ones newest first."""
        if state not in STATES:
            raise ValueError(f"state must be one of {', '.join(STATES)}, not {state!r}")
        rows = self._run(op.ListJobs(self.name, state, checks.positive(limit, "limit")))
        return [row.info() for row in rows]

    def inspect(self, job_id: str | int) -> JobInfo:
        """One job with its value, without taking it."""
        job = self._run(op.Inspect(self.name, checks.job_id(job_id, "job_id"), with_payload=True))
        if job is None:
            raise JobNotFound(f"queue {self.name!r} has no job {job_id!r}")
        return job.info(payloads.decode(job.payload))

    def requeue(self, job_id: str | int | None = None) -> int:
        """Give a dead job, or all of them, a fresh set of attempts. Returns how many."""
        dead_id = None if job_id is None else checks.job_id(job_id, "job_id")
        requeued = self._run(op.Requeue(self.name, dead_id))
        if dead_id and not requeued:
            raise JobNotFound(f"queue {self.name!r} has no dead job {job_id!r}")
        return requeued

    def discard(self, job_id: str | int) -> bool:
        """Remove a job that nobody holds. Returns whether there was one."""
        return self._run(op.Discard(self.name, checks.job_id(job_id, "job_id")))

    def clear(self) -> int:
        """Remove every job, in every state. Returns how many."""
        return self._run(op.Clear(self.name))

    def unstale_tasks(self, ttl: float = 300) -> int:
        """Put back the jobs that zaku clients took at least `ttl` seconds ago. Returns how many."""
        return self._run(op.Unstale(self.name, checks.seconds(ttl or 0, "ttl")))

    def publish(self, value: Any, topic: str) -> int:
        """Send a message to the topic's present subscribers. Returns how many there are."""
        topic = checks.name(topic, "topic")
        return self._run(op.Publish(self.name, topic, _encode([value], "value")[0]))

    def subscribe(self, topic: str, timeout: float | None = None) -> Subscription:
        """Receive what is published from now on. Iteration ends `timeout` seconds from now."""
        topic = checks.name(topic, "topic")
        return Subscription(self._client, topic, checks.timeout(timeout, "timeout"))

    def close(self) -> None:
        """Put back held jobs, fail pending futures and disconnect. Further use reconnects."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if (collector := self._collector) and collector.client.usable:
            collector.deleter.wait()
            collector.client.close(error)
            collector.join()

    def __repr__(self) -> str:
        return f"JobQueue(name={self.name!r}, uri={str(self._address)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_collector": None}

    @property
    def _client(self) -> StoreClient:
        return self._current_collector().client

    def _run(self, operation: op.Operation[op.Reply]) -> op.Reply:
        return self._client.store.run(operation)

    def _outcome(self, job_id: str) -> op.JobOutcome:
        finish_deleting()
        return self._run(op.GetStatus(self.name, job_id))

    def _current_collector(self) -> ResultCollector:
        """The collector, with its client. Both are made anew after a close or a fork."""
        if self._collector is None or not self._collector.client.usable:
            with _reopen_locks.setdefault(os.getpid(), threading.Lock()):
                if self._collector is None or not self._collector.client.usable:
                    self._collector = ResultCollector(StoreClient(self._address, self.name))
        return self._collector

    def _add(
        self,
        ids: list[str],
        encoded: list[bytes],
        priority: int,
        delay: float,
        stamp: int | None = None,
        awaited: bool = False,
    ) -> list[str]:
        priority, delay = checks.integer(priority, "priority"), checks.seconds(delay, "delay")
        options = priority, delay, self.max_attempts, awaited, stamp or new_stamp()
        # A key stays in use while its last job's future is pending. Reusing the key sooner would
        # lose that future's result.
        in_use = self._current_collector().unfinished(ids)
        duplicates, new_ids = [job_id for job_id in ids if job_id in in_use], ids
        if in_use:
            encoded = [data for key, data in zip(ids, encoded, strict=True) if key not in in_use]
            new_ids = [job_id for job_id in ids if job_id not in in_use]
        for batch in _batches(encoded):
            duplicates += self._run(op.Add(self.name, new_ids[batch], encoded[batch], *options))
        if duplicates:
            message = f"already waiting or held in queue {self.name!r}: {reprlib.repr(duplicates)}"
            raise DuplicateJob(message, duplicates)
        return ids

    def _take(self, client: StoreClient, timeout: float | None) -> tuple[Hold, Any] | None:
        taken = client.take(self.lease, self.max_attempts, checks.timeout(timeout, "timeout"))
        if taken is None:
            return None
        hold, payload = taken
        try:
            return hold, payloads.decode(payload)
        except BaseException as error:
            client.put_back(hold, error)
            error.add_note(f"Job {hold.job_id!r} was put back.")
            raise

    def _hold_of(self, job_id: str | int | None) -> Hold:
        return self._client.find(None if job_id is None else checks.job_id(job_id, "job_id"))


def _job_id(key: str | int | None) -> str:
    return new_job_ids(1)[0] if key is None else checks.key(key, "key")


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
