"""The loop that serves every backend: take an order, run it, reply."""

from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import suppress
from contextvars import Context as Variables
from contextvars import copy_context
from importlib import import_module
from time import perf_counter
from types import AsyncGeneratorType, CoroutineType
from typing import TYPE_CHECKING, Any, TypeVar

from callq.backend import Channel, Frame, Message
from callq.shipping import sources
from callq.shipping.objects.replies import encode_result
from callq.shipping.objects.shared import SharedCopy
from callq.shipping.resources import built
from callq.wire import messages
from callq.wire.messages import CALL, CHUNK, SETUP, STREAM, decode
from callq.worker import chunks, reads
from callq.worker.clients import Clients
from callq.worker.control import Control, Interrupt
from callq.worker.resources import Resources
from callq.worker.runner import Declined, Result, Runner

if TYPE_CHECKING:
    from callq.worker.concurrency import Concurrency

T = TypeVar("T")

# These orders run none of a client's code, and may outlast the client that caused them.
_NEEDS_NO_CLIENT = messages.CONFIGURE, messages.FORGET, messages.SETTLE


class Worker(Runner):
    """Runs one order at a time. A stream that is ahead of its reader pauses until `resume`."""

    def __init__(self, channel: Channel, control: Control, own_process: bool) -> None:
        super().__init__(channel, control, own_process)
        self.stopped = False
        self.preload: list[str] = []  # its backend's modules, to import before the queue's
        self.paused: Generator[None, None, None] | None = None
        self.first_report: tuple[int, Any] | None = None  # a report to send at the first CONFIGURE
        self._clients = Clients(own_process, self.streams, self._guard_other_clients)
        self._resources = Resources(self, self._unbind)
        self._concurrency: Concurrency | None = None

    def serve(self) -> None:
        with suppress(EOFError):
            while not self.stopped:
                if self.paused is not None:
                    self._wait_for(self.control.signalled.wait)
                    self.resume()
                elif self._concurrency is None:
                    self.handle(self.channel.receive())
                else:
                    self.handle(self._wait_for(self.channel.receive))
        self.close()

    def _wait_for(self, blocking: Callable[[], T]) -> T:
        return blocking() if self._concurrency is None else self._concurrency.wait_for(blocking)

    def handle(self, message: Message) -> None:
        number, head, frames = message
        kind, client, attempt, seed, session, timed, trace, call = decode(head)
        if kind == messages.STOP:
            self.stopped = True
            return
        if kind == messages.SHARE:
            self._clients.common.shared[call[0]] = SharedCopy(call[1], call[2], frames)
            return
        self.reporter.number = 0  # first, so that a late interrupt cannot mark this context
        if self.context._stopping:
            self.renew_context()
        self.control.began = perf_counter()
        self.control.current = self.reporter.number = number
        context = self.context
        context.attempt, context._client = attempt, client
        context.session = session and self._clients.state_of(session, client)
        self.tasks_begun += kind < SETUP
        result: Result | None
        leave_trace = None if trace is None else _enter_trace(trace)
        try:
            if client != self._clients.current and kind not in _NEEDS_NO_CLIENT:
                self._switch_to(client)
            if kind == CALL:
                fn, args, kwargs = self.load(call, frames, timed)
                if seed is not None or context.seed is not None:
                    self.seed(seed)
                variables = copy_context()
                value = self.control.call(variables.run, (fn, *args), kwargs)
                if type(value) is CoroutineType:
                    result = self._await(value, variables)
                else:
                    encoded, frames = encode_result(value)
                    result = None, 0, encoded, frames
            else:
                result = self._handle_other(kind, seed, timed, call, frames)
        except BaseException as error:
            result = self.failure(error)
        if leave_trace is not None:
            leave_trace()
        if result is not None:
            self._reply(result)

    def _may_detach(self) -> "Concurrency | None":
        """A seeded task runs alone, because others would draw from the same generators."""
        return self._concurrency if self.context.seed is None else None

    def _await(self, coroutine: Any, variables: Variables) -> Result | None:
        if concurrency := self._may_detach():
            concurrency.detach(lambda task: task.result_of(coroutine), variables)
            return None
        return None, 0, *encode_result(self.complete(coroutine, variables))

    def _switch_to(self, client: int) -> None:
        if client != self._clients.current:
            self.receiver = self._clients.switch_to(client)
            built.set(self._resources)

    def _guard_other_clients(self) -> None:
        """Decline the task if it would change a global under another client's coroutines."""
        if self._concurrency is not None and self._concurrency.runs_others(self.context._client):
            raise Declined("another client's coroutines were running, and its globals differ")

    def _handle_other(
        self, kind: int, seed: Any, timed: float | None, call: Any, frames: Sequence[Frame]
    ) -> Result | None:
        if kind == CHUNK:
            return chunks.run(self, call, frames, seed, timed is not None)
        if kind == STREAM:
            loaded, variables = self.load(call, frames, timed), copy_context()
            self.seed(seed)
            source = self.run(*loaded, variables)
            if type(source) is AsyncGeneratorType and (concurrency := self._may_detach()):
                concurrency.detach(lambda task: task.stream(source), variables)
            else:
                self.paused = self._stream(source, variables)
                self.resume()
            return None
        if kind == messages.BATCH:
            return self._batch(call, frames, timed)
        if kind == SETUP:
            self.seed(None)
            with self.streams.setting_up(self.receiver.assigned), reads.noted(with_files=False):
                loaded = self.load(call[0], frames, timed)
                self.streams.begin(getattr(loaded[0], "__qualname__", None), replaces=call[1])
                self.run(*loaded, variables := copy_context())  # its result is not sent back
            for variable, value in variables.items():  # every later task starts from these
                variable.set(value)
        elif kind == messages.BUILD:
            with self.streams.setting_up(self.receiver.assigned), reads.noted(with_files=False):
                self._resources.build(call, frames, timed)
        elif kind == messages.SETTLE:
            self._resources.settle(*call)
        elif kind == messages.CONFIGURE:
            self._configure(*call)
        else:
            self._forget(*call)
        return None, 0, None, ()

    def _configure(
        self,
        index: int,
        concurrency: int,
        max_memory: int | None,
        preload: Sequence[str] | None,
        settings: Any,
        reloaded: Any,
    ) -> None:
        self.context.worker, self.max_memory = index, max_memory or 0
        if concurrency > 1 and self._concurrency is None:
            from callq.worker.concurrency import Concurrency

            self._concurrency = Concurrency(self)
        if self.first_report is not None:
            self.reporter.report(*self.first_report)
            self.first_report = None
            sources.on_noted[:] = [self.report_sources]
        self._clients.configure(self.context._client, settings, reloaded)
        self._switch_to(self.context._client)
        if preload is None:  # this is a template, and the rest is for each of its forks
            return
        for name in (*self.preload, *preload):
            import_module(name)
        self._clients.start(index, settings)

    def _forget(self, what: str, key: Any) -> None:
        if what == "sessions":
            self._clients.forget_sessions(key)
        elif what == "client":
            self._clients.forget(key)
        elif what == "resource":
            self._resources.free(key)
        elif self._clients.common.shared.pop(key, None) is not None:
            self._clients.unbind(("shared", key))

    def _unbind(self, key: Hashable) -> None:
        if key in self._resources:
            self._clients.unbind(("resource", key))

    def _batch(self, call: Any, frames: Sequence[Frame], timed: float | None) -> Result | None:
        from callq.worker.batches import Batch, drive, is_async

        function, count, items, isolate = call
        fn, _, _ = self.load(function, frames[:count], None)
        self.seed(None)
        reporter = self.reporter
        concurrency = self._may_detach() if is_async(fn) else None

        async def run(values: list[Any]) -> Any:
            if timed:  # each run of a part of the batch gets the whole timeout
                self.report_start(reporter)
            return await fn(values) if concurrency else self.run(fn, (values,), {}, copy_context())

        batch = Batch(items, frames[count:], isolate, self.context, self._load_item).run(run)
        if concurrency is None:
            return drive(batch)
        concurrency.detach(lambda _: batch, copy_context())
        return None

    def _load_item(self, client: int, call: Any, frames: Sequence[Frame]) -> Any:
        """A batch's items may come from several clients."""
        previous = self.context._client
        try:
            self._switch_to(client)
            return self.load(call, frames, None)[1][0]
        finally:
            self._switch_to(previous)

    def _stream(self, source: Any, variables: Variables) -> Generator[None, None, None]:
        control = self.control
        if type(source) is AsyncGeneratorType:  # the generator's asyncio task enters `variables`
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
        control, now = self.control, perf_counter()
        if control.requested == control.current and not self.forked:
            self.context.stopping.set()  # in case the request came before the order did
            control.clean_up()
        self.reply(self.reporter, now - control.began, result)
        control.after_reply(now)

    def close(self) -> None:
        if self.paused is not None:
            with suppress(Exception, Interrupt):
                self.paused.close()
        self.close_event_loop()
        if self._concurrency is not None:
            self._concurrency.close()


def _enter_trace(headers: dict[str, str]) -> Callable[[], None] | None:
    """Make the task's OpenTelemetry span current. Returns a function that undoes this."""
    try:
        from opentelemetry import context, propagate
    except ImportError:  # then no code in this worker could use it
        return None
    token = context.attach(propagate.extract(headers))
    return lambda: context.detach(token)
