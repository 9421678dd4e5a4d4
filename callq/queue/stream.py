"""A generator's items, read in the caller while the worker makes them.

The reader tells the pool how many items it has taken, and the worker stays within a window of
that. A stream that is dropped, or whose loop is left, is stopped by a request that the mailbox
posts for it, so no finalizer of ours has to run.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

from callq import shipping
from callq.backend import Frame
from callq.errors import TaskInterrupted
from callq.pool.mailbox import Watch
from callq.queue.calls import FutureCall
from callq.queue.client import Client
from callq.queue.future import Future
from callq.queue.waiting import LoopWaker, SignalSafeEvent
from callq.wire import messages, requests
from callq.wire.messages import STREAM_WINDOW
from callq.wire.notices import Reported

T = TypeVar("T")


class StreamCall(FutureCall):
    kind = messages.STREAM

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self.items: deque[tuple[Any, Sequence[Frame]]] = deque()
        self.made = 0
        self.watches: list[Watch] = []
        self.waiters: list[SignalSafeEvent | LoopWaker] = []

    def on_report(self, report: Reported) -> None:
        if report.kind != messages.ITEM:
            super().on_report(report)
            return
        self.items.append((report.content, report.frames))
        self.made += 1
        self.wake_readers()

    def settle(self, state: str, value: Any = None, error: BaseException | None = None) -> None:
        super().settle(state, value, error)
        self.wake_readers()

    def wake_readers(self) -> None:
        while self.waiters:
            try:
                self.waiters.pop().set()
            except IndexError:  # another thread took the last
                break


class Stream(Generic[T]):
    """The items of a generator that runs in a worker. Read it with `for` or `async for`.

    The generator runs at most 16 items ahead of the reader. Leaving a loop over the stream, closing
    it or dropping it stops the task. The task's error is raised after the items before it.

    Attributes:
        future: The future of the task, for its progress and for how it ended.
    """

    def __init__(self, call: StreamCall) -> None:
        self.future: Future[None] = call.future
        self._call, self._client = call, call.client
        self._stop = requests.Withdraw(call.client.id, [call.id], interrupt=True)
        self._granted = 0  # the count of taken items that the pool was last woken for
        self._over = self._left = False
        call.watches.append(self._client.mailbox.post_when_dropped(self, self._stop))

    def close(self) -> None:
        """Stop the task, and end the stream."""
        self._over = True
        self._call.wake_readers()
        self.future.interrupt()

    async def aclose(self) -> None:
        """The same as `close`."""
        self.close()

    def _leave(self) -> None:
        self._left = True
        self._client.post(self._stop)

    def _was_left(self) -> bool:
        return self._left or any(watch() is None for watch in self._call.watches)

    def _is_readable(self) -> bool:
        return bool(self._call.items or self._over or self.future.done() or self._was_left())

    def _acknowledge(self) -> None:
        taken = self._call.made - len(self._call.items)
        request = requests.Taken(self._client.id, self._call.id, taken)
        if taken - self._granted >= STREAM_WINDOW // 2:
            self._client.post(request)
            self._granted = taken
        elif not self.future.done():  # only a shutdown cares that the reader is still reading
            self._client.mailbox.post_quietly(request)

    def _take(self, end: type[Exception]) -> T:
        items = self._call.items
        if self._over:
            raise end
        if self._was_left():
            raise TaskInterrupted("the stream was stopped when an earlier loop over it was left")
        if not items:
            self._over = True
            if isinstance(error := self.future.exception(), StopIteration | StopAsyncIteration):
                raise RuntimeError("the task raised StopIteration") from error
            self.future.result()
            raise end
        encoded, frames = items.popleft()
        self._acknowledge()
        item: T = shipping.replies.decode_result(encoded, frames, "an item of the stream")
        return item

    def __next__(self) -> T:
        while not self._is_readable():
            self._call.waiters.append(changed := SignalSafeEvent())
            self._acknowledge()  # again, in case a Ctrl-C cut the last one short
            if not self._is_readable():
                changed.wait()
        return self._take(StopIteration)

    async def __anext__(self) -> T:
        while not self._is_readable():
            self._call.waiters.append(waker := LoopWaker())
            self._acknowledge()
            try:
                if not self._is_readable():
                    await waker.woken
            except BaseException:
                self._leave()
                raise
        if not self._call.items and not self._over and not self._was_left():
            self._over = True
            await self.future
        return self._take(StopAsyncIteration)

    def __iter__(self) -> "Loop[T]":
        loop = Loop(self)
        self._call.watches.append(self._client.mailbox.post_when_dropped(loop, self._stop))
        return loop

    __aiter__ = __iter__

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

    __aiter__ = __iter__

    def __next__(self) -> T:
        try:
            return next(self._stream)
        except KeyboardInterrupt:  # a prompt keeps the traceback, which keeps this iterator
            self._stream._leave()
            raise

    async def __anext__(self) -> T:
        return await anext(self._stream)
