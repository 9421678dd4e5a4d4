"""Listening to a future that tasks await, and copying its result before anyone else can edit it.

A done-callback would be too late: by then the caller may have the result, and another callback may
be waiting for one of those very tasks. So an `Input` stands among the future's waiters. Another
executor's future calls its waiters before `result()` can return. One of callq's calls them on the
pool's thread, which must not pickle, so that future passes its value to `copy` beforehand, on
another thread.
"""

from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from callq.errors import CallqError, SerializationError
from callq.queue.failures import without_frames
from callq.queue.future import Future

if TYPE_CHECKING:
    from callq.shipping.calls import Packed, Sender

    # An input's packed result, or its error, or None if it was cancelled.
    Outcome = Packed | BaseException | None


def outcome_of(future: futures.Future[Any], sender: "Sender") -> "Outcome":
    """The outcome of a future that has ended."""
    if future.cancelled():
        return None
    error = future.exception()
    return _pack(future.result(), sender) if error is None else error


def _pack(value: Any, sender: "Sender") -> "Outcome":
    try:
        # Pack the value as an argument of a dummy call, so that its classes travel with it.
        return sender.pack_call(tuple, (value,), {}, takes_futures=False)
    except SerializationError as error:
        return without_frames(error)


def refusal_of(future: futures.Future[Any]) -> CallqError | None:
    """The error for a future that can never end in this process, as after a fork. Else None."""
    try:
        if isinstance(future, Future) and (source := future._source) is not None:
            source.refuse_a_fork()
    except CallqError as error:
        return error
    return None


class Input:
    """One future, for all of one client's tasks that await it.

    Attributes:
        task_ids: The ids of those tasks.
    """

    def __init__(
        self, future: futures.Future[Any], sender: "Sender", on_end: Callable[["Input"], None]
    ) -> None:
        """`on_end` may be called more than once, in any thread."""
        self.future: Any = future
        self.task_ids: dict[int, None] = {}
        self._sender, self._on_end = sender, on_end
        self._copy: Outcome = None
        self._is_ours = isinstance(future, Future) and future._source is not None
        future._waiters.append(self)  # type: ignore[arg-type]
        if self._is_ours:
            vars(future).setdefault("_copiers", []).append(self.copy)
        else:  # the waiters of a standard future do not hear that it was cancelled
            future.add_done_callback(self.add_cancelled)

    def catch_up(self) -> None:
        """Call after adding a task, in case the future had its result before this listened."""
        if (future := self.future) is not None:
            if (value := future._result) is not None:
                self.copy(value)
            if future.done():
                self._on_end(self)

    def copy(self, value: Any) -> None:
        if self.task_ids and self._copy is None:
            self._copy = _pack(value, self._sender)

    def add_result(self, future: Any) -> None:
        try:
            if not self._is_ours:
                self.copy(future._result)
        finally:
            self._on_end(self)

    def add_cancelled(self, _: object) -> None:
        self._on_end(self)

    add_exception = add_cancelled

    def outcome(self) -> "Outcome":
        """The future's outcome. With no copy so far, its result is immutable or missing."""
        return outcome_of(self.future, self._sender) if self._copy is None else self._copy

    def close(self) -> None:
        """Stop listening and drop the copy, since the future's callbacks may keep this alive."""
        future, self.future, self._copy = self.future, None, None
        self.task_ids = {}
        with future._condition, suppress(ValueError):
            future._waiters.remove(self)
