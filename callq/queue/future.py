"""A standard future that can also be awaited and interrupted, and that shows progress."""

import concurrent.futures
import logging
import sys
from _thread import LockType, RLock, allocate_lock
from collections.abc import Callable, Generator, Sequence
from concurrent.futures._base import CANCELLED, FINISHED, PENDING, RUNNING
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from callq.errors import Unsupported
from callq.queue.flag import pass_gate
from callq.worker.control import uninterruptible

if TYPE_CHECKING:
    from callq.queue.jobs import Job

T = TypeVar("T")


class _Condition(RLock):  # type: ignore[misc]
    """As much of `threading.Condition` as a future uses, at a fifth of the time and memory."""

    sleepers: tuple[LockType, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        gate = allocate_lock()
        gate.acquire()
        self.sleepers += (gate,)
        try:
            self.release()
            pass_gate(gate, timeout)
        finally:
            self.acquire()
            if self.sleepers:
                self.sleepers = tuple(other for other in self.sleepers if other is not gate)

    def notify_all(self) -> None:
        if sleepers := self.sleepers:
            self.sleepers = ()
            for gate in sleepers:
                gate.release()


class Future(concurrent.futures.Future[T]):
    """The outcome of a task."""

    progress: Any = None  # the last value that the task gave to `current().progress`
    seed: int | None = None
    worker: int | None = None  # with the next two, set once the task has ended
    seconds: float | None = None
    warnings: Sequence[Warning] = ()

    _job: "Job | None" = None  # until it has ended
    _has_progress = False
    _progress_callbacks: tuple[tuple[Callable[[Any], object], RLock], ...] = ()
    _done_callbacks: list[Callable[[Any], object]]

    def __init__(self) -> None:
        # The six attributes that `wait` and `as_completed` rely on.
        self._condition = _Condition()  # type: ignore[assignment]
        self._state = PENDING
        self._result = None
        self._exception = None
        self._waiters = []
        self._done_callbacks = []

    def cancel(self) -> bool:
        """Keep the task from ever running. False if it has started."""
        if (job := self._job) is not None and self._state == PENDING and not job.engine.forked:
            job.engine.change(job.cancel)
        return self.cancelled()

    def interrupt(self) -> bool:
        """Cancel the task, or stop it if it is running. False if it had already ended."""
        job = self._job
        return job is not None and bool(job.engine.change(job.stop))

    def running(self) -> bool:
        job = self._job
        if job is not None and self._state == PENDING and not job.engine.forked:
            started = job.engine.change_only(job.has_started)
            with self._condition:
                if started and self._state == PENDING:
                    self._state = RUNNING
        return super().running()

    def result(self, timeout: float | None = None) -> T:
        try:
            if (job := self._job) is not None and timeout != 0 and job.engine.poll_for:
                job.engine.poll_for(job)
            del job
            if self._state != FINISHED:
                super().exception(timeout)
            if self._exception is not None:  # the standard one overlooks a falsy exception
                raise self._exception
            return self._result  # type: ignore[return-value]
        finally:
            del self  # or the exception's traceback would form a cycle with it

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        asking = sys._getframe(1).f_globals.get("__name__") if error is not None else None
        return (
            fit_for_asyncio(error) if error is not None and asking == "asyncio.futures" else error
        )

    def add_progress_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(value)` for each progress value, starting with the latest if there is one."""
        # A lock of its own keeps its values in order. The driver needs the future's.
        with (order := RLock()):
            with self._condition:
                self._progress_callbacks += ((fn, order),)
                has_progress, value = self._has_progress, self.progress
            if has_progress:
                _call_quietly(fn, value)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        bell = Doorbell()
        with self._condition:
            if not (done := self.done()):
                self._waiters.append(bell)  # type: ignore[arg-type]
        try:
            if not done:
                yield from bell.rung
        except asyncio.CancelledError:
            with suppress(Unsupported):
                self.interrupt()
            raise
        if self.cancelled():
            raise asyncio.CancelledError
        try:
            if self._exception is not None:
                raise fit_for_asyncio(self._exception)
            return self.result()
        finally:
            del self  # as in `result`

    def _show_progress(self, value: Any) -> None:
        with self._condition:
            self.progress, self._has_progress = value, True
            callbacks = self._progress_callbacks
        for callback, order in callbacks:
            with order:
                _call_quietly(callback, value)

    def _finish_without_callbacks(self, value: Any) -> bool:
        """Set the result, unless that would run the user's code."""
        with self._condition:
            if self._done_callbacks:
                return False
            if self._state != FINISHED:
                self._result, self._state = value, FINISHED
                for waiter in self._waiters:
                    waiter.add_result(self)
                self._condition.notify_all()
        return True

    @uninterruptible
    def _mark_cancelled(self) -> None:
        """The callbacks are left for `_invoke_callbacks`."""
        with self._condition:
            self._state = CANCELLED
            self._condition.notify_all()
            self.set_running_or_notify_cancel()


def fit_for_asyncio(error: BaseException) -> BaseException:
    """A task's SystemExit would end the caller's loop, and its StopIteration would never arrive."""
    if not isinstance(error, SystemExit | KeyboardInterrupt | StopIteration):
        return error
    replacement = RuntimeError(f"the task raised {error!r}")
    replacement.__cause__ = error
    return replacement


def _call_quietly(callback: Callable[[Any], object], value: Any) -> None:
    try:
        callback(value)
    except Exception:
        logging.getLogger("callq").exception("a progress callback raised")


class Doorbell:
    """Wakes a coroutine from any thread. It has the methods of a future's waiter."""

    def __init__(self) -> None:
        import asyncio

        self._loop = asyncio.get_running_loop()
        self.rung: asyncio.Future[None] = self._loop.create_future()

    def ring(self, _: object = None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if not self.rung.done():
            self.rung.set_result(None)

    add_result = add_exception = add_cancelled = ring
