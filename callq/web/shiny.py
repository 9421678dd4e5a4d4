"""Shiny for Python: a task as a reactive value.

The decorated function runs in an effect, which stops the task when it is invalidated. A coroutine
follows the future, and copies its progress and outcome into the reactive values that outputs read.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import callq
from callq import _compat
from callq.web.public_errors import public_error_for

try:
    from shiny import Session, reactive
    from shiny.session import get_current_session
    from shiny.types import (
        SafeException,
        SilentCancelOutputException,
        SilentException,
        SilentOperationInProgressException,
    )
except ModuleNotFoundError as error:
    raise callq.MissingExtra("callq.web.shiny", "shiny") from error

__all__ = ["Background", "background"]

T = TypeVar("T")
Status = Literal["initial", "running", "success", "error", "cancelled"]

# The least time between updates of progress. Each sends the browser several messages per output.
_PAUSE_SECONDS = 0.3
_MAX_UNSENT = 1 << 26  # A visitor with more characters than this unsent is disconnected.

_running: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.


def background(start: "Callable[[], callq.Future[T]]") -> "Background[T]":
    """Decorate a function that reads reactive values, submits a task and returns its future.

    It runs again when one of those values changes. That, or closing the tab, stops the task.
    """
    return Background(start)


class Background(Generic[T]):
    """The latest task that a function started. Reading it takes a reactive dependency."""

    def __init__(self, start: "Callable[[], callq.Future[T]]") -> None:
        self._start = start
        self._future: callq.Future[T] | None = None
        self._state: reactive.Value[tuple[Status, Any]] = reactive.value(("initial", None))
        self._progress: reactive.Value[Any] = reactive.value(None)
        # A busy output keeps whatever it last showed. While this is true, `result` clears the
        # output instead, so that an old error does not stay on show.
        self._error_shown = reactive.value(False)
        # The effect runs before the outputs, so that none shows an old result beside new inputs.
        reactive.effect(priority=1)(self._restart)
        if (session := get_current_session()) and not session.is_stub_session():
            connection = _compat.shiny_connection(session)
            if not isinstance(connection.send, _SendBuffer):
                connection.send = _SendBuffer(connection.send, session)

    def result(self) -> T:
        """The task's value, or its error. Until there is one, the calling output waits."""
        status, outcome = self._state()
        if status == "success":
            value: T = outcome
            return value
        if status == "running" and not self._error_shown():
            raise SilentOperationInProgressException
        if status != "error":
            raise SilentException
        if public := public_error_for(outcome):
            raise SafeException(public.text) from outcome
        if not isinstance(outcome, Exception):  # a task's `sys.exit()` must not stop the server
            raise RuntimeError(f"the task raised {outcome!r}") from outcome
        raise outcome

    def status(self) -> Status:
        """One of the words that Shiny's extended tasks use. "running" includes waiting to run."""
        return self._state()[0]

    def progress(self) -> Any:
        """The last value that the task gave to `current().progress`, or None.

        It changes about three times a second at most, however often the task reports.
        """
        return self._progress()

    def cancel(self) -> None:
        """Stop the task, if it has not ended. Call it from an effect."""
        if self._future is not None:
            self._stop()
            self._state.set(("cancelled", None))

    def _stop(self) -> None:
        future, self._future = self._future, None
        if future is not None:
            with suppress(callq.Unsupported):  # The task runs on, and its result is ignored.
                future.interrupt()

    def _restart(self) -> None:
        # Shiny invalidates an effect when an input changes, and also when its session ends.
        reactive.get_current_context().on_invalidate(self._stop)  # type: ignore[attr-defined]
        self._progress.set(None)
        with reactive.isolate():
            previous = self.status()
        self._error_shown.set(previous == "error")
        try:
            self._future = _checked(self._start())
        except SilentCancelOutputException:  # `req(..., cancel_output=True)` keeps what is shown
            if previous != "success":
                self._state.set(("initial", None))
        except SilentException:
            self._state.set(("initial", None))
        # Raised from an effect, the error would end the visitor's session.
        except Exception as error:
            self._state.set(("error", error))
        else:
            self._state.set(("running", None))
            _retain(asyncio.create_task(self._follow(self._future), context=contextvars.Context()))

    async def _follow(self, future: "callq.Future[T]") -> None:
        """Copy the future's changes into the reactive values, until it ends or is replaced.

        This coroutine is never cancelled, because its flush also runs other visitors' effects.
        """
        changed, end = _events_of(future)
        changed.set()  # The first pass shows the outputs that were cleared as busy.
        while self._future is future:
            await changed.wait()
            async with reactive.lock():
                changed.clear()
                if self._future is future:
                    self._update(future)
                    await reactive.flush()
            with suppress(TimeoutError):
                await asyncio.wait_for(end.wait(), _PAUSE_SECONDS)

    def _update(self, future: "callq.Future[T]") -> None:
        if future.done():
            self._future = None
            self._state.set(_final_state(future))
        self._progress.set(future.progress)
        self._error_shown.set(False)


class _SendBuffer:
    """Buffers a visitor's messages while the connection accepts no more.

    Shiny sends messages under the lock that all visitors share. Without this buffer, a task's
    progress would soon fill the socket to a sleeping phone, and stop the app for everyone.
    """

    def __init__(self, send: Callable[[str], Awaitable[None]], session: Session) -> None:
        self._send, self._session = send, session
        self._unsent: deque[str] = deque()
        self._size = 0  # The characters in `_unsent`, apart from the message being sent.

    async def __call__(self, message: str) -> None:
        if self._size > _MAX_UNSENT:
            return
        self._unsent.append(message)
        # Sending starts at once, since the caller may go on to block the event loop.
        if len(self._unsent) == 1:
            _compat.start_at_once(self._flush())
            return
        self._size += len(message)
        if self._size > _MAX_UNSENT:
            self._unsent.clear()
            _retain(asyncio.create_task(self._session.close()))

    async def _flush(self) -> None:
        while self._unsent:
            await self._send(self._unsent[0])
            if self._unsent:
                self._unsent.popleft()
                self._size -= len(self._unsent[0]) if self._unsent else 0


def _retain(task: asyncio.Task[None]) -> None:
    _running.add(task)
    task.add_done_callback(_running.discard)


def _checked(future: "callq.Future[T]") -> "callq.Future[T]":
    if not isinstance(future, callq.Future):
        kind = type(future).__name__
        raise TypeError(f"a background function must return the future from submit, not {kind}")
    return future


def _events_of(future: "callq.Future[Any]") -> tuple[asyncio.Event, asyncio.Event]:
    """Two events: one is set on progress and at the end, and the other only at the end."""
    loop, changed, end = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def set_event(event: asyncio.Event, _: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(event.set)

    future.add_progress_callback(partial(set_event, changed))
    future.add_done_callback(partial(set_event, changed))
    future.add_done_callback(partial(set_event, end))
    return changed, end


def _final_state(future: "callq.Future[Any]") -> tuple[Status, Any]:
    if future.cancelled() or isinstance(error := future.exception(), callq.TaskInterrupted):
        return "cancelled", None
    return ("success", future.result()) if error is None else ("error", error)
