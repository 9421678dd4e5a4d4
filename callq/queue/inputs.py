"""Listening to a future that tasks await, and copying its result before anyone else can edit it.

A done-callback would be too late: by then the caller may have the result, and another callback may
be waiting for one of those very tasks. So an `Input` stands among the future's waiters. Another
executor's future calls its waiters before `result()` can return. One of callq's calls them on the
pool's thread, which must not pickle, so it hands its value over beforehand, on another.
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
    """For one that has ended."""
    if future.cancelled():
        return None
    error = future.exception()
    return _pack(future.result(), sender) if error is None else error


def _pack(value: Any, sender: "Sender") -> "Outcome":
    try:
        # As the argument of a call that is never made, so that it brings the classes it needs.
        return sender.pack_call(tuple, (value,), {}, takes_futures=False)
    except SerializationError as error:
        return without_frames(error)


def refusal_of(future: futures.Future[Any]) -> CallqError | None:
    """Why it can never end in this process, as after a fork."""
    try:
        if isinstance(future, Future) and (source := future._source) is not None:
            source.refuse_a_fork()
    except CallqError as error:
        return error
    return None


class Input:
    """One future, for all of one client's tasks that await it.

    Attributes:
        takers: The ids of those tasks.
    """

    def __init__(
        self, future: futures.Future[Any], sender: "Sender", on_end: Callable[["Input"], None]
    ) -> None:
        """`on_end` may be called more than once, in any thread."""
        self.future: Any = future
        self.takers: dict[int, None] = {}
        self._sender, self._on_end = sender, on_end
        self._copy: Outcome = None
        self._is_ours = isinstance(future, Future) and future._source is not None
        future._waiters.append(self)  # type: ignore[arg-type]
        if self._is_ours:
            vars(future).setdefault("_copiers", []).append(self.copy)
        else:  # the waiters of a standard future do not hear that it was cancelled
            future.add_done_callback(self.add_cancelled)

    def catch_up(self) -> None:
        """After adding a taker: the future may have had its result before this was listening."""
        if (future := self.future) is not None:
            if (value := future._result) is not None:
                self.copy(value)
            if future.done():
                self._on_end(self)

    def copy(self, value: Any) -> None:
        if self.takers and self._copy is None:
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
        """With no copy, the result is one that cannot be edited, or there is none."""
        return outcome_of(self.future, self._sender) if self._copy is None else self._copy

    def close(self) -> None:
        """The future may keep this for as long as it lives."""
        future, self.future, self._copy = self.future, None, None
        self.takers = {}
        with future._condition, suppress(ValueError):
            future._waiters.remove(self)
