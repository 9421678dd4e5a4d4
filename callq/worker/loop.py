"""The loop that serves every backend: take an order, run it, reply.

A worker may serve several clients. It keeps each one's globals, classes, shared objects and
settings apart, and puts them in place when the orders turn from one client to another.
"""

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from contextvars import Context as Variables
from contextvars import copy_context
from functools import partial
from time import perf_counter
from types import AsyncGeneratorType, SimpleNamespace
from typing import Any

from callq.backend import Channel, Frame, Message
from callq.shipping.namespaces import Receiver
from callq.shipping.replies import encode_result
from callq.shipping.shared import SharedCopy
from callq.wire import messages
from callq.wire.messages import CALL, CHUNK, REPLY, SETUP, STREAM, decode, encode
from callq.worker import chunks
from callq.worker.control import Control, Interrupt
from callq.worker.runner import Result, Runner
from callq.worker.settings import Settings


class Worker(Runner):
    """Runs one order at a time. A stream that is ahead of its reader pauses until `resume`."""

    def __init__(self, channel: Channel, control: Control, own_process: bool) -> None:
        super().__init__(channel, control, own_process)
        self.channel = channel
        self.stopped = False
        self.paused: Generator[None, None, None] | None = None
        self._client: int | None = None
        self._receivers: dict[int, Receiver] = {}  # by client
        self._settings_of: dict[int, dict[str, Any]] = {}
        self._settings = Settings()
        self._sessions: dict[int, SimpleNamespace] = {}

    def serve(self) -> None:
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
        kind, client, attempt, seed, session, timed, call = decode(head)
        if kind == messages.STOP:
            self.stopped = True
            return
        if client != self._client:
            self._turn_to(client)
        if kind == messages.SHARE:
            self.receiver.shared[call[0]] = SharedCopy(call[1], call[2], frames)
            return
        self.control.began = perf_counter()
        self.control.current = self.reporter.number = number
        context = self.context
        context.attempt = attempt
        context.session = session and self._sessions.setdefault(session, SimpleNamespace())
        result: Result | None
        try:
            if kind == CALL:
                fn, args, kwargs = self.load(call, frames, timed)
                if seed is not None or context.seed is not None:
                    self.seed(seed)
                encoded, frames = encode_result(self.run(fn, args, kwargs, copy_context()))
                result = None, 0, encoded, frames
            else:
                result = self._handle_other(kind, seed, timed, call, frames)
        except BaseException as error:
            result = self.failure(error)
        if result is not None:
            self._reply(result)

    def _turn_to(self, client: int) -> None:
        if client not in self._receivers:
            self._receivers[client] = Receiver(
                self.own_process, partial(self.streams.adopt, client)
            )
        self.receiver = self._receivers[client]
        self.receiver.activate()
        if client in self._settings_of:
            self._settings.apply(self._settings_of[client])
        self._client = client

    def _handle_other(
        self, kind: int, seed: Any, timed: bool, call: Any, frames: Sequence[Frame]
    ) -> Result | None:
        if kind == CHUNK:
            return chunks.run(self, call, frames, seed, timed)
        if kind == STREAM:
            loaded = self.load(call, frames, timed)
            self.seed(seed)
            self.paused = self._stream(*loaded, copy_context())
            self.resume()
            return None
        if kind == SETUP:
            self.seed(None)
            with self.streams.setting_up(self.receiver.assigned):
                loaded = self.load(call, frames, timed)
                self.run(*loaded, variables := copy_context())  # its result is not sent back
            for variable, value in variables.items():  # every later task starts from these
                variable.set(value)
        elif kind == messages.CONFIGURE:
            self.context.worker, settings, reloaded = call
            if self.own_process and self._client is not None:
                self._settings_of[self._client] = settings
                self._settings.apply(settings, reloaded)
        else:
            self._sessions.pop(call[0], None)
            self.receiver.forget(call[1])
        return None, 0, None, ()

    def _stream(
        self, fn: Any, args: Any, kwargs: Any, variables: Variables
    ) -> Generator[None, None, None]:
        control = self.control
        source = self.run(fn, args, kwargs, variables)
        if type(source) is AsyncGeneratorType:  # its asyncio task is what enters `variables`
            source, variables = self.event_loop().iterate(source, variables), copy_context()
        items: Iterator[Any] = control.call(variables.run, (iter, source), {})
        made, end = 0, object()
        try:
            while (item := control.call(variables.run, (next, items, end), {})) is not end:
                self.reporter.report(messages.ITEM, *encode_result(item, "an item of the stream"))
                del item
                made += 1
                while not self._may_make_more(made):
                    yield
        finally:
            if hasattr(items, "close"):
                variables.run(items.close)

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
            self.paused = None
            result = self.failure(error)
        self.paused = None
        self._reply(result)

    def _reply(self, result: Result) -> None:
        if self.forked:
            os._exit(0)
        control, reporter = self.control, self.reporter
        now = perf_counter()
        if control.requested == control.current:
            control.clean_up()
        if reporter.used:
            reporter.flush()
        if self.own_process:
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            except Exception:  # the task closed or replaced them
                pass
        failure, done, outcome, frames = result
        head = encode((REPLY, now - control.began, failure, done, outcome))
        with reporter.lock:
            self.channel.send((control.current, head, frames), True)
        control.rest(now)

    def close(self) -> None:
        if self.paused is not None:
            with suppress(Exception, Interrupt):
                self.paused.close()
        self.close_event_loop()
