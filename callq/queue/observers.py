"""Telling observers, and the `callq` log, what becomes of tasks and workers.

Events wait in a `SimpleQueue`, to which any thread can add without a lock. One thread takes them to
the observers in order, so a slow observer delays only later events.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal, TypeAlias

from callq.errors import Verdict, crash_error
from callq.queue.executors import DeferredExecutor, run_quietly
from callq.wire.notices import Retrying, WorkerChanged

log = logging.getLogger("callq")


@dataclass(frozen=True)
class TaskEvent:
    """A task, a stream, or an item of a map or a batch, has ended.

    Attributes:
        name: The name of its function.
        status: "success", "error", "crash", "timeout" or "cancel".
        worker: The index of the worker that ran it, or None.
        waited: Seconds until it first started, or until it ended if it never did.
        seconds: How long its last attempt ran, if its worker could say.
        attempt: 1, or more if it was retried.
        batch_size: How many items its batch had, or None if it was in none.
    """

    name: str
    status: Verdict
    worker: int | None = None
    waited: float = 0.0
    seconds: float | None = None
    attempt: int = 1
    batch_size: int | None = None


@dataclass(frozen=True)
class WorkerEvent:
    """A worker has "started", which is to say it is set up, or has "left".

    Attributes:
        reason: Why it left.
        crashed: Whether it left without being asked to.
    """

    kind: Literal["started", "left"]
    worker: int
    pid: int
    reason: str = ""
    crashed: bool = False
    exitcode: int | None = None


Event: TypeAlias = TaskEvent | WorkerEvent


class Observers:
    def __init__(
        self, functions: list[Callable[[Event], object]], inline: DeferredExecutor | None
    ) -> None:
        """`inline` is the executor that calls the observers, in a queue that starts no thread."""
        self.functions = functions
        self.threads: list[threading.Thread] = []
        self._inline = inline
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._lock = threading.Lock()  # in case two threads publish the first event at once

    def publish(self, event: Event) -> None:
        if self._inline is not None:
            self._inline.put(self._call, event)
            return
        self._events.put(event)
        if not self.threads:
            thread = threading.Thread(target=self._serve, name="callq-observers", daemon=True)
            self.threads.append(thread)  # first, since an observer may ask whether it is our thread
            try:
                thread.start()
            except RuntimeError:  # the interpreter is exiting, so `close` does its work
                self.threads.remove(thread)

    def _serve(self) -> None:
        with self._lock:
            while (event := self._events.get()) is not None:
                self._call(event)
            self._events.put(None)

    def _call(self, event: Event) -> None:
        for function in self.functions:
            run_quietly(function, event)

    def close(self) -> None:
        self._events.put(None)
        for thread in filter(threading.Thread.is_alive, self.threads):
            thread.join()
        self._serve()


def worker_event(change: WorkerChanged) -> WorkerEvent:
    _, worker, pid, worker_exit, why, _ = change
    if worker_exit is None:
        return WorkerEvent("started", worker, pid)
    reason = str(crash_error(worker_exit)) if why is None else why or "the queue shut down"
    return WorkerEvent("left", worker, pid, reason, why is None, worker_exit.exitcode)


def log_departure(event: WorkerEvent) -> None:
    if event.crashed:
        log.warning("%s", event.reason)
    else:
        level, verb = (logging.WARNING, "was killed") if event.exitcode else (logging.INFO, "left")
        log.log(level, "worker %d (pid %d) %s: %s", event.worker, event.pid, verb, event.reason)


def log_retry(retry: Retrying) -> None:
    _, name, attempt, worker, failure, delay = retry
    error, when = failure.rpartition(".")[2], f"in {delay:g} s" if delay else "now"
    log.warning(
        "%s failed with %s on worker %d (attempt %d); retrying %s",
        name,
        error,
        worker,
        attempt,
        when,
    )
