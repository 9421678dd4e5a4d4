"""A worker that lives in the caller's process, for the thread and inline backends."""

import contextvars
import dis
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from callq.backend import Channel, Message
from callq.wire.buffers import snapshot
from callq.wire.messages import SIGNAL, decode
from callq.wire.namespaces import receiver
from callq.worker import context, seeds
from callq.worker.control import Control
from callq.worker.loop import Result, Worker
from callq.worker.reporting import forward_warnings


def copied(message: Message) -> Message:
    """What a real transport would deliver: memory that the sender no longer shares."""
    number, head, frames = message
    return number, head, [snapshot(frame) for frame in frames]


class Guest(Worker):
    """Leaves the caller's state as it found it.

    With `inline`, nothing else runs meanwhile, so it can also collect a task's warnings.
    """

    ctrl_c = False  # the user stopped the last task

    def __init__(self, channel: Channel, inline: bool) -> None:
        super().__init__(channel, Control(), own_process=False)
        self._inline = inline
        self._variables = contextvars.Context()
        self._variables.run(receiver.set, self.receiver)
        self._variables.run(context.of_thread.set, self.context)
        self._seeded = False
        self._borrowed: ExitStack | None = None
        self._generators: list[Any] = []

    def handle(self, message: Message) -> None:
        self._seeded = decode(message[1])[2] is not None
        self._generators = []
        self._as_guest(super().handle, message)

    def resume(self) -> None:
        if self._borrowed is None:
            self._as_guest(super().resume)
        else:
            super().resume()

    def abandon(self) -> None:
        """End the loop, and any stream, as soon as the user's code returns."""
        self.stopped = True
        self.control.receive(SIGNAL.pack(self.control.current, 0))

    def _as_guest(self, step: Callable[..., None], *args: Any) -> None:
        with ExitStack() as self._borrowed:
            if self._seeded:
                self._borrowed.enter_context(seeds.Loan())
                seeds.restore(self._generators)  # where a paused stream left them
            if self._inline:
                self._borrowed.enter_context(warnings.catch_warnings())
                forward_warnings(self.reporter)
            self._variables.run(step, *args)
            if self._seeded and self.paused is not None:
                self._generators = seeds.save()
        self._borrowed = None

    def _reply(self, result: Result) -> None:
        if self._borrowed is not None:
            self._borrowed.close()  # before the caller can learn that the task is done
        super()._reply(result)

    def failure(self, error: BaseException) -> Result:
        self.ctrl_c = self._inline and _is_ctrl_c(error)
        if self.ctrl_c:
            self.control.stop(self.control.current)  # the rest of a chunk must not run on
        return super().failure(error)


def _is_ctrl_c(error: BaseException) -> bool:
    """As opposed to a task's own `raise KeyboardInterrupt`, which fails only that task."""
    traceback = error.__traceback__
    if not isinstance(error, KeyboardInterrupt) or traceback is None:
        return False
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    return dis.opname[traceback.tb_frame.f_code.co_code[traceback.tb_lasti]] != "RAISE_VARARGS"
