"""Signals from the pool: stopping the running task, pacing a stream, and pausing reports."""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

from callq import _compat
from callq.wire.messages import ACKNOWLEDGE, ALLOW, INTERRUPT, PAUSE, REPORT_WINDOW, SIGNAL
from callq.worker import commands, leftover_threads

F = TypeVar("F", bound=Callable[..., Any])

# Lists of threads and processes that are this young are reused, since hardly any starts so fast.
_FRESH_SECONDS = 1e-4

_protected: set[CodeType] = set()
# The frame in which the worker began. In a fork of the caller, those beneath it are the caller's.
first_frame: FrameType | None = None


def uninterruptible(function: F) -> F:
    """An interrupt waits until a task has left this function. Calls cost nothing extra."""
    _protected.add(function.__code__)
    return function


class Interrupt(BaseException):
    """Raised inside a task to stop it. Not an Exception, so that it is not swallowed."""


class Stoppable(Protocol):
    def stop(self) -> None: ...

    def allow(self, items: int) -> None: ...

    def on_signal(self) -> None: ...


class Control:
    """The control of an in-process worker, which can stop only between a stream's items."""

    def __init__(self) -> None:
        self.current = 0  # the send number of the current order
        self.began = 0.0  # when the current order was received
        self.armed = 0  # `current`, while the user's code runs and has not yet been interrupted
        self.requested = 0  # the last number that was asked to stop
        self.paused = False  # the caller cannot show reports as fast as they come
        self.reported = self._acknowledged = 0  # bytes of records and warnings
        self.allowance = 0, 0  # a stream's number, and how many items it may have made
        # Set while a coroutine is the task. Returns whether it could be cancelled instead.
        self.cancel: Callable[[], bool] | None = None
        self.signalled = threading.Event()
        self.on_stop: Callable[[int], None] = lambda number: None
        self.detached: dict[int, Stoppable] = {}  # coroutines that run beside the current order
        self.on_main_signal: Callable[[], None] = lambda: None

    def receive(self, data: bytes) -> None:
        what, number, items = SIGNAL.unpack(data)
        if what == ALLOW and (detached := self.detached.get(number)):
            detached.allow(items)
        elif what == ALLOW:
            self.allowance = max(self.allowance, (number, items))
        elif what == INTERRUPT:
            # Set `requested`, then read `detached`. `detach` adds to that, then reads this.
            self.requested = max(self.requested, number)
            if detached := self.detached.get(number):
                detached.stop()
            else:
                self.on_stop(number)
                self.stop(number)
        elif what == ACKNOWLEDGE:
            self._acknowledged = max(self._acknowledged, items)
        else:
            self.paused = what == PAUSE
        self.signalled.set()

    def wait_while_paused(self) -> None:
        """Any of a task's threads may wait here, and an interrupt must leave no lock held."""
        while self.paused or self.reported > self._acknowledged + REPORT_WINDOW:
            time.sleep(0.01)  # sleep even if stopped: no interrupt lands in a report
            if self.requested == self.current:
                return

    def stop(self, number: int) -> None:
        """Raise in the order with this number, if its code is running."""

    def signal_main(self) -> None:
        """Have the main thread call `on_main_signal`, whatever it is running."""

    def after_reply(self, now: float) -> None:
        """Called after each reply is sent, so that this work delays no result."""

    def clean_up(self) -> None:
        """Called when a task that was asked to stop has ended."""

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the user's code. Only here can an interrupt be raised."""
        try:
            self.armed = self.current
            if self.requested == self.current:
                raise Interrupt
            return fn(*args, **kwargs)
        finally:
            self.armed = 0


class SignalControl(Control):
    """Interrupts a task with an OS signal, which `receive` sends to the main thread."""

    def __init__(self) -> None:
        super().__init__()
        self._commands = commands.Commands()
        self._lock = threading.Lock()
        self._main = threading.get_ident()
        self._ended: list[int] = []
        self._listed_at, self._threads = 0.0, threading.enumerate()
        # Windows has no signal to spare, but Ctrl-Break is meant for the caller anyway.
        if sys.platform == "win32":
            signal.signal(signal.SIGBREAK, self._on_signal)
        else:
            signal.signal(signal.SIGUSR2, self._on_signal)

    def after_reply(self, now: float) -> None:
        if now - self._listed_at > _FRESH_SECONDS:
            self._listed_at, self._threads = now, threading.enumerate()
            self._commands.mark()

    def signal_main(self) -> None:
        if sys.platform == "win32":
            from callq import _win32

            _thread.interrupt_main(signal.SIGBREAK)
            _win32.set_event(_compat.sleepers_event())
        else:
            signal.pthread_kill(self._main, signal.SIGUSR2)

    def stop(self, number: int) -> None:
        with self._lock:
            if self.armed != number:
                return  # the task has ended, or will see the request as it starts
            self._ended = self._commands_of_task()
            self.signal_main()
            # Now, not afterwards: `os.system` and `with Popen(...)` wait for their command.
            commands.end(self._ended, gently=True)
        self.signalled.set()
        pause = 0.001
        while self.armed == number:  # the handler skips a signal that lands in protected code
            time.sleep(pause)
            pause = min(pause * 2, 0.02)
            with self._lock:
                if self.armed == number:
                    self.signal_main()

    def clean_up(self) -> None:
        with self._lock:
            commands.end([*self._ended, *self._commands_of_task()], gently=False)
            self._ended = []
        leftover_threads.log_threads_other_than(self._threads)

    def _commands_of_task(self) -> list[int]:
        return self._commands.started(time.perf_counter() - self.began)

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        if _is_protected(frame):
            return
        if self.armed and self.armed == self.requested:
            self.armed = 0
            if self.cancel is None or not self.cancel():
                raise Interrupt
        self.on_main_signal()


def _is_protected(frame: FrameType | None) -> bool:
    return any(each.f_code in _protected or _compat.is_import(each) for each in own_frames(frame))


def own_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """This frame and those beneath it, as far as they are the worker's."""
    while frame is not None and frame is not first_frame:
        yield frame
        frame = frame.f_back
