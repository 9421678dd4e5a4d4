"""Loading and running the user's function, which calls, chunks, streams and set-ups all do.

Each task runs in its own copy of the worker's context variables, so what one sets, the next does
not see. Loading runs in the worker's own, so that what a module sets as it is imported lasts.
"""

import os
from collections.abc import Sequence
from contextvars import Context as Variables
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypeAlias

from callq.backend import Channel, Frame
from callq.shipping.namespaces import Receiver
from callq.shipping.replies import encode_error, unloadable
from callq.wire.messages import STARTED, SeedSource, class_names
from callq.worker import seeds
from callq.worker.context import Context
from callq.worker.control import Control
from callq.worker.reporting import Reporter

if TYPE_CHECKING:
    from callq.worker.coroutines import EventLoop

# The classes of the error if it failed, how many of a chunk's items ran, the outcome, its frames.
Result: TypeAlias = tuple[tuple[str, ...] | None, int, Any, Sequence[Frame]]


class Runner:
    receiver: Receiver  # of the client whose order is in hand

    def __init__(self, channel: Channel, control: Control, own_process: bool) -> None:
        self.control, self.own_process = control, own_process
        self.reporter = Reporter(channel, control)
        self.context = Context(0, self.reporter.progress)
        self.streams = seeds.Streams(own_process)
        self.forked = False  # this is the child of a task's `os.fork`
        self._event_loop: EventLoop | None = None

    def load(self, call: Any, frames: Sequence[Frame], timed: bool) -> tuple[Any, Any, Any]:
        if self.control.paused:
            self.control.wait_while_paused()
        self.context.loading = True
        try:
            loaded = self.receiver.load_call(call, frames)
        except BaseException as error:
            raise unloadable("the function or an argument", error) from error
        finally:
            self.context.loading = False
        if timed:
            self.reporter.report(STARTED, None)
        return loaded

    def seed(self, source: SeedSource | None) -> None:
        context = self.context
        if source is not None:
            context.seed, context.queues_opened = seeds.derive(*source), 0
            self.streams.seed(context.seed)
        elif context.seed is not None:
            context.seed = None
            self.streams.seed(None)  # or two workers could go on with one stream

    def run(self, fn: Any, args: Any, kwargs: Any, variables: Variables) -> Any:
        value = self.control.call(variables.run, (fn, *args), kwargs)
        if type(value) is CoroutineType:
            try:
                return self.control.call(self.event_loop().run, (value, variables), {})
            finally:
                value.close()
        return value

    def failure(self, error: BaseException) -> Result:
        if self.forked:
            os._exit(error.code if isinstance(error, SystemExit) and type(error.code) is int else 1)
        return class_names(type(error)), 0, encode_error(error), ()

    def event_loop(self) -> "EventLoop":
        if self._event_loop is None or self._event_loop.is_closed():
            from callq.worker.coroutines import EventLoop

            self._event_loop = EventLoop(self.control, self.own_process)
        return self._event_loop

    def close_event_loop(self) -> None:
        if self._event_loop is not None:
            self._event_loop.close()
