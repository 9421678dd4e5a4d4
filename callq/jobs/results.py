"""Futures for the results of jobs, and the thread that settles them.

Outcomes are read from the store, and notices only say which to read, so no reply can come too early
or be missed. Reading leaves an outcome in the store. Only `result()` or `await` collects it, which
deletes it. A future knows its job by id and stamp (see operations.py), so it never mistakes a later
job with the same key for its own.

The thread runs while there is a pending future that the program refers to or gave a callback.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from callq import waits
from callq.errors import TaskInterrupted
from callq.jobs import payloads
from callq.jobs.client import StoreClient
from callq.jobs.deletions import Deleter
from callq.jobs.errors import JobFailed, PayloadError, ResultLost, StoreError
from callq.jobs.operations import Cancel, GetOutcomes, GetStatus, JobOutcome
from callq.jobs.rules import FOREVER
from callq.jobs.stores.notices import Names
from callq.jobs.waiting import Waiter

_IDS_PER_READ = 250
_FIRST_READ_DELAY = 0.01


class JobFuture(Future[Any]):
    """The result of the job `job_id`: a `concurrent.futures.Future` that can also be awaited.

    `progress` is the last value that the job gave `callq.current().progress` under `callq work`,
    or None.
    """

    def __init__(self, job_id: str, stamp: int, collector: "ResultCollector") -> None:
        super().__init__()
        self.job_id = job_id
        self.progress: Any = None
        self._stamp = stamp
        self._collector = collector
        # The pending futures with this job id, or None once this future is no longer pending.
        self._group: WeakSet[JobFuture] | None = None
        self._is_uncollected = False
        self._encoded_progress = b""
        self._progress_callbacks: list[Callable[[Any], object]] = []
        self._progress_lock = threading.RLock()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result and collect it: the store then no longer has it."""
        with suppress(CancelledError):
            self.exception(timeout)
        if self._collect():
            self._collector.deleter.wait()
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_if_inherited()
        for seconds in waits.slices(timeout):
            with suppress(TimeoutError):
                return super().exception(seconds)
        raise TimeoutError

    def running(self) -> bool:
        """Whether a consumer holds the job at this moment. It asks the store."""
        return not self.done() and self._collector.is_held(self)

    def cancel(self) -> bool:
        """Remove the job from the queue, unless a consumer has ever taken it."""
        self._stop(only_untried=True)
        return self.cancelled()

    def interrupt(self) -> bool:
        """Cancel the job, or stop it for good if it is running. False if it had already ended.

        `callq work` stops a running job and keeps its worker, and the future then raises
        TaskInterrupted. Any other consumer runs it to its end, but it is never tried again.
        """
        return self._stop(only_untried=False)

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        self._collector.retain(self)
        super().add_done_callback(fn)

    def add_progress_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(value)` when `progress` changes, and at once if there is a value already."""
        self._collector.retain(self)
        with self._progress_lock:
            self._progress_callbacks.append(fn)
            if self._encoded_progress:
                _call_logging_errors(fn, self.progress)

    def __await__(self) -> Generator[Any, None, Any]:
        """Cancelling the coroutine leaves the job alone, since jobs outlive their producers."""
        import asyncio

        self._refuse_if_inherited()
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(future: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        self.add_done_callback(wake)
        yield from ended.wait().__await__()
        # No wait for the deletion: a coroutine that was cancelled there would lose the result.
        self._collect()
        if self.cancelled():
            raise asyncio.CancelledError
        return super().result()

    def _refuse_if_inherited(self) -> None:
        """The thread that would settle this future has stayed in the parent process."""
        if self._collector.client.is_inherited and not self.done():
            raise StoreError("this future was made before a fork; future(job_id) makes one here")

    def _collect(self) -> bool:
        """Start to delete the outcome from the store. Returns whether there was one."""
        was_uncollected, self._is_uncollected = self._is_uncollected, False
        if was_uncollected:
            self._collector.deleter.delete(self.job_id, self._stamp)
        return was_uncollected

    def _stop(self, only_untried: bool) -> bool:
        reply = None if self.done() else self._collector.cancel(self, only_untried)
        if reply == "cancelled":
            # The collector's thread may have claimed the future and not yet cancelled it.
            super().cancel()
        return reply is not None

    def _apply(self, outcome: JobOutcome) -> None:
        """Update the future. Callbacks run here, so the collector's lock must not be held."""
        _call_logging_errors(self._apply_progress, outcome.progress)
        if outcome.has_ended:
            _call_logging_errors(self._end, outcome)

    def _apply_progress(self, encoded: bytes) -> None:
        with self._progress_lock:
            if encoded and encoded != self._encoded_progress and not self.done():
                self._encoded_progress, self.progress = encoded, payloads.decode(encoded)
                for callback in list(self._progress_callbacks):
                    _call_logging_errors(callback, self.progress)

    def _end(self, outcome: JobOutcome) -> None:
        result = None if outcome.state == "cancelled" else _result_of(outcome)
        # A result that cannot be read here is left for a program that can read it.
        self._is_uncollected = not isinstance(result, JobFailed | ResultLost | PayloadError)
        if outcome.state == "cancelled":
            try:
                super().cancel()
            finally:
                self.set_running_or_notify_cancel()  # `wait` sees a cancellation only after this.
        elif isinstance(result, Exception):  # A result is plain data, so it is never an exception.
            self.set_exception(result)
        else:
            self.set_result(result)


class ResultCollector:
    """Owns the pending futures of one client."""

    def __init__(self, client: StoreClient) -> None:
        self.client = client
        self.deleter = Deleter(client)
        self._lock = threading.RLock()
        # Only its futures refer to a group, so an id leaves when they have ended or been dropped.
        self._pending: WeakValueDictionary[str, WeakSet[JobFuture]] = WeakValueDictionary()
        self._with_callbacks: set[JobFuture] = set()
        # The ids of the jobs that may have changed, in the order to read them.
        self._to_read: dict[str, None] = {}
        self._waiter = Waiter()
        self._thread: threading.Thread | None = None

    def watch(self, job_id: str, stamp: int) -> JobFuture:
        """A future for a job that has just been added."""
        self._add(future := JobFuture(job_id, stamp, self))
        return future

    def resume(self, outcome: JobOutcome) -> JobFuture:
        """A future for an existing job, starting from the outcome just read."""
        future = JobFuture(outcome.id, outcome.stamp, self)
        future._apply(outcome)
        # The job's other futures must get the result before this one can collect it.
        self._deliver(outcome)
        if not outcome.has_ended:
            self._add(future)
        return future

    def retain(self, future: JobFuture) -> None:
        """Settle `future` even if the program drops it."""
        with self._lock:
            if future._group is not None:
                self._with_callbacks.add(future)

    def is_held(self, future: JobFuture) -> bool:
        if not self.client.usable:
            return False
        job = self.client.store.run(GetStatus(self.client.queue, future.job_id))
        return job.state == "held" and job.stamp == future._stamp

    def cancel(self, future: JobFuture, only_untried: bool) -> str | None:
        """Cancel the future's job, and return the store's reply."""
        if not self.client.usable:
            return None
        job_id, stamp = future.job_id, future._stamp
        reply = self.client.store.run(Cancel(self.client.queue, job_id, only_untried, stamp))
        if reply == "cancelled":
            self._deliver(JobOutcome(job_id, stamp, "cancelled"))
        return reply

    def unfinished(self, ids: list[str]) -> set[str]:
        """Read the outcomes of `ids`, and return the ids whose futures are still pending."""
        asked = unread = [job_id for job_id in ids if job_id in self._pending]
        while unread:
            unread = self._read(unread[:_IDS_PER_READ])[0] + unread[_IDS_PER_READ:]
        return {future.job_id for future in self._futures_of(asked)}

    def join(self) -> None:
        """Wait for the thread, which ends once the client is closed."""
        self._waiter.wake()
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _add(self, future: JobFuture) -> None:
        with self._lock:
            future._group = self._pending.setdefault(future.job_id, WeakSet())
            future._group.add(future)
            self._on_notice([future.job_id])
            if self._thread is None:
                self._waiter = Waiter()  # The previous thread may still be using the old waiter.
                self._thread = threading.Thread(
                    target=self._run, args=(self._waiter,), name="callq-results", daemon=True
                )
                self._thread.start()

    def _on_notice(self, ids: Names) -> None:
        with self._lock:
            self._mark_to_read(self._pending if ids is None else ids)
            if self._to_read:
                self._waiter.wake()

    def _mark_to_read(self, ids: Iterable[str]) -> None:
        with self._lock:
            self._to_read.update((job_id, None) for job_id in ids if job_id in self._pending)

    def _run(self, waiter: Waiter) -> None:
        with waiter:
            waiter.watch(self.client.store, self.client.queue, "outcomes", self._on_notice)
            # Most futures are of new jobs, with nothing to read yet.
            waiter.sleep(_FIRST_READ_DELAY)
            while (ids := self._next_ids()) is not None:
                start, before = time.monotonic(), len(self._pending)
                lease_ends = self._read_or_fail(ids)
                if len(ids) >= _IDS_PER_READ > 2 * (before - len(self._pending)):
                    # A full page was read and under half of it had ended. Pause, to leave most of
                    # the store's time to the consumers.
                    time.sleep(min(4 * (time.monotonic() - start), 0.05))
                if self._pending and not self._to_read:
                    # A lapsed lease may kill a job, but only when the store is next asked.
                    waiter.sleep(lease_ends)

    def _next_ids(self) -> list[str] | None:
        """The next page of ids to read, or None to end the thread."""
        with self._lock:
            if not self._pending:
                self._thread = None
                self._to_read.clear()
                return None
            oldest = []
            # A polled store does not say which jobs changed, so all are read in turn. Jobs mostly
            # end in order, so the oldest are read every time.
            if self.client.store.is_polled:
                oldest = list(itertools.islice(self._pending, _IDS_PER_READ))
                self._mark_to_read([] if self._to_read else self._pending)
            page = list(itertools.islice(self._to_read, _IDS_PER_READ))
            for job_id in page:
                del self._to_read[job_id]
            return [job_id for job_id in dict.fromkeys(oldest + page) if job_id in self._pending]

    def _read_or_fail(self, ids: list[str]) -> float:
        """Read outcomes, or fail every future on an error.

        Returns the seconds until a lease ends.
        """
        try:
            if self.client.closed:
                raise StoreError("the queue was closed; future(job_id) waits for the job again")
            unread, lease_ends = self._read(ids)
        except Exception as error:
            for future in filter(self._claim, self._futures_of(self._pending)):
                _call_logging_errors(future.set_exception, error)
            return FOREVER
        self._mark_to_read(unread)
        return lease_ends

    def _read(self, ids: list[str]) -> tuple[list[str], float]:
        """Read and deliver outcomes.

        Returns the ids left unread, and the seconds until a lease ends.
        """
        jobs = dict.fromkeys((future.job_id, future._stamp) for future in self._futures_of(ids))
        ids, stamps = [job_id for job_id, _ in jobs], [stamp for _, stamp in jobs]
        page = self.client.store.run(GetOutcomes(self.client.queue, ids, stamps))
        for outcome in page.outcomes:
            self._deliver(outcome)
        return ids[page.ids_read :], page.lease_ends

    def _futures_of(self, ids: Iterable[str]) -> list[JobFuture]:
        with self._lock:
            return [future for job_id in ids for future in self._pending.get(job_id, ())]

    def _deliver(self, outcome: JobOutcome) -> None:
        for future in self._futures_of([outcome.id]):
            if future._stamp == outcome.stamp and (not outcome.has_ended or self._claim(future)):
                future._apply(outcome)

    def _claim(self, future: JobFuture) -> bool:
        """Remove `future` from the pending ones. Only the thread that succeeds may end it."""
        with self._lock:
            if future._group is None:
                return False
            future._group.remove(future)
            future._group = None
            self._with_callbacks.discard(future)
            return True


def _call_logging_errors(function: Callable[[Any], object], argument: Any) -> None:
    """Other futures must still end if a callback calls sys.exit, or a future is already set."""
    try:
        function(argument)
    except BaseException:
        logging.getLogger("callq").exception("could not deliver the outcome of a job")


def _result_of(outcome: JobOutcome) -> Any:
    job = f"job {outcome.id!r}"
    match outcome.state:
        case "interrupted":
            return TaskInterrupted(f"{job} was stopped on request")
        case "dead":
            return JobFailed(f"{job} is dead after its last attempt:\n{outcome.failures[-1].text}")
        case "gone":
            return ResultLost(
                f"{job} has no result: it expired or was collected already, "
                "or the job was removed, was replaced by one with its key, or gave none"
            )
    try:
        return payloads.decode(outcome.result)
    except PayloadError as error:
        return error
