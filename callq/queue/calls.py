"""What a client remembers of each thing that it submitted, and how the outcome gets to its reader.

The `on_` methods run on the pool's thread, so they pass anything that may run the user's code to
one of the client's executors.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from functools import partial
from time import monotonic
from typing import Any

from callq import forks, shipping
from callq._compat import CANCELLED, FINISHED, PENDING, RUNNING
from callq.backend import Frame
from callq.errors import (
    CallqError,
    SerializationError,
    TaskTimeout,
    Unsupported,
    Verdict,
    WorkerCrashed,
)
from callq.pool.mailbox import Watch
from callq.queue import tracing
from callq.queue.client import CLOSED, Client
from callq.queue.executors import run_quietly
from callq.queue.failures import explain, format_stack, without_frames
from callq.queue.future import Future
from callq.queue.observers import TaskEvent
from callq.queue.waiting import SignalSafeEvent
from callq.wire import messages, requests
from callq.wire.notices import Cause, Ended, Reply, Reported, Started
from callq.wire.requests import NO_TERMS, Request, Submit

# A stopped task ends behind its output, but a blocked stream or log handler delays it only so long.
_OUTPUT_SECONDS = 0.5
# A slow progress callback misses older values, so that it does not fall ever further behind.
_MOST_UNSHOWN = 3

_STOPPED = Cause.TIMED_OUT, Cause.EXPIRED, Cause.INTERRUPTED
VERDICTS: dict[Cause | None, Verdict] = {
    Cause.CRASHED: "crash",
    Cause.TIMED_OUT: "timeout",
    Cause.EXPIRED: "timeout",
    Cause.INTERRUPTED: "cancel",
    Cause.CANCELLED: "cancel",
}


class Scope:
    """The unfinished calls of a view or a session, which its `shutdown` waits for."""

    closed = False

    def __init__(self) -> None:
        self.calls: dict[int, None] = {}
        self.emptied = SignalSafeEvent()

    def remove(self, id: int) -> None:
        self.calls.pop(id, None)
        if self.closed and not self.calls:
            self.emptied.set()


class Call:
    __slots__ = ("client", "context", "expires", "id", "kept", "name", "scopes", "span", "terms")
    kind = messages.CALL
    watches: Sequence[Watch] = ()  # on the objects that stop the call when they are dropped

    def __init__(self, client: Client) -> None:
        forks.notice()  # or two forks would take the same id
        self.client, self.id = client, next(client.ids)
        self.context = copy_context() or None  # in which its logs and warnings are handled
        self.name = ""  # of the function, if this is a task of the user's
        self.span: Any = None
        self.terms = NO_TERMS
        self.expires: float | None = None
        self.scopes: Sequence[Scope] = ()
        self.kept: Sequence[Any] = ()  # objects that must stay alive until the call has ended

    def post(self, request: Request, hold: Callable[[], None] | None = None) -> None:
        """Register this call and post its request. If `hold` is given, call that instead."""
        client = self.client
        try:
            # Register, then check. A shutdown sets its flag, then reads the calls.
            client.calls[self.id] = self
            for scope in self.scopes:
                scope.calls[self.id] = None
                if scope.closed:
                    raise RuntimeError(CLOSED)
            if client.closing:
                client.refuse_a_fork()
                raise RuntimeError(CLOSED)
            if type(request) is not Submit:
                client.post(request)
            elif hold is None:
                client.mailbox.submit(request)
            else:
                hold()
        except RuntimeError:
            self.abort(None)
            raise
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Stop the task, posted or not, since an exception kept the caller from getting it."""
        if not self.client.forked:
            self.client.post(requests.Abandon(self.client.id, self.id))

    def release(self) -> None:
        self.kept = ()
        for scope in self.scopes:
            scope.remove(self.id)
        self.client.calls.pop(self.id, None)  # last, so an interrupted release is repeated

    def leave_to(self, client: Client) -> None:
        """In a fork: move the call to the parent's client, so that no view here waits for it."""
        self.client = client
        for scope in self.scopes:
            scope.calls.pop(self.id, None)

    def count_unfinished(self) -> int:
        raise NotImplementedError

    def observe(self, status: Verdict, ended: Ended | None, count: int = 1) -> None:
        """Tell the observers of `count` tasks, which shared one run."""
        observers, details = self.client.observers, _details(ended)
        event = TaskEvent(self.name, status, **details)
        for _ in range(count):
            observers.publish(event)

    def end_span(self, status: Verdict, error: BaseException | None, ended: Ended | None) -> None:
        """End the span on a callback thread, since an exporter may block."""
        span, self.span = self.span, None
        self.client.callbacks.put(partial(tracing.end, span, status, error, **_details(ended)))

    def on_started(self, started: Started) -> None:
        pass

    def on_report(self, report: Reported) -> None:
        if report.kind in (messages.WARNING, messages.LOG):
            show = self.warn if report.kind == messages.WARNING else self.client.log
            worker, content, context = report.worker, report.content, self.context or Context()
            self.client.reports.add(worker, report.size, context.run, show, worker, content)

    def warn(self, worker: int, content: Any) -> None:
        self.client.reports.show_warning(worker, content)

    def on_end(self, ended: Ended) -> None:
        """Call `complete` after its worker's pending reports, or after all if it has no worker."""
        reports, detail = self.client.reports, ended.detail
        behind = reports.pending and (detail is None or detail.worker in reports.pending)
        behind = behind and ended.cause is not Cause.EXPIRED  # a deadline waits for nothing
        if ended.cause in _STOPPED:
            shown = SignalSafeEvent()
            reports.executor.put(shown.set) if behind else shown.set()
            self.client.stops.put(self._complete_soon, ended, shown, monotonic() + _OUTPUT_SECONDS)
        elif behind and ended.cause is not Cause.CANCELLED:
            reports.executor.put(self.complete, ended)
        else:
            self.complete(ended)

    def _complete_soon(self, ended: Ended, shown: SignalSafeEvent, deadline: float) -> None:
        shown.wait(deadline - monotonic())
        self.complete(ended)

    def complete(self, ended: Ended) -> None:
        raise NotImplementedError

    def abort(self, error: BaseException | None) -> None:
        """End a call that the pool will not end. No error means cancelled or interrupted."""
        raise NotImplementedError

    def fail(self, error: BaseException | None, waited: float) -> None:
        """End a call because a future among its arguments failed, or with None was cancelled."""
        raise NotImplementedError


class FutureCall(Call):
    """A call whose outcome goes to a future."""

    __slots__ = ("_progress", "_warning", "_withdrawing", "ended", "future")

    def __init__(self, client: Client) -> None:
        Call.__init__(self, client)
        self.future: Future[Any] = Future(self)
        self.ended: Ended | None = None
        self._warning: Warning | None = None  # one that the caller's filters made an error
        self._progress: _Progress | None = None
        self._withdrawing = False  # a caller is in `withdraw`, and will run the callbacks

    # Called by the future, in the caller's threads.

    def refuse_a_fork(self) -> None:
        self.client.refuse_a_fork()

    def has_started(self) -> bool:
        if not (self.ended or self.client.forked or self.client.mailbox.is_own_thread()):
            self.ask(probe=True)
        if (ended := self.ended) is not None:  # and its outcome is still being unpickled
            return ended.detail is not None and ended.cause is not Cause.NOT_STARTED
        return self.future._state == RUNNING

    def ask(self, probe: bool = False, patient: bool = True) -> bool:
        """Wait until earlier requests have taken effect. Returns whether the task is stopping."""
        question = requests.GetTask(self.client.id, next(self.client.ids), self.id, probe)
        return bool(self.client.ask(question, patient=patient))

    def withdraw(self, interrupt: bool) -> bool:
        client, future = self.client, self.future
        if self.ended is not None or (client.forked and not interrupt):
            return False
        request = requests.Withdraw(client.id, [self.id], interrupt)
        if client.mailbox.is_own_thread():
            client.post(request)
            return False
        try:
            self._withdrawing = True
            client.post(request, quietly=True)
            stopping = self.ask(patient=not interrupt)  # the caller may be an event loop
            self._finish_withdrawing()
        except BaseException:
            client.post(request)
            self._finish_withdrawing()
            raise
        if interrupt and not stopping and future._state == RUNNING and self.ended is None:
            self._refuse_interrupt()
        ended: Ended | None = self.ended
        return stopping or (ended is not None and ended.cause in (Cause.CANCELLED, *_STOPPED))

    def _finish_withdrawing(self) -> None:
        """As with a standard future, the callbacks have run by the time `cancel` returns."""
        self._withdrawing = False
        if self.future.cancelled():
            self.future._invoke_callbacks()

    def _refuse_interrupt(self) -> None:
        if not self.client.backend.can_interrupt and self.kind != messages.STREAM:
            name = type(self.client.backend).__name__
            raise Unsupported(f"{name} cannot interrupt a running task")

    # Called for the pool's notices.

    def count_unfinished(self) -> int:
        return int(self.ended is None)

    def on_started(self, started: Started) -> None:
        future = self.future
        if self.ended is None and future._state in (PENDING, RUNNING):
            future._state, future._worker, future._waited = RUNNING, started.worker, started.waited

    def on_report(self, report: Reported) -> None:
        if report.kind != messages.PROGRESS:
            super().on_report(report)
            return
        self._progress = self._progress or _Progress(self.future)
        if self._progress.add(report.content, report.frames):
            self.client.callbacks.put(self._progress.show)

    def warn(self, worker: int, content: Any) -> None:
        warning, is_error = self.client.reports.warn(worker, content)
        vars(self.future).setdefault("warnings", []).append(warning)
        if is_error and self._warning is None:
            self._warning = warning

    def on_end(self, ended: Ended) -> None:
        if self.ended is not None:
            return
        self.ended, detail, future = ended, ended.detail, self.future
        future._waited = ended.waited
        if type(detail) is Reply:
            future._worker, future.seconds = detail.worker, detail.seconds
        elif detail is not None:
            future._worker = detail.worker
        if ended.cause is None and not self.client.reports.pending:
            self.complete(ended)
        else:
            super().on_end(ended)

    def complete(self, ended: Ended) -> None:
        cause, detail, client = ended.cause, ended.detail, self.client
        if type(detail) is Reply and not (
            cause or detail.failure or self._warning or self._progress
        ):
            if type(outcome := detail.outcome) is not list:
                return self.settle(FINISHED, outcome)
            if shipping.replies.is_quick_to_load(outcome):
                return self._load(ended)
        if cause is Cause.CANCELLED:
            return self.settle(CANCELLED)
        if cause is Cause.REFUSED:  # `submit` raises too, unless it could not wait for this
            self.future._verdict = "cancel"
            return self.settle(FINISHED, None, client.full())
        if cause in _STOPPED:  # this already runs on the `stops` executor
            return self._load(ended)
        return (client.loads if self._progress is None else client.callbacks).put(self._load, ended)

    def _load(self, ended: Ended) -> None:
        cause, detail = ended.cause, ended.detail
        value: Any = None
        error: BaseException | None = self._warning
        if cause is not None or (isinstance(detail, Reply) and detail.failure is not None):
            self.future._verdict = VERDICTS.get(cause, "error")
            error = explain(ended, self.terms)
        elif error is None and isinstance(detail, Reply):
            try:
                value = shipping.replies.decode_result(detail.outcome, detail.frames)
            except SerializationError as problem:
                error = without_frames(problem)
        if self._progress is not None:
            self._progress.show(wait=cause not in _STOPPED)
        # Set the result, then read the copiers. `Input` adds its copier, then reads the result.
        self.future._result = value
        if self.future._copiers and value is not None:
            self.client.loads.put(self._settle_once_copied, value)
        else:
            self.settle(FINISHED, value, error)

    def _settle_once_copied(self, value: Any) -> None:
        for copy in vars(self.future).pop("_copiers"):
            run_quietly(copy, value)
        self.settle(FINISHED, value)

    def abort(self, error: BaseException | None) -> None:
        if error is None and (self.future._state == RUNNING or self.ended is not None):
            self.future._verdict = "cancel"
            error = explain(Ended(0, 0, Cause.INTERRUPTED), self.terms)
        elif isinstance(error, WorkerCrashed):
            self.future._verdict = "crash"
        elif isinstance(error, TaskTimeout):
            self.future._verdict = "timeout"
        self.settle(CANCELLED if error is None else FINISHED, None, error)

    def fail(self, error: BaseException | None, waited: float) -> None:
        self.future._waited = waited
        self.settle(CANCELLED if error is None else FINISHED, None, error)

    def settle(self, state: str, value: Any = None, error: BaseException | None = None) -> None:
        future = self.future
        if (self.span is not None or self.client.observers.functions) and not future.done():
            self._report(state, error)  # first, so that events keep the order that a caller sees
        future._end(state, value, error)
        if future._done_callbacks and not (state is CANCELLED and self._withdrawing):
            self.client.callbacks.put(self._run_callbacks)
        else:
            self.release()

    def _report(self, state: str, error: BaseException | None) -> None:
        failed = self.future._verdict if error is not None else None
        status: Verdict = "cancel" if state is CANCELLED else failed or "success"
        if self.span is not None:
            self.end_span(status, error, self.ended)
        is_refused = self.ended is not None and self.ended.cause is Cause.REFUSED
        if self.name and self.client.observers.functions and not is_refused:
            self.observe(status, self.ended)

    def _run_callbacks(self) -> None:
        try:
            self.future._invoke_callbacks()
        finally:
            self.release()


class StackCall(FutureCall):
    """A call whose future gets a worker's stack, as text."""

    def complete(self, ended: Ended) -> None:
        self.client.loads.put(self._load, ended)  # formatting a stack reads source files

    def _load(self, ended: Ended) -> None:
        if isinstance(ended.detail, Reply) and ended.detail.outcome is not None:
            self.settle(FINISHED, format_stack(ended.detail.outcome))
        elif ended.detail is None:
            self.settle(FINISHED, None, CallqError("no worker is running at that index"))
        else:
            message = "the worker did not answer: it has gone, is stopped, or is out of reach"
            self.settle(FINISHED, None, CallqError(message))


def _details(ended: Ended | None) -> dict[str, Any]:
    """What an event or a span says of a run. A chunk's items get equal shares of its time."""
    if ended is None:
        return {}
    detail, count = ended.detail, len(ended.items or (0,))
    return {
        "worker": None if detail is None else detail.worker,
        "waited": ended.waited or 0.0,
        "seconds": detail.seconds / count if isinstance(detail, Reply) else None,
        "attempt": ended.attempt,
        "batch_size": ended.batch_size,
    }


class _Progress:
    """One task's progress values, passed to its future in order without delaying other tasks."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = future
        self._unseen: deque[tuple[Any, Sequence[Frame]]] = deque(maxlen=_MOST_UNSHOWN)
        self._lock = threading.RLock()

    def add(self, encoded: Any, frames: Sequence[Frame]) -> bool:
        """Returns whether to schedule `show`. If older values wait, it is already scheduled."""
        self._unseen.append((encoded, frames))
        return len(self._unseen) == 1

    def show(self, wait: bool = False) -> None:
        """Show the waiting values. If another thread is doing so, return, or `wait` for it."""
        while (wait or self._unseen) and self._lock.acquire(wait):
            wait = False
            try:
                while self._unseen:
                    run_quietly(self._show, *self._unseen.popleft())
            finally:
                self._lock.release()

    def _show(self, encoded: Any, frames: Sequence[Frame]) -> None:
        self._future._show_progress(
            shipping.replies.decode_result(encoded, frames, "the progress value")
        )
