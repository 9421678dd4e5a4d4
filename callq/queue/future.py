"""A standard future that can also be awaited and interrupted, and that shows progress.

Reading one takes no lock, and neither does waiting: a waiter adds itself and then looks at the
state, while the thread that ends the future sets the state and then wakes the waiters. So a Ctrl-C
in `result` or `cancel` can leave nothing held that the pool's thread will need.
"""

import concurrent.futures
import logging
from _thread import RLock
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, InvalidStateError
from contextlib import suppress
from typing import Any, Protocol, Self, TypeVar, cast

from callq import _compat
from callq._compat import CANCELLED, FINISHED, PENDING, RUNNING
from callq.errors import Unsupported, Verdict
from callq.queue.waiting import LoopWaker, SignalSafeEvent

T = TypeVar("T")

_DONE = (FINISHED, CANCELLED)


class Source(Protocol):
    """The task behind a future, until it has ended."""

    def withdraw(self, interrupt: bool) -> bool: ...

    def has_started(self) -> bool: ...

    def refuse_a_fork(self) -> None: ...


class Future(concurrent.futures.Future[T]):
    """The outcome of a task: a `concurrent.futures.Future` that can also be awaited.

    Cancelling the coroutine that awaits it interrupts the task. Callbacks run on the queue's own
    threads, where a slow one delays no result and no timeout.

    Attributes:
        progress: The last value that the task gave to `current().progress`, or None.
        seed: The task's seed, on a seeded queue or view.
        seconds: How long it ran, once it has ended.
        warnings: What it warned of.
    """

    progress: Any = None
    seed: int | None = None
    warnings: Sequence[Warning] = ()

    _verdict: Verdict = "error"  # the status, if the future ends with an exception
    _has_progress = False
    _copiers: Sequence[Callable[[Any], None]] = ()  # called before the future ends: `inputs.py`
    _waiting: list[Any] | None = None
    _progress_callbacks: tuple[tuple[Callable[[Any], object], RLock], ...] = ()

    def __init__(self, source: Source | None = None) -> None:
        self._condition = RLock()  # type: ignore[assignment]  # nobody waits on it
        self._state = PENDING
        self._result = self._exception = None
        self._done_callbacks: Any = ()  # a list once there are any
        self._source = source
        self._worker: int | None = None
        self._waited: float | None = None
        self.seconds: float | None = None

    # The list is made on first use. One in each of many futures would slow the garbage collector.
    _waiters = cast(list[Any], property(lambda self: vars(self).setdefault("_waiting", [])))

    @property
    def status(self) -> Verdict | None:
        """How it ended: "success", "error", "crash", "timeout" or "cancel". None until then.

        Whatever the task itself raised is an "error", even a nested queue's `WorkerCrashed`.
        """
        if self._state != FINISHED:
            return "cancel" if self._state == CANCELLED else None
        return "success" if self._exception is None else self._verdict

    @property
    def worker(self) -> int | None:
        """The index of the worker that is running it, or that ran it. Else None."""
        self._look_up()
        return self._worker

    @property
    def waited(self) -> float | None:
        """Seconds from `submit` until it started, or ended without. None while it still waits."""
        self._look_up()
        return self._waited

    def _look_up(self) -> None:
        if (source := self._source) is not None:
            source.has_started()

    def done(self) -> bool:
        """Whether the task has ended or was cancelled."""
        return self._state in _DONE

    def cancelled(self) -> bool:
        """Whether the task was cancelled, in which case it never ran."""
        return self._state == CANCELLED

    def running(self) -> bool:
        """Whether the task has started and not yet ended. It can then no longer be cancelled."""
        if (source := self._source) is not None and self._state == PENDING:
            return source.has_started() and self._state not in _DONE
        return self._state == RUNNING

    def cancel(self) -> bool:
        """Keep the task from ever running. Returns False if it has started."""
        if (source := self._source) is not None:
            source.withdraw(interrupt=False)
        elif self._state == PENDING and self._end(CANCELLED):  # made by hand, not by a queue
            self._invoke_callbacks()
        return self._state == CANCELLED

    def interrupt(self) -> bool:
        """Cancel the task, or stop it if it is running. Returns False if it had already ended.

        A running task gets an exception that `except Exception` does not catch, and its future
        raises `TaskInterrupted`. Its worker stays, unless the task outlasts the queue's `grace`.
        Raises `Unsupported` if the backend cannot stop a running task.
        """
        source = self._source
        return source is not None and source.withdraw(interrupt=True)

    def result(self, timeout: float | None = None) -> T:
        """Wait for the task, and return its value or raise its error.

        Raises `TimeoutError` after `timeout` seconds, which does not stop the task.
        """
        try:
            if self._state != FINISHED:
                self._wait(timeout)
            if self._exception is not None:  # the standard future overlooks a falsy exception
                raise self._exception
            return self._result  # type: ignore[return-value]
        finally:
            del self  # or the exception's traceback would form a cycle with it

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait as `result` does, and return the task's error, or None."""
        if self._state != FINISHED:
            self._wait(timeout)
        error = self._exception
        return _fit_for_asyncio(error) if error and _compat.called_by_asyncio() else error

    def _wait(self, timeout: float | None) -> None:
        if (source := self._source) is not None:
            source.refuse_a_fork()
            del source
        ended: Any = SignalSafeEvent()
        self._waiters.append(ended)
        if self._state not in _DONE and not ended.wait(timeout):
            self._waiters.remove(ended)
            raise TimeoutError
        if self._state == CANCELLED:
            raise CancelledError

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        try:
            if self._state not in _DONE:
                waker: Any = LoopWaker()
                self._waiters.append(waker)
                if self._state not in _DONE:
                    yield from waker.woken
        except asyncio.CancelledError:
            with suppress(Unsupported):
                self.interrupt()
            raise
        if self._state == CANCELLED:
            raise asyncio.CancelledError
        try:
            if self._exception is not None:
                raise _fit_for_asyncio(self._exception)
            return self.result()
        finally:
            del self  # as in `result`

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Call `fn(future)` once the task has ended, or at once if it has."""
        with self._condition:
            if self._state not in _DONE:
                self._done_callbacks = self._done_callbacks or []
                self._done_callbacks.append(fn)
                return
        _call_quietly(fn, self)

    def add_progress_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(value)` for each progress value, starting with the latest if there is one.

        A slow callback misses older values. The last one arrives before the future ends.
        """
        with (order := RLock()):  # each callback's own lock keeps its values in order
            with self._condition:
                self._progress_callbacks += ((fn, order),)
                has_progress, value = self._has_progress, self.progress
            if has_progress:
                _call_quietly(fn, value)

    def set_result(self, result: T) -> None:
        """For a future made by hand. A queue ends its own."""
        self._set(result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        """For a future made by hand. A queue ends its own."""
        self._set(None, exception)

    def _set(self, value: Any, error: BaseException | None) -> None:
        if not self._end(FINISHED, value, error):
            raise InvalidStateError(f"{self._state}: {self!r}")
        self._invoke_callbacks()

    # For the queue.

    def _end(self, state: str, value: Any = None, error: BaseException | None = None) -> bool:
        """End the future and wake its waiters, but run no callback. False if it had ended."""
        with self._condition:
            if self._state in _DONE:
                return False
            self._result, self._exception, self._state, self._source = value, error, state, None
            for waiter in self._waiting.copy() if self._waiting else ():
                if state == CANCELLED:
                    waiter.add_cancelled(self)
                elif error is None:
                    waiter.add_result(self)
                else:
                    waiter.add_exception(self)
        return True

    def _invoke_callbacks(self) -> None:
        """Pop each callback before calling it, so that two threads never run the same one."""
        with suppress(IndexError):
            while self._done_callbacks:
                _call_quietly(self._done_callbacks.pop(0), self)

    def _show_progress(self, value: Any) -> None:
        with self._condition:
            self.progress, self._has_progress = value, True
            callbacks = self._progress_callbacks
        for callback, order in callbacks:
            with order:
                _call_quietly(callback, value)


def _fit_for_asyncio(error: BaseException) -> BaseException:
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
        logging.getLogger("callq").exception("a future's callback raised")
