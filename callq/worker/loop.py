"""The loop that serves every backend: take an order, run it, reply."""

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from time import perf_counter
from types import AsyncGeneratorType, CoroutineType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from callq.backend import Channel, Frame, Message
from callq.wire import messages
from callq.wire.messages import CALL, CHUNK, REPLY, SETUP, STREAM, decode, encode
from callq.wire.namespaces import Receiver, receiver
from callq.wire.parcels import Delivery
from callq.wire.replies import class_names, seal, seal_error, unloadable
from callq.worker import chunks, seeds
from callq.worker.context import Context
from callq.worker.control import Control, Interrupt
from callq.worker.reporting import Reporter
from callq.worker.settings import Settings

if TYPE_CHECKING:
    from callq.worker.coroutines import EventLoop

# The classes of the error if it failed, how many of a chunk's items ran, the outcome, its frames.
Result = tuple[tuple[str, ...] | None, int, Any, Sequence[Frame]]


class Worker:
    """Runs one order at a time. A stream that is ahead of its reader pauses until `resume`."""

    stopped = False
    forked = False  # this is the child of a task's `os.fork`
    paused: Generator[None, None, None] | None = None

    def __init__(self, channel: Channel, control: Control, own_process: bool) -> None:
        self.channel, self.control = channel, control
        self.reporter = Reporter(channel)
        self.context = Context(0, self.reporter.progress)
        self.receiver = Receiver(own_process)
        self._own_process = own_process
        self._settings = Settings()
        self._sessions: dict[int, SimpleNamespace] = {}
        self._event_loop: EventLoop | None = None
        self._started = 0.0

    def serve(self) -> None:
        receiver.set(self.receiver)
        with suppress(EOFError):
            while not self.stopped:
                if self.paused is None:
                    self.handle(self.channel.receive())
                else:
                    self.control.signalled.wait()
                    self.resume()
        self.close()

    def handle(self, message: Message) -> None:
        number, head, frames = message
        kind, attempt, seed, session, timed, call = decode(head)
        if kind == messages.PARCEL:
            self.receiver.parcels[call[0]] = Delivery(call[1], call[2], frames)
            return
        if kind == messages.STOP:
            self.stopped = True
            return
        self.reporter.number = number
        self._started = now = perf_counter()
        self.control.begin(number, now)
        context = self.context
        context.attempt = attempt
        context.session = session and self._sessions.setdefault(session, SimpleNamespace())
        result: Result | None
        try:
            if kind == CALL:
                fn, args, kwargs = self.load(call, frames, timed)
                if seed is not None or context.seed is not None:
                    self.seed(seed)
                sealed, frames = seal(self.run(fn, args, kwargs))
                result = None, 0, sealed, frames
            else:
                result = self._handle_other(kind, seed, timed, call, frames)
        except BaseException as error:
            result = self.failure(error)
        if result is not None:
            self._reply(result)

    def _handle_other(
        self, kind: int, seed: Any, timed: bool, call: Any, frames: Sequence[Frame]
    ) -> Result | None:
        if kind == CHUNK:
            return chunks.run(self, call, frames, seed, timed)
        if kind == STREAM:
            loaded = self.load(call, frames, timed)
            self.seed(seed)
            self.paused = self._stream(*loaded)
            self.resume()
            return None
        if kind == SETUP:
            self.seed(None)
            self.run(*self.load(call, frames, timed))  # often returns the model: not sent back
        elif kind == messages.CONFIGURE:
            self.context.worker = call[0]
            if self._own_process:
                self._settings.apply(call[1])
        else:
            self._sessions.pop(call[0], None)
            self.receiver.forget(call[1])
        return None, 0, None, ()

    def load(self, call: Any, frames: Sequence[Frame], timed: bool) -> tuple[Any, Any, Any]:
        self.context.loading = True
        try:
            loaded = self.receiver.load_call(call, frames)
        except BaseException as error:
            raise unloadable("the function or an argument", error) from error
        finally:
            self.context.loading = False
        if timed:
            self.reporter.report(messages.STARTED, None)
        return loaded

    def seed(self, source: seeds.SeedSource | None) -> None:
        context = self.context
        if source is not None:
            context.seed, context.queues_opened = seeds.derive(*source), 0
            seeds.apply(context.seed)
        elif context.seed is not None:
            context.seed = None
            if self._own_process:
                seeds.apply(None)  # or two workers could go on with one stream

    def run(self, fn: Any, args: Any, kwargs: Any) -> Any:
        value = self.control.call(fn, args, kwargs)
        if type(value) is CoroutineType:
            try:
                return self.control.call(self.event_loop().run, (value,), {})
            finally:
                value.close()
        return value

    def event_loop(self) -> "EventLoop":
        if self._event_loop is None or self._event_loop.is_closed():
            from callq.worker.coroutines import EventLoop

            self._event_loop = EventLoop(self.control, self._own_process)
        return self._event_loop

    def _stream(self, fn: Any, args: Any, kwargs: Any) -> Generator[None, None, None]:
        control = self.control
        source = self.run(fn, args, kwargs)
        if type(source) is AsyncGeneratorType:
            source = self.event_loop().iterate(source)
        items: Iterator[Any] = control.call(iter, (source,), {})
        made, end = 0, object()
        try:
            while (item := control.call(next, (items, end), {})) is not end:
                self.reporter.report(messages.ITEM, *seal(item, "an item of the stream"))
                del item
                made += 1
                while not self._may_make_more(made):
                    yield
        finally:
            if hasattr(items, "close"):
                items.close()

    def _may_make_more(self, made: int) -> bool:
        control = self.control
        return (
            made < messages.STREAM_WINDOW
            or control.allowance > (control.current, made)
            or control.requested == control.current
        )

    def resume(self) -> None:
        assert self.paused is not None
        self.control.signalled.clear()
        result: Result
        try:
            next(self.paused)
            return
        except StopIteration:
            result = None, 0, None, ()
        except BaseException as error:
            result = self.failure(error)
        self.paused = None
        self._reply(result)

    def failure(self, error: BaseException) -> Result:
        if self.forked:
            os._exit(error.code if isinstance(error, SystemExit) and type(error.code) is int else 1)
        return class_names(type(error)), 0, seal_error(error), ()

    def _reply(self, result: Result) -> None:
        if self.forked:
            os._exit(0)
        control, reporter = self.control, self.reporter
        seconds = perf_counter() - self._started
        if control.requested == control.current:
            control.clean_up()
        if reporter.used:
            reporter.flush()
        if self._own_process:
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            except Exception:  # the task closed or replaced them
                pass
        failure, done, outcome, frames = result
        head = encode((REPLY, seconds, failure, done, outcome))
        with reporter.lock:
            self.channel.send((control.current, head, frames), True)

    def close(self) -> None:
        if self.paused is not None:
            with suppress(Exception, Interrupt):
                self.paused.close()
        if self._event_loop is not None:
            self._event_loop.close()
