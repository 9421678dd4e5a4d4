"""Loading and running the user's function, which calls, chunks, streams and set-ups all do.

Each task runs in its own copy of the worker's context variables, so what one sets, the next does
not see. Loading runs in the worker's own, so that what a module sets as it is imported lasts.
"""

import logging
import os
import sys
import threading
from collections.abc import Sequence
from contextvars import Context as Variables
from time import monotonic
from types import CoroutineType, SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from callq.backend import Channel, Frame
from callq.errors import ResourceError, SerializationError
from callq.locks import holding
from callq.shipping import sources
from callq.shipping.objects.replies import encode_error, unloadable
from callq.shipping.script.receiver import Receiver
from callq.wire.messages import (
    DECLINED,
    OVER_MEMORY,
    REPLY,
    SOURCES,
    STARTED,
    SeedSource,
    class_names,
    derive_seed,
    encode,
)
from callq.worker import context as contexts
from callq.worker import memory, seeds
from callq.worker.context import Context
from callq.worker.control import Control, uninterruptible
from callq.worker.reporting import Reporter

if TYPE_CHECKING:
    from callq.worker.coroutines import EventLoop

_log = logging.getLogger("callq")
_TOO_LARGE = "worker %d uses %s bytes, more than max_memory (%s),"

# The classes of the error if it failed, how many of a chunk's items ran, the outcome, its frames.
Result: TypeAlias = tuple[tuple[str, ...] | None, int, Any, Sequence[Frame]]


class Declined(Exception):
    """Loading the task would change a global under another client's coroutines."""


def failure_of(error: BaseException) -> tuple[str, ...]:
    return DECLINED if type(error) is Declined else class_names(type(error))


class Runner:
    receiver: Receiver  # loads calls for the client of the current order

    def __init__(self, channel: Channel, control: Control, own_process: bool) -> None:
        self.control, self.own_process = control, own_process
        self.streams = seeds.Streams(own_process)
        self.channel, self.max_memory = channel, 0
        self.tasks_begun = 0  # the user's tasks, not set-ups or builds
        self._start_bytes = 0  # the memory before any task, if that was already too much
        self.reporter = Reporter(channel, control, threading.RLock())
        self.context = Context(0, SimpleNamespace(), self.reporter)
        control.on_stop = self._on_stop
        self.forked = False  # this is the child of a task's `os.fork`
        self._event_loop: EventLoop | None = None

    def renew_context(self) -> None:
        """Make a new context, since the last task's threads or coroutine may still use the old."""
        old = self.context
        self.reporter = Reporter(self.channel, self.control, self.reporter.lock)
        self.context = Context(old.worker, old.state, self.reporter)
        self.context.seed, self.context._client = old.seed, old._client
        if self.own_process:
            contexts.of_process = self.context
        else:
            contexts.of_thread.set(self.context)

    def _on_stop(self, number: int) -> None:
        """In the signal thread: set the task's `stopping`. An old context keeps its number."""
        context = self.context
        if context._reporter.number == number:
            stopping = context.stopping  # making the event gives the next task a new context
            if context._reporter.number == number:
                stopping.set()

    def load(self, call: Any, frames: Sequence[Frame], timed: float | None) -> tuple[Any, Any, Any]:
        if self.control.paused:
            self.control.wait_while_paused()
        self.context.loading = True
        try:
            loaded = self.receiver.load_call(call, frames)
        except (Declined, ResourceError, SerializationError):
            raise
        except BaseException as error:
            raise unloadable("the function or an argument", error) from error
        finally:
            self.context.loading = False
        if timed:
            self.report_start(self.reporter)
        return loaded

    def report_start(self, reporter: Reporter) -> None:
        reporter.report(STARTED, None if self.own_process else monotonic())

    def seed(self, source: SeedSource | None) -> None:
        context = self.context
        if source is not None:
            context.seed, context.queues_opened = derive_seed(*source), 0
            self.streams.seed(context.seed)
        elif context.seed is not None:
            context.seed = None
            self.streams.seed(None)  # or two workers could go on with one stream

    def run(self, fn: Any, args: Any, kwargs: Any, variables: Variables) -> Any:
        value = self.control.call(variables.run, (fn, *args), kwargs)
        return self.complete(value, variables) if type(value) is CoroutineType else value

    def complete(self, coroutine: Any, variables: Variables) -> Any:
        try:
            return self.control.call(self.event_loop().run, (coroutine, variables), {})
        finally:
            coroutine.close()

    @uninterruptible
    def reply(self, reporter: Reporter, seconds: float, result: Result) -> None:
        if self.forked:
            os._exit(0)
        if reporter.used:
            reporter.flush()
        if self.own_process:
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            except Exception:  # the task closed or replaced them
                pass
        if sources.unreported and self.own_process:
            holding(reporter.lock, self.report_sources)
        if self.max_memory:
            self._check_memory(reporter)
        failure, done, outcome, frames = result
        head = encode((REPLY, seconds, failure, done, outcome))
        holding(reporter.lock, self.channel.send, (reporter.number, head, frames), True)

    @uninterruptible
    def report_sources(self) -> None:
        """Report new files if the lock is free. Its holder may be waiting for this very import."""
        if sources.unreported and not self.forked and self.reporter.lock.acquire(blocking=False):
            try:
                count = len(sources.unreported)
                found = [tuple(sources.unreported.popleft()) for _ in range(count)]
                self.reporter.report(SOURCES, found)
            finally:
                self.reporter.lock.release()

    def _check_memory(self, reporter: Reporter) -> None:
        """A replacement helps only if it would start out smaller than the limit."""
        size = memory.resident_bytes(os.getpid(), True) or 0
        if size <= self._start_bytes + self.max_memory:
            return
        about = self.context.worker, f"{size:,}", f"{self.max_memory:,}"
        if not self.tasks_begun:
            self._start_bytes = size
            advice = "It will be replaced only if it grows by that much more"
            _log.warning(f"{_TOO_LARGE} before any task. {advice}", *about)
            return
        if self.tasks_begun == 1:
            _log.warning(f"{_TOO_LARGE} after its first task, and will be replaced", *about)
        reporter.report(OVER_MEMORY, None)

    def failure(self, error: BaseException) -> Result:
        if self.forked:
            os._exit(error.code if isinstance(error, SystemExit) and type(error.code) is int else 1)
        return failure_of(error), 0, encode_error(error), ()

    def event_loop(self) -> "EventLoop":
        if self._event_loop is None or self._event_loop.is_closed():
            from callq.worker.coroutines import EventLoop

            self._event_loop = EventLoop(self.control, self.own_process)
        return self._event_loop

    def close_event_loop(self) -> None:
        if self._event_loop is not None:
            self._event_loop.close()
