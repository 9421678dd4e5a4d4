"""Futures for the results of jobs, and the thread that settles them.

Outcomes are read from the store, and notices only say which to read, so no reply can come too
early or be missed. The thread lasts while any future is pending.
"""

import atexit
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from callq import waits
from callq.errors import TaskInterrupted
from callq.jobs import payloads
from callq.jobs.client import StoreClient
from callq.jobs.errors import JobFailed, PayloadError, ResultLost, StoreError
from callq.jobs.operations import Cancel, Forget, GetOutcomes, Inspect, JobOutcome
from callq.jobs.rules import FOREVER
from callq.jobs.stores.notices import Named
from callq.jobs.waiting import Waiter

_IDS_PER_LOOK = 250
_FIRST_LOOK = 0.01
_CANCELLED = object()


class JobFuture(Future[Any]):
    """The result of the job `job_id`: a `concurrent.futures.Future` that can also be awaited.

    `progress` is the last value that the job gave `callq.current().progress` under `callq work`,
    or None.
    """

    def __init__(self, job_id: str, collector: "ResultCollector", may_be_reused: bool) -> None:
        super().__init__()
        self.job_id = job_id
        self.progress: Any = None
        self._collector = collector
        self._may_be_reused = may_be_reused
        self._encoded_progress = b""
        self._progress_callbacks: list[Callable[[Any], object]] = []
        self._progress_lock = threading.RLock()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        for seconds in waits.slices(timeout):
            with suppress(TimeoutError):
                return super().exception(seconds)
        raise TimeoutError

    def running(self) -> bool:
        """Whether a consumer holds the job at this moment. It asks the store."""
        return not self.done() and self._collector.is_held(self.job_id)

    def cancel(self) -> bool:
        """Remove the job from the queue, unless a consumer has ever taken it."""
        if not self.done():
            self._collector.cancel(self.job_id, only_untried=True)
        return self.cancelled()

    def interrupt(self) -> bool:
        """Cancel the job, or stop it for good if it is running. False if it had already ended.

        `callq work` stops a running job and keeps its worker, and the future then raises
        TaskInterrupted. Any other consumer runs it to its end, but it is never tried again.
        """
        return not self.done() and self._collector.cancel(self.job_id, only_untried=False)

    def add_progress_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(value)` when `progress` changes, and at once if there is a value already."""
        with self._progress_lock:
            self._progress_callbacks.append(fn)
            if self._encoded_progress:
                _call_logging_errors(fn, self.progress)

    def __await__(self) -> Generator[Any, None, Any]:
        """Cancelling the coroutine leaves the job alone, since jobs outlive their producers."""
        import asyncio

        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(future: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        self.add_done_callback(wake)
        yield from ended.wait().__await__()
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

    def _show_progress(self, encoded: bytes) -> None:
        with self._progress_lock:
            if encoded and encoded != self._encoded_progress:
                self._encoded_progress, self.progress = encoded, payloads.decode(encoded)
                for callback in list(self._progress_callbacks):
                    _call_logging_errors(callback, self.progress)

    def _end(self, outcome: Any) -> None:
        """Take a result, an error or `_CANCELLED`. A result is data, so it is neither of those."""
        if outcome is _CANCELLED:
            try:
                super().cancel()
            finally:
                self.set_running_or_notify_cancel()  # `wait` sees a cancellation only after this.
        elif isinstance(outcome, Exception):
            self.set_exception(outcome)
        else:
            self.set_result(outcome)


class _Ending(NamedTuple):
    future: JobFuture
    result: Any
    progress: bytes = b""
    is_stored: bool = False  # and so must be deleted


class ResultCollector:
    """Owns the pending futures of one client."""

    def __init__(self, client: StoreClient) -> None:
        self.client = client
        self._lock = threading.RLock()
        self._pending: dict[str, JobFuture] = {}
        self._to_read: dict[str, None] = {}  # the ids that may have news, in the order to read them
        self._reading = threading.RLock()  # so that an outcome has one reader
        self._waiter = Waiter()
        self._thread: threading.Thread | None = None
        _collectors.add(self)

    def watch(self, job_id: str, may_be_reused: bool = True) -> JobFuture:
        with self._lock:
            future = self._pending.setdefault(job_id, JobFuture(job_id, self, may_be_reused))
            self._hear([job_id])
            if self._thread is None:
                self._waiter = Waiter()  # The last thread may still be leaving its own.
                self._thread = threading.Thread(
                    target=self._run, args=(self._waiter,), name="callq-results", daemon=True
                )
                self._thread.start()
        return future

    def is_held(self, job_id: str) -> bool:
        job = self.client.usable and self.client.store.run(Inspect(self.client.queue, job_id))
        return bool(job and job.state == "held")

    def cancel(self, job_id: str, only_untried: bool) -> bool:
        if not self.client.usable:
            return False
        with self._reading:
            asked = self._futures_of([job_id])
            reply = self.client.store.run(Cancel(self.client.queue, job_id, only_untried))
            if reply != "cancelled":
                return reply == "stopping"
            ended = self._claim(asked, [JobOutcome(job_id, "cancelled")])
        self._deliver(ended)
        return True

    def unfinished(self, ids: list[str]) -> set[str]:
        """Of `ids`, those whose futures are still pending once the store has been asked."""
        asked = unread = [job_id for job_id in ids if job_id in self._pending]
        while unread:
            unread = self._read(unread[:_IDS_PER_LOOK])[0] + unread[_IDS_PER_LOOK:]
        return {job_id for job_id in asked if job_id in self._pending}

    def join(self) -> None:
        """Wait for the thread, which ends once the client is closed."""
        self._waiter.wake()
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _hear(self, ids: Named) -> None:
        with self._lock:
            self._mark(self._pending if ids is None else ids)
            if self._to_read:
                self._waiter.wake()

    def _mark(self, ids: Iterable[str]) -> None:
        with self._lock:
            self._to_read.update((job_id, None) for job_id in ids if job_id in self._pending)

    def _run(self, waiter: Waiter) -> None:
        with waiter:
            waiter.watch(self.client.store, self.client.queue, "outcomes", self._hear)
            waiter.sleep(_FIRST_LOOK)  # Most futures are of new jobs, with nothing to read yet.
            while (ids := self._next_ids()) is not None:
                start, before = time.monotonic(), len(self._pending)
                lease_ends = self._collect(ids)
                if len(ids) >= _IDS_PER_LOOK > 2 * (before - len(self._pending)):
                    # Few had ended. Leave most of the store's time to the consumers.
                    time.sleep(min(4 * (time.monotonic() - start), 0.05))
                if self._pending and not self._to_read:
                    waiter.sleep(lease_ends)  # A job can die then, once somebody looks.

    def _next_ids(self) -> list[str] | None:
        """A page of those with news, or None to end the thread."""
        with self._lock:
            if not self._pending:
                self._thread = None
                return None
            oldest = []
            if self.client.store.is_polled:  # Any may have news, but jobs mostly end in order.
                oldest = list(itertools.islice(self._pending, _IDS_PER_LOOK))
                self._mark([] if self._to_read else self._pending)
            page = list(itertools.islice(self._to_read, _IDS_PER_LOOK))
            for job_id in page:
                del self._to_read[job_id]
            return [job_id for job_id in dict.fromkeys(oldest + page) if job_id in self._pending]

    def _collect(self, ids: list[str]) -> float:
        """Returns the seconds until a lease next ends."""
        try:
            if self.client.closed:
                raise StoreError("the queue was closed; future(job_id) waits for the job again")
            unread, lease_ends = self._read(ids)
        except Exception as error:
            with self._lock:
                futures, self._pending = self._pending, {}
            self._deliver([_Ending(future, error) for future in futures.values()])
            return FOREVER
        self._mark(unread)
        return lease_ends

    def _read(self, ids: list[str]) -> tuple[list[str], float]:
        """Returns the ids that did not fit in the reply, and the seconds until a lease ends."""
        with self._reading:
            asked = self._futures_of(ids)
            page = self.client.store.run(GetOutcomes(self.client.queue, ids))
            ended = self._claim(asked, [x for x in page.outcomes if x.kind != "unfinished"])
        for outcome in page.outcomes:
            if outcome.kind == "unfinished" and (future := asked.get(outcome.id)):
                _call_logging_errors(future._show_progress, outcome.progress)
        self._deliver(ended)
        return ids[page.ids_read :], page.lease_ends

    def _futures_of(self, ids: list[str]) -> dict[str, JobFuture]:
        """Taken before asking the store, whose reply is not about a later job with the same key."""
        with self._lock:
            return {job_id: self._pending[job_id] for job_id in ids if job_id in self._pending}

    def _claim(self, asked: dict[str, JobFuture], outcomes: list[JobOutcome]) -> list[_Ending]:
        """Take the futures of `outcomes` out of those pending."""
        endings = []
        for outcome in outcomes:
            if future := asked.get(outcome.id):
                result = _result_of(outcome)
                # One that cannot be read here is left for a program that can read it.
                is_stored = not isinstance(result, JobFailed | ResultLost | PayloadError)
                endings.append(_Ending(future, result, outcome.progress, is_stored))
        # Deleted any later, the outcome under a key could be that of the key's next job.
        self._forget([each for each in endings if each.future._may_be_reused])
        with self._lock:
            return [each for each in endings if self._pending.pop(each.future.job_id, None)]

    def _deliver(self, endings: list[_Ending]) -> None:
        """Callbacks run here, so no lock may be held."""
        for future, result, progress, _ in endings:
            _call_logging_errors(future._show_progress, progress)
            _call_logging_errors(future._end, result)
        self._forget([each for each in endings if not each.future._may_be_reused])

    def _forget(self, endings: list[_Ending]) -> None:
        if ids := [each.future.job_id for each in endings if each.is_stored]:
            with suppress(StoreError):  # They expire by themselves.
                self.client.store.run(Forget(self.client.queue, ids))


def _call_logging_errors(function: Callable[[Any], object], argument: Any) -> None:
    """A callback may call sys.exit, or the future be set already. The others must still end."""
    try:
        function(argument)
    except BaseException:
        logging.getLogger("callq").exception("could not deliver the outcome of a job")


def _result_of(outcome: JobOutcome) -> Any:
    job = f"job {outcome.id!r}"
    match outcome.kind:
        case "cancelled":
            return _CANCELLED
        case "interrupted":
            return TaskInterrupted(f"{job} was stopped on request")
        case "dead":
            return JobFailed(f"{job} is dead after its last attempt:\n{outcome.content.decode()}")
        case "gone":
            return ResultLost(
                f"{job} has no result: it expired or was collected already, "
                "or the job was removed or gave none"
            )
    try:
        return payloads.decode(outcome.content)
    except PayloadError as error:
        return error


_collectors: weakref.WeakSet[ResultCollector] = weakref.WeakSet()


@atexit.register
def _finish_forgetting() -> None:
    """A program often ends on its last result, while that is still being deleted."""
    for collector in list(_collectors):
        if (thread := collector._thread) and collector.client.usable and not collector._pending:
            thread.join(timeout=1)
