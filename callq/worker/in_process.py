"""A worker that lives in the caller's process, for the thread and inline backends."""

import contextvars
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from callq import _compat
from callq.backend import Channel, Message
from callq.shipping.settings import worker_surroundings
from callq.wire.buffers import snapshot
from callq.wire.messages import INTERRUPT, SIGNAL, decode
from callq.worker import context, seeds
from callq.worker.control import Control
from callq.worker.loop import Worker
from callq.worker.runner import Result


def copied(message: Message) -> Message:
    """What a real transport would deliver: memory that the sender no longer shares."""
    number, head, frames = message
    return number, head, [snapshot(frame) for frame in frames]


class InProcessWorker(Worker):
    """A worker that leaves the caller's state as it found it.

    With `inline`, nothing else runs meanwhile, so it can also collect a task's warnings.
    """

    def __init__(self, channel: Channel, inline: bool) -> None:
        super().__init__(channel, Control(), own_process=False)
        self._inline = inline
        self._clients.common.follower = worker_surroundings.for_in_process_worker(
            has_own_thread=not inline
        )
        self._variables = contextvars.Context()
        self._variables.run(context.of_thread.set, self.context)
        self._seeded = False
        self._borrowed: ExitStack | None = None
        self._generators: list[Any] = []

    def handle(self, message: Message) -> None:
        self._seeded = decode(message[1])[3] is not None
        self._generators = []
        self._variables.run(self._isolated, super().handle, message)

    def resume(self) -> None:
        if context.of_thread.get() is self.context:  # from `handle`
            super().resume()
        else:
            self._variables.run(self._isolated, super().resume)

    def abandon(self) -> None:
        """End the loop, and any stream, as soon as the user's code returns."""
        self.stopped = True
        self.control.receive(SIGNAL.pack(INTERRUPT, self.control.current, 0))

    def _isolated(self, step: Callable[..., None], *args: Any) -> None:
        try:
            with ExitStack() as self._borrowed:
                if self._seeded:
                    self._borrowed.enter_context(seeds.Loan())
                    seeds.restore(self._generators)  # where a paused stream left them
                if self._inline:
                    self._borrowed.enter_context(warnings.catch_warnings())
                    context.forward_warnings()
                step(*args)
                if self._seeded and self.paused is not None:
                    self._generators = seeds.save()
        finally:
            self._borrowed = None

    def _reply(self, result: Result) -> None:
        if self._borrowed is not None:
            self._borrowed.close()  # before the caller can learn that the task is done
        super()._reply(result)

    def failure(self, error: BaseException) -> Result:
        # A task's own `raise KeyboardInterrupt` fails only that task.
        for link in (error, error.__cause__) if self._inline else ():
            if isinstance(link, KeyboardInterrupt) and not _compat.came_from_raise_statement(link):
                raise link
        return super().failure(error)
