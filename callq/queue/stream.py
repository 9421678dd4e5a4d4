"""A generator's items, read in the caller while the worker makes them."""

import weakref
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from callq.backend import Frame
from callq.errors import TaskInterrupted
from callq.queue.flag import Flag
from callq.queue.future import Doorbell, Future
from callq.queue.jobs import Job
from callq.queue.scope import Scope, is_within
from callq.wire import messages
from callq.wire.messages import SIGNAL, STREAM_WINDOW
from callq.wire.replies import unseal

if TYPE_CHECKING:
    from callq.queue.engine import Engine

T = TypeVar("T")

# A stream that holds up a shutdown is stopped once its reader has taken nothing for this long.
_UNREAD_SECONDS = 1.0


class Feed:
    """The items that have arrived. It has the methods of a future's waiter, to hear of the end."""

    made = 0
    allowed = STREAM_WINDOW
    stalled_since: float | None = None

    def __init__(self) -> None:
        self.items: deque[tuple[Any, Sequence[Frame]]] = deque()
        self.changed = Flag()
        self.bells: list[Doorbell] = []

    def add(self, sealed: Any, frames: Sequence[Frame]) -> None:
        self.items.append((sealed, frames))
        self.made += 1
        self.ring()

    def ring(self, _: object = None) -> None:
        self.changed.set()
        while self.bells:
            self.bells.pop().ring()

    add_result = add_exception = add_cancelled = ring


class StreamJob(Job):
    kind = messages.STREAM
    alone = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.feed = Feed()
        self.future._waiters.append(self.feed)  # type: ignore[arg-type]

    def allow(self, count: int) -> None:
        self.feed.allowed = count
        if self.worker is not None:
            self.engine.backend.signal(self.worker.identity, SIGNAL.pack(self.number, count))


def wait_past_unread_streams(engine: "Engine", over: Flag, scope: Scope | None = None) -> None:
    """Wait for the end of a queue, or of one scope in it, which they would hold up for ever."""
    patience = _UNREAD_SECONDS if engine.backend.needs_driver else 0.0
    while not over.wait(patience / 10 or 0.001):
        engine.change(_stop_unread_streams, engine, scope, patience)


def _stop_unread_streams(engine: "Engine", scope: Scope | None, patience: float) -> None:
    for job in engine.scheduler.in_flight():
        if isinstance(job, StreamJob) and job.feed.made >= job.feed.allowed and not job.stopping:
            since = job.feed.stalled_since = job.feed.stalled_since or monotonic()
            if monotonic() - since >= patience and is_within(job.scope, scope):
                job.stop()


class Stream(Generic[T]):
    """Read it with `for` or `async for`. The task stops when the loop is left, or on `close`."""

    def __init__(self, job: StreamJob) -> None:
        self.future: Future[None] = job.future
        self._job, self._feed = job, job.feed
        self._taken = 0
        self._over = False
        self._left = False
        self._stop = weakref.finalize(self, job.engine.later, job.stop)
        self._stop.atexit = False

    def close(self) -> None:
        self._over = True
        self._feed.ring()
        if self._stop.detach():
            self.future.interrupt()

    async def aclose(self) -> None:
        self.close()

    def _leave(self) -> None:
        self._left = not self._over
        self._stop()

    def _has_news(self) -> bool:
        return bool(self._over or self._left or self._feed.items or self.future.done())

    def _take(self, end: type[Exception]) -> T:
        if self._over:
            raise end
        if self._left:
            raise TaskInterrupted("the stream was stopped when an earlier loop over it was left")
        if not self._feed.items:
            self._over = True
            self._stop.detach()
            if isinstance(error := self.future.exception(), StopIteration | StopAsyncIteration):
                raise RuntimeError("the task raised StopIteration") from error
            self.future.result()
            raise end
        sealed, frames = self._feed.items.popleft()
        self._taken += 1
        self._feed.stalled_since = None
        if self._taken % (STREAM_WINDOW // 2) == 0:
            self._job.engine.change(self._job.allow, self._taken + STREAM_WINDOW)
        item: T = unseal(sealed, frames, "an item of the stream")
        return item

    def __next__(self) -> T:
        while not self._has_news():
            self._feed.changed.wait()
            self._feed.changed.clear()
        return self._take(StopIteration)

    async def __anext__(self) -> T:
        while not self._has_news():
            self._feed.bells.append(bell := Doorbell())
            try:
                if not self._has_news():
                    await bell.rung
            except BaseException:
                self._leave()
                raise
        if not self._feed.items and not self._over and not self._left:
            self._over = True
            await self.future
        return self._take(StopAsyncIteration)

    def __iter__(self) -> "Loop[T]":
        return Loop(self)

    def __aiter__(self) -> "Loop[T]":
        return Loop(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Loop(Generic[T]):
    """Only a loop holds its iterator, so the iterator's end shows that the loop was left."""

    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream
        self.close, self.aclose = stream.close, stream.aclose

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return next(self._stream)
        except KeyboardInterrupt:  # at a prompt its traceback is kept, and this with it
            self._stream._leave()
            raise

    async def __anext__(self) -> T:
        return await anext(self._stream)

    def __del__(self) -> None:
        self._stream._leave()
