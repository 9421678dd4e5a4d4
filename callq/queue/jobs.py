"""A task with what the scheduler must not see: its pickled call, and where its outcome goes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from callq.backend import Frame
from callq.errors import SerializationError, TaskTimeout, Unsupported
from callq.queue.failures import Loss, Raised, explain, without_frames
from callq.queue.future import Future
from callq.queue.progress import Progress
from callq.scheduler.model import ENDED, SENT, SETUP, Cause, Task
from callq.wire import messages
from callq.wire.messages import encode
from callq.wire.replies import unseal, unseal_error
from callq.worker.seeds import SeedSource

if TYPE_CHECKING:
    from callq.queue.engine import Engine
    from callq.queue.scope import Scope


class Job(Task):
    kind = messages.CALL
    counts_as_pending = True  # whether `max_pending` can refuse it
    seed: SeedSource | None = None
    scope: "Scope | None" = None
    warning: Warning | None = None  # that the caller's filters turned into an error
    progress: Progress | None = None

    def __init__(
        self,
        engine: "Engine",
        call: tuple[Any, ...] = (),
        frames: Sequence[Frame] = (),
        kept: Sequence[Any] = (),
    ) -> None:
        self.engine, self.call, self.frames, self.kept = engine, call, frames, kept
        self.future: Future[Any] = Future()
        self.future._job = self

    def order(self, worker: int) -> tuple[bytes, Sequence[Frame]]:
        return self.head(self.seed, self.call), self.frames

    def head(self, seed: SeedSource | None, call: tuple[Any, ...]) -> bytes:
        session = self.session and self.session.key
        return encode((self.kind, self.attempt, seed, session, self.timeout is not None, call))

    def complete(self, worker: int, reply: tuple[Any, ...], frames: Sequence[Frame]) -> None:
        """The driver calls this, so whatever may run the user's code is passed to a lane."""
        _, seconds, failure, _, outcome = reply
        future = self.future
        future.worker, future.seconds = worker, seconds
        uneventful = failure is None and self.warning is None and self.progress is None
        if uneventful and (type(outcome) is not list or outcome[2]):
            value = unseal(outcome) if type(outcome) is list else outcome
            self.release()
            if future._finish_without_callbacks(value):
                if self.scope is not None:
                    self.scope.leave(1)
                return
        self.engine.completions.put(self._load, failure is not None, outcome, frames)

    def _load(self, failed: bool, outcome: Any, frames: Sequence[Frame]) -> None:
        try:
            error = unseal_error(outcome) if failed else self.warning
            value = None if error is not None else unseal(outcome, frames)
        except SerializationError as problem:
            value, error = None, without_frames(problem)
        self.settle(value, error)

    def mark_cancelled(self) -> None:
        """Runs under the engine's lock, so that `cancel` and `cancelled` always agree."""
        self.future._mark_cancelled()

    def after_cancelling(self) -> None:
        self.release()
        if self.scope is not None:
            self.scope.leave(1)
        self.future._invoke_callbacks()  # type: ignore[attr-defined]

    def end(self, cause: Cause | None, detail: Loss | Raised | None) -> None:
        if detail is not None:
            self.future.worker = detail.worker
            self.future.seconds = getattr(detail, "seconds", None)
        self.settle(None, None if cause is None else explain(self, cause, detail))

    def settle(self, value: Any, error: BaseException | None) -> None:
        if self.progress is not None:
            self.progress.show(wait=not isinstance(error, TaskTimeout))
        self.release()
        try:
            if error is None:
                self.future.set_result(value)
            else:
                self.future.set_exception(error)
        finally:
            if self.scope is not None:
                self.scope.leave(1)

    def release(self) -> None:
        self.future._job = None
        self.call = self.frames = self.kept = ()

    # What its future asks. These are facts: they run under the engine's lock.

    def cancel(self) -> None:
        if self.role is not SETUP:
            self.engine.scheduler.withdraw(self, Cause.CANCELLED)

    def stop(self) -> bool:
        """Cancel or interrupt it. False if it had ended."""
        engine = self.engine
        if self.state is ENDED:
            return False
        if self.role is SETUP:
            raise Unsupported("a set-up cannot be interrupted")
        stoppable = engine.backend.can_interrupt or self.kind == messages.STREAM
        can_stop = stoppable or self.state is not SENT
        engine.scheduler.withdraw(self, Cause.INTERRUPTED if can_stop else Cause.CANCELLED)
        engine.carry_out_plan()
        if self.state is SENT and not can_stop:
            raise Unsupported(f"{type(engine.backend).__name__} cannot interrupt a running task")
        return self.state is ENDED or self.stopping is not None

    def has_started(self) -> bool:
        if self.worker is not None and self.worker.sent[0] is not self:
            number = self.number
            self.engine.scheduler.recall(self.worker)  # only the tokens know
            self.engine.carry_out_plan()
            return self.state is SENT and self.number == number
        return self.state in (SENT, ENDED) or self.attempt > 1 or self.role is SETUP


class UnwatchedJob(Job):
    """Nobody holds its future, which would therefore never let go of it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.future._job = None


class SetupJob(Job):
    kind = messages.SETUP
    role = SETUP

    def release(self) -> None:
        self.future._job = None  # the call stays, to be replayed


class SettingsJob(UnwatchedJob):
    """Gives a worker its index and the caller's latest settings."""

    kind = messages.CONFIGURE

    def order(self, worker: int) -> tuple[bytes, Sequence[Frame]]:
        return self.head(None, (worker, self.engine.interpreter.settings)), ()


class ForgetJob(UnwatchedJob):
    """Its call is the key of a session and that of a parcel, either of which may be None."""

    kind = messages.FORGET
