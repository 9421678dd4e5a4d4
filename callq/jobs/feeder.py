"""`callq work`: feeds a job queue to a TaskQueue."""

import functools
import logging
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import callq
from callq.errors import CallqError, WorkerCrashed
from callq.jobs.errors import LeaseLost, PayloadError, StoreFull, StoreUnavailable
from callq.jobs.polling import pause_after
from callq.jobs.queue import JobQueue

log = logging.getLogger("callq.work")


def work(
    jobs: JobQueue, function: str, setup: str | None, workers: int | None, timeout: float | None
) -> int:
    """Run jobs until a signal comes, and return the exit status."""
    terms = (os.getcwd(), function, setup)
    try:
        pool = callq.TaskQueue(workers, initializer=_prepare_worker, initargs=terms)
    except ValueError as error:  # such as an unknown CALLQ_BACKEND
        raise CallqError(str(error)) from error
    with pool:
        feeder = Feeder(jobs, pool, function, timeout)
        signal.signal(signal.SIGTERM, feeder.on_signal)
        signal.signal(signal.SIGINT, feeder.on_signal)
        log.info("Feeding %r to %s", jobs, function)
        feeder.run()
        if any(worker.state == "starting" for worker in pool.status().workers):
            pool.terminate_workers()  # Loading a model is not worth waiting for now.
    return 130 if feeder.interrupting else 0


class Feeder:
    """One thread takes and settles every job. Signals and finished tasks only wake it."""

    def __init__(
        self, jobs: JobQueue, pool: "callq.TaskQueue", function: str, timeout: float | None
    ) -> None:
        self.draining = False
        self.interrupting = False
        self._jobs, self._store = jobs, jobs._link.store
        self._pool = pool
        self._submit = functools.partial(pool.options(timeout=timeout).submit, _run_job, function)
        self._running: dict[callq.Future[Any], str | None] = {}
        self._wake: SimpleQueue[object] = SimpleQueue()  # Its put is safe in a signal handler.
        self._ready = pool.ready()

    def on_signal(self, number: int, frame: object) -> None:
        self.interrupting = self.draining or number == signal.SIGINT
        self.draining = True
        if self.interrupting or not self._running:  # Nothing is worth waiting out an outage for.
            self._store.stop_waiting()
        self._wake.put(None)

    def run(self) -> None:
        quiet_since, announced = time.monotonic(), False
        while self._running or not self.draining:
            if self.draining and not announced:
                log.info("Draining: waiting for %d running", len(self._running))
                announced = True
            try:
                self._step()
            except (StoreUnavailable, StoreFull) as error:
                log.warning("%s", error)
                if self.interrupting:  # Their leases bring back the jobs that cannot be settled.
                    self._running = dict.fromkeys(self._running)
                elif self._running or not self.draining:
                    time.sleep(1)
            with suppress(Empty):
                self._wake.get(timeout=pause_after(time.monotonic() - quiet_since))
                quiet_since = time.monotonic()

    def _step(self) -> None:
        for task, job_id in list(self._running.items()):
            if task.done():
                if job_id is not None:
                    self._settle(job_id, task)
                del self._running[task]
            elif self.interrupting:
                task.interrupt()
        while not self.draining and self._has_idle_worker() and self._start_next():
            pass

    def _has_idle_worker(self) -> bool:
        status = self._pool.status()
        if self._ready.done():
            self._ready.result()  # Raises if workers cannot be set up, rather than wait for ever.
            self._ready = self._pool.ready()
        idle = sum(worker.state == "idle" for worker in status.workers)
        return idle > status.pending and len(self._running) < len(status.workers)

    def _start_next(self) -> bool:
        try:
            taken = self._jobs.take()
        except PayloadError as error:
            log.warning("%s %s", error, *getattr(error, "__notes__", [""]))
            return True
        if taken is None:
            return False
        job_id, job = taken
        # An earlier take of this id has lapsed or been cleared, and must not settle this one.
        self._running |= {task: None for task, held in self._running.items() if held == job_id}
        if self.draining:
            self._jobs.release(job_id)
            return False
        task = self._submit(job)
        self._running[task] = job_id
        task.add_done_callback(self._wake.put)
        return True

    def _settle(self, job_id: str, task: "callq.Future[Any]") -> None:
        try:
            if task.cancelled() or self._was_stopped(task.exception()):
                self._jobs.release(job_id)
            elif (error := task.exception() or self._finish(job_id, task.result())) is not None:
                log.warning("Job %r failed: %r", job_id, error)
                self._jobs.mark_reset(job_id, error)
        except LeaseLost as error:
            log.warning("%s", error)

    def _finish(self, job_id: str, result: Any) -> PayloadError | None:
        try:
            self._jobs.mark_done(job_id, result)
        except PayloadError as error:
            return error
        return None

    def _was_stopped(self, error: BaseException | None) -> bool:
        """A service manager sends SIGTERM to the workers too, which is no fault of the job's."""
        terminated = isinstance(error, WorkerCrashed) and error.signal == signal.SIGTERM
        return error is not None and (self.interrupting or (self.draining and terminated))


def _prepare_worker(folder: str, function: str, setup: str | None) -> None:
    sys.path.insert(0, folder)
    if setup:
        _resolve(setup)()
    _resolve(function)


def _run_job(function: str, job: Any) -> Any:
    return _resolve(function)(job)


@functools.cache
def _resolve(name: str) -> Callable[..., Any]:
    found: Callable[..., Any] = pkgutil.resolve_name(name)
    if not callable(found):
        raise TypeError(f"{name} is not a function")
    return found
