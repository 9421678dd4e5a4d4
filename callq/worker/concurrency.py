"""Running several coroutines at once in one worker.

The main thread runs the event loop whenever it would otherwise wait, and a helper thread does the
waiting. An order is still begun outside the loop, so a plain function runs just as it always does,
and holds up the coroutines meanwhile. One that turns out to be a coroutine is detached: it takes
its context along, joins the loop, and sends its own reply when it ends.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from contextvars import Context as Variables
from time import perf_counter
from typing import Any, TypeVar

from callq.shipping.objects.replies import encode_result
from callq.wire import messages
from callq.worker import context
from callq.worker.runner import Result, Runner

T = TypeVar("T")

_RESIGNAL_SECONDS = 0.02


class Detached:
    """One coroutine's task, which the signal thread may stop, or allow more stream items."""

    task: "asyncio.Task[None]"

    def __init__(self, runner: Runner, loop: asyncio.AbstractEventLoop) -> None:
        self.context, self.began = runner.context, runner.control.began
        self.number, self._loop = runner.control.current, loop
        self._signal_main = runner.control.signal_main
        self._allowed, self._more = messages.STREAM_WINDOW, asyncio.Event()
        self._reached = threading.Event()  # the loop has had a turn since the stop

    def allow(self, items: int) -> None:
        self._allowed = max(self._allowed, items)
        self._loop.call_soon_threadsafe(self._more.set)

    def stop(self) -> None:
        if not self.context._is_stopping():
            self.context.stopping.set()
            self._loop.call_soon_threadsafe(self._cancel)
            threading.Thread(target=self._keep_signalling, name="callq-stop", daemon=True).start()

    def _cancel(self) -> None:
        if not self._reached.is_set():
            self._reached.set()
            self.task.cancel()

    def _keep_signalling(self) -> None:
        """Signal the main thread until the loop runs, since the coroutine may never await."""
        while not self._reached.wait(_RESIGNAL_SECONDS):
            self._signal_main()

    def on_signal(self) -> None:
        """In the main thread, while this task's code or that of one of its children is running."""
        if self.context._is_stopping() and not self._reached.is_set():
            if asyncio.current_task(self._loop) is self.task:
                self._reached.set()
            raise asyncio.CancelledError

    async def result_of(self, coroutine: Coroutine[Any, Any, Any]) -> Result:
        return None, 0, *encode_result(await coroutine)

    async def stream(self, items: AsyncGenerator[Any, None]) -> Result:
        made = 0
        async with aclosing(items):
            async for item in items:
                encoded = encode_result(item, "an item of the stream")
                self.context._reporter.report(messages.ITEM, *encoded)
                made += 1
                while made >= self._allowed:
                    await self._more.wait()
                    self._more.clear()
        return None, 0, None, ()


class Concurrency:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._waiter = ThreadPoolExecutor(1, "callq-orders")
        runner.control.on_main_signal = self._on_signal

    def wait_for(self, blocking: Callable[[], T]) -> T:
        loop = self._runner.event_loop().loop
        waiting = loop.run_in_executor(self._waiter, blocking)
        while not waiting.done():
            with suppress(BaseException):  # a task's child may stop the loop, or raise SystemExit
                loop.run_until_complete(waiting)
        return waiting.result()

    def runs_others(self, client: int) -> bool:
        """Whether another client has a coroutine here. In the loop, only a batch's items load."""
        running = (x for x in self._runner.control.detached.values() if isinstance(x, Detached))
        has_others = any(each.context._client != client for each in running)
        return has_others and not self._runner.event_loop().loop.is_running()

    def detach(
        self, work: Callable[[Detached], Coroutine[Any, Any, Result]], variables: Variables
    ) -> None:
        runner = self._runner
        detached = Detached(runner, loop := runner.event_loop().loop)
        variables.run(context.of_thread.set, detached.context)
        detached.task = loop.create_task(self._run(detached, work(detached)), context=variables)
        runner.control.detached[detached.number] = detached
        if runner.control.requested == detached.number:
            detached.stop()
        runner.reporter.report(messages.DETACHED, None)
        runner.renew_context()

    async def _run(self, detached: Detached, work: Coroutine[Any, Any, Result]) -> None:
        # This task's first step runs before any cancellation, so there is always a reply.
        try:
            result = await work
        except BaseException as error:
            result = self._runner.failure(error)
        del self._runner.control.detached[detached.number]
        self._runner.reply(detached.context._reporter, perf_counter() - detached.began, result)

    def _on_signal(self) -> None:
        if (running := context.of_thread.get()) is not None:
            detached = self._runner.control.detached.get(running._reporter.number)
            if detached is not None and asyncio.current_task(self._runner.event_loop().loop):
                detached.on_signal()

    def close(self) -> None:
        self._waiter.shutdown(wait=False)
