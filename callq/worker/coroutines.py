"""Running `async def` tasks on the one event loop that a worker keeps."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Generator
from contextlib import aclosing, suppress
from contextvars import Context
from typing import Any

from callq import _compat
from callq.worker.control import Control


class EventLoop:
    def __init__(self, control: Control, own_process: bool) -> None:
        self._control = control
        self.loop = asyncio.new_event_loop()
        self._earlier: set[asyncio.Task[Any]] = set()  # left running by set-ups and past tasks
        if own_process:
            asyncio.set_event_loop(self.loop)

    def is_closed(self) -> bool:
        return self.loop.is_closed()

    def _start(self, coroutine: Coroutine[Any, Any, Any], variables: Context) -> asyncio.Task[Any]:
        self._earlier = asyncio.all_tasks(self.loop)
        return self.loop.create_task(_outcome(coroutine), context=variables)

    def run(self, coroutine: Coroutine[Any, Any, Any], variables: Context) -> Any:
        task = self._start(coroutine, variables)
        try:
            self._run_until(task, task)
        finally:
            self._finish(task)
            coroutine.close()
        return _unwrap(task)

    def iterate(
        self, generator: AsyncGenerator[Any, None], variables: Context
    ) -> Generator[Any, None, None]:
        """One asyncio task drives the whole generator, as its cancel scopes require."""
        made: asyncio.Queue[Any] = asyncio.Queue()

        async def pump() -> None:
            async with aclosing(generator):
                async for item in generator:
                    made.put_nowait(item)
                    await made.join()

        task = self._start(pump(), variables)
        task.add_done_callback(made.put_nowait)
        try:
            while (item := self._run_until(self.loop.create_task(made.get()), task)) is not task:
                yield item
                made.task_done()
        finally:
            self._finish(task)
        _unwrap(task)

    def _run_until(self, awaited: asyncio.Task[Any], task: asyncio.Task[Any]) -> Any:
        def cancel() -> bool:
            running = asyncio.current_task(self.loop)
            if running is task:
                return False
            if running is None or running is awaited or running in self._earlier:
                # Raising while the loop's own code runs could corrupt it.
                self.loop.call_soon_threadsafe(task.cancel)
                return True
            # One of the task's child tasks is running, and may never await.
            for own in asyncio.all_tasks(self.loop) - self._earlier - {awaited} | {task}:
                own.cancel()
            raise asyncio.CancelledError

        self._control.cancel = cancel
        try:
            with _compat.outside_any_loop():
                return self.loop.run_until_complete(awaited)
        finally:
            self._control.cancel = None

    def _finish(self, task: asyncio.Task[Any]) -> None:
        if task.cancel():
            with suppress(asyncio.CancelledError):
                self._run_until(task, task)

    def close(self) -> None:
        for task in asyncio.all_tasks(self.loop):
            with suppress(Exception):
                self._finish(task)
        self.loop.close()


async def _outcome(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    """SystemExit, left to asyncio, would break out of the loop's own code."""
    try:
        return await coroutine, None
    except BaseException as error:
        return None, error


def _unwrap(task: asyncio.Task[Any]) -> Any:
    value, error = task.result()
    if error is not None:
        raise error
    return value
