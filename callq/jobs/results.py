"""Futures for the results of jobs."""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from callq.jobs import payloads
from callq.jobs.errors import JobFailed, PayloadError, ResultLost, StoreError
from callq.jobs.link import Link
from callq.jobs.polling import pause_after

_IDS_PER_LOOK = 250


class JobFuture(Future[Any]):
    """The result of the job `job_id`."""

    def __init__(self, job_id: str, collector: "Collector") -> None:
        super().__init__()
        self.job_id = job_id
        self._collector = collector

    def cancel(self) -> bool:
        """Remove the job from the queue, unless a consumer has ever taken it."""
        if not self.done() and self._collector.withdraw(self.job_id):
            super().cancel()
            self.set_running_or_notify_cancel()  # `wait` sees a cancellation only after this.
        return self.cancelled()


class Collector:
    """Settles a link's futures, from a thread that lasts while any is pending.

    Outcomes are read from the store rather than announced, so no reply can come too early.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self._lock = threading.Lock()
        self._pending: dict[str, JobFuture] = {}
        self._withdrawing = threading.Lock()
        self._news = threading.Event()
        self._thread: threading.Thread | None = None

    def watch(self, job_id: str) -> JobFuture:
        with self._lock:
            future = self._pending.setdefault(job_id, JobFuture(job_id, self))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="callq-results", daemon=True)
                self._thread.start()
        self._news.set()
        return future

    def withdraw(self, job_id: str) -> bool:
        with self._withdrawing:
            removed = self.link.usable and self.link.call("discard", job_id, True)
            return bool(removed) and self._claim(job_id) is not None

    def join(self) -> None:
        """Wait for the thread, which ends once the link is closed."""
        self._news.set()
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        quiet_since = time.monotonic()
        for look in itertools.count():
            if not (ids := self._next_ids(look)):
                return
            start = time.monotonic()
            collected = self._collect(ids)
            if collected < _IDS_PER_LOOK / 2:  # Leave most of the store's time to the consumers.
                time.sleep(min(4 * (time.monotonic() - start), 0.05))
            if collected or self._news.wait(pause_after(time.monotonic() - quiet_since)):
                self._news.clear()
                quiet_since = time.monotonic()

    def _next_ids(self, look: int) -> list[str]:
        """The oldest jobs, which should finish first, and a page of the rest in rotation."""
        with self._lock:
            if not self._pending:
                self._thread = None
            start = look % (len(self._pending) // _IDS_PER_LOOK + 1) * _IDS_PER_LOOK
            page = itertools.islice(self._pending, start, start + _IDS_PER_LOOK)
            return list(dict.fromkeys([*itertools.islice(self._pending, _IDS_PER_LOOK), *page]))

    def _collect(self, ids: list[str]) -> int:
        try:
            if self.link.closed:
                raise StoreError("the queue was closed; future(job_id) waits for the job again")
            outcomes = self.link.call("outcomes", ids)
        except Exception as error:
            for job_id in list(self._pending):
                if future := self._claim(job_id):
                    _settle(future.set_exception, error)
            return len(ids)
        self._deliver(outcomes)
        return len(outcomes)

    def _deliver(self, outcomes: list[Any]) -> None:
        values, errors = {}, {}
        for job_id, kind, content in outcomes:
            try:
                values[job_id] = _value_of(job_id, kind, content)
            except (JobFailed, ResultLost, PayloadError) as error:
                errors[job_id] = error
        if values:
            with suppress(StoreError):  # They expire by themselves.
                self.link.call("forget", list(values))
        with self._withdrawing:  # A job that is being cancelled looks lost for a moment.
            futures = [future for job_id in values | errors if (future := self._claim(job_id))]
        for future in futures:
            if future.job_id in values:
                _settle(future.set_result, values[future.job_id])
            else:
                _settle(future.set_exception, errors[future.job_id])

    def _claim(self, job_id: str) -> JobFuture | None:
        with self._lock:
            return self._pending.pop(job_id, None)


def _settle(setter: Callable[[Any], None], outcome: Any) -> None:
    """A callback may call sys.exit, or the future be set already. The others must still end."""
    try:
        setter(outcome)
    except BaseException:
        logging.getLogger("callq").exception("could not deliver the outcome of a job")


def _value_of(job_id: str, kind: str, content: Any) -> Any:
    if kind == "dead":
        raise JobFailed(f"job {job_id!r} used its last attempt:\n{content}")
    if kind == "gone":
        raise ResultLost(
            f"job {job_id!r} has no result: it expired or was collected already, "
            "or the job was removed or gave none"
        )
    return payloads.decode(content)
