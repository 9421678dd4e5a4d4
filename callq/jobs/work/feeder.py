"""Takes jobs while a worker is idle, and tells the store how each one ends.

One thread makes every request to the store. Finished tasks, progress, notices and signals only wake
that thread.
"""

import functools
import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import callq
from callq.errors import Unsupported, WorkerCrashed
from callq.jobs import payloads
from callq.jobs.client import Hold, StoreClient
from callq.jobs.errors import (
    LeaseLost,
    PayloadError,
    RequestTooLarge,
    StoreFull,
    StoreUnavailable,
)
from callq.jobs.failures import FailedAttempt
from callq.jobs.operations import AskedToStop, NoJob, ReportProgress
from callq.jobs.rules import FOREVER, LONGEST_BACKOFF, RESULT_LIFETIME
from callq.jobs.stores import StoreAddress
from callq.jobs.waiting import Waiter
from callq.jobs.work.tasks import Encoded, Unstorable, run_batch, run_job

log = logging.getLogger("callq.work")

_PROGRESS_INTERVAL = 0.1  # Each report is a synced write.
_MAX_PROGRESS = 100_000
_RETRY = 1
_WORKER_CHECK = 0.02
_BATCH_WAIT = 5  # Only a batch that loses a job before it starts waits this long.


@dataclass(frozen=True)
class WorkSettings:
    """The options of `callq work`."""

    store: StoreAddress
    functions: dict[str, str]  # Each queue's `module:function`, in order of preference.
    setup: str | None
    preload: list[str]
    workers: int | None
    timeout: float | None
    lease: float
    max_attempts: int | None
    burst: bool
    batch: int | None  # The most jobs in a list. None calls the function with a bare job.


@dataclass(eq=False)
class RunningJob:
    client: StoreClient
    hold: Hold
    task: "callq.Future[Encoded]"
    interrupted: bool = False
    reported: Any = None  # The progress last sent to the store.
    report_at: float = 0
    settle_at: float = 0
    warnings: set[str] = field(default_factory=set)

    @property
    def has_progress(self) -> bool:
        return self.task.progress is not self.reported

    def interrupt(self) -> None:
        if not self.interrupted:
            self.interrupted = True
            with suppress(Unsupported):  # On such a backend the task runs to its end.
                self.task.interrupt()

    def warn_once(self, problem: str, cause: object) -> None:
        if problem not in self.warnings:
            self.warnings.add(problem)
            log.warning("Job %r: %s: %s", self.hold.job_id, problem, cause)


class Feeder:
    def __init__(
        self, settings: WorkSettings, clients: list[StoreClient], pool: "callq.TaskQueue"
    ) -> None:
        self.draining = False
        self.interrupting = False
        self.settled_at = 0.0
        self._settings = settings
        self._pool = pool
        self._with_timeout = pool.options(timeout=settings.timeout)
        self._jobs_per_worker = settings.batch or 1
        self._clients = clients
        self._running: list[RunningJob] = []
        self._waiter = Waiter()
        self._has_stop_notice = False
        self._ready = pool.ready()

    # For the main thread.

    def stop(self, interrupt: bool) -> None:
        """Take no more jobs. With `interrupt`, also stop the running ones and give them back."""
        self.draining, self.interrupting = True, interrupt
        if interrupt:
            for job in list(self._running):
                job.interrupt()
        else:
            log.info("Draining: waiting for %d running", len(self._running))
        self._waiter.wake()

    def has_work_to_wait_for(self) -> bool:
        """Whether the command must go on waiting, even if the store does not answer.

        A drain waits until its results are stored. An interrupt waits only for its tasks to stop.
        """
        if self.interrupting:
            return not all(job.task.done() for job in list(self._running))
        return bool(self._running) or not self.draining

    def abandon(self) -> None:
        for client in self._clients:
            client.abandon()

    # The feeder's own thread.

    def run(self) -> None:
        try:
            with self._waiter:
                for client in self._clients:
                    self._waiter.watch(client.store, client.queue, "jobs")
                    self._waiter.watch(client.store, client.queue, "stops", self._on_stop_notice)
                while self._running or not self.draining:
                    self._step()
        finally:
            for client in self._clients:
                client.close()

    def _step(self) -> None:
        try:
            self._interrupt_cancelled_jobs()
            wait = min([self._update(job) for job in list(self._running)], default=FOREVER)
            wait = min(wait, self._fill_workers())
        except (StoreUnavailable, StoreFull) as error:
            log.warning("%s", error)
            self._has_stop_notice, wait = True, 0
            # Not the waiter's sleep, which an outage's stream of notices would cut short.
            time.sleep(_RETRY)
        if self._running or not self.draining:
            self._waiter.sleep(wait)

    def _on_stop_notice(self, ids: object) -> None:
        self._has_stop_notice = True
        self._waiter.wake()

    def _interrupt_cancelled_jobs(self) -> None:
        has_notice, self._has_stop_notice = self._has_stop_notice, False
        for client in self._clients:
            jobs = {job.hold.token: job for job in self._running if job.client is client}
            if jobs and (has_notice or client.store.is_polled):
                for token in client.store.run(AskedToStop(client.queue, list(jobs))):
                    jobs[token].interrupt()

    def _update(self, job: RunningJob) -> float:
        """Store a job's progress and its end. Returns the seconds until the next update is due."""
        is_done, now = job.task.done(), time.monotonic()
        if job.has_progress and (is_done or now >= job.report_at):
            self._report_progress(job)
        if not is_done:
            return job.report_at - now if job.has_progress else FOREVER
        if now >= job.settle_at:
            try:
                self._settle(job)
            except StoreFull as error:  # The other jobs go on, and may make room for it.
                job.warn_once("its result is waiting for room", error)
                job.settle_at = now + _RETRY
            except LeaseLost as error:
                log.warning("%s", error)
        if job.client.has(job.hold):
            return job.settle_at - now
        self._running.remove(job)
        self.settled_at = time.monotonic()
        return FOREVER

    def _report_progress(self, job: RunningJob) -> None:
        progress = job.task.progress
        try:
            payload = payloads.encode(progress, "progress", _MAX_PROGRESS)
            job.client.store.run(ReportProgress(job.client.queue, job.hold.token, payload))
        except (PayloadError, StoreFull) as error:
            job.warn_once("its progress is not stored", error)
        job.reported, job.report_at = progress, time.monotonic() + _PROGRESS_INTERVAL

    def _settle(self, job: RunningJob) -> None:
        client, hold, task = job.client, job.hold, job.task
        if task.cancelled() or self._was_stopped(job):
            client.release(hold)  # The store ends a job that was asked to stop.
            return
        # An exception can be falsy, if its class defines `__len__` or `__bool__`.
        outcome = task.result() if (raised := task.exception()) is None else raised
        if isinstance(outcome, Unstorable):
            outcome = hold.unstorable = outcome.error
        elif not isinstance(outcome, BaseException):
            try:
                client.finish(hold, outcome, RESULT_LIFETIME)
                return
            except RequestTooLarge as error:
                outcome = hold.unstorable = error
        log.warning("Job %r failed: %r", hold.job_id, FailedAttempt.of(outcome).headline)
        client.fail(hold, outcome)

    def _was_stopped(self, job: RunningJob) -> bool:
        """Whether the task failed through an interrupt, or a SIGTERM to its worker in a drain.

        A service manager sends SIGTERM to the workers too, which is no fault of the job's.
        """
        error = job.task.exception()
        terminated = isinstance(error, WorkerCrashed) and error.signal == signal.SIGTERM
        return error is not None and (job.interrupted or (self.draining and terminated))

    def _fill_workers(self) -> float:
        """Start a job on each idle worker. Returns the seconds until the next try is due."""
        while not self.draining and self._has_idle_worker():
            empty = self._start_next()
            self._waiter.record_take(found=empty is None)
            if empty is not None:
                # A burst waits for every retry, but not for a job delayed beyond the longest
                # back-off.
                is_over = not self._running and empty.delay_ends > LONGEST_BACKOFF
                if self._settings.burst and is_over:
                    self.draining = True
                return min(empty)
        # Nothing announces that a worker has come up.
        capacity = self._pool.max_workers * self._jobs_per_worker
        has_capacity = not self.draining and len(self._running) < capacity
        return _WORKER_CHECK if has_capacity else FOREVER

    def _start_next(self) -> NoJob | None:
        """Start a job or a batch from the first queue that has one, or say when to try again."""
        soonest = NoJob(FOREVER, FOREVER)
        for client in self._clients:
            jobs: list[tuple[Hold, bytes]] = []
            try:
                while len(jobs) < self._jobs_per_worker:
                    taken = client.try_take(self._settings.lease, self._settings.max_attempts)
                    if isinstance(taken, NoJob):
                        soonest = NoJob(*map(min, soonest, taken))
                        break
                    jobs.append(taken)
            finally:  # Jobs already held must run, even if the store has just gone away.
                self._start(client, jobs)
            if jobs:
                return None
        return soonest

    def _start(self, client: StoreClient, jobs: list[tuple[Hold, bytes]]) -> None:
        if self.draining or not jobs:
            for hold, _ in jobs:
                client.release(hold)
            return
        submit = self._submitter(self._settings.functions[client.queue], len(jobs))
        for hold, payload in jobs:
            job = RunningJob(client, hold, submit(payload))
            self._running.append(job)
            if self.interrupting:  # The main thread's `stop` may have missed this job.
                job.interrupt()
            job.task.add_progress_callback(self._waiter.wake)
            job.task.add_done_callback(self._waiter.wake)

    def _submitter(self, function: str, count: int) -> "Callable[[bytes], callq.Future[Encoded]]":
        if self._settings.batch is None:
            return functools.partial(self._with_timeout.submit, run_job, function)
        # The idle worker would start on the first job alone. `max_wait` makes it wait for them all.
        run = functools.partial(run_batch, function)
        return self._with_timeout.batched(run, max_size=count, max_wait=_BATCH_WAIT).submit

    def _has_idle_worker(self) -> bool:
        status = self._pool.status()
        if self._ready.done():
            self._ready.result()  # Raises if workers cannot be set up, rather than wait for ever.
            self._ready = self._pool.ready()
        idle = sum(worker.state == "idle" for worker in status.workers)
        capacity = len(status.workers) * self._jobs_per_worker
        return idle > status.pending and len(self._running) < capacity
