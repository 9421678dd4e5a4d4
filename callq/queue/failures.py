"""Turning the pool's reasons into errors that name their cause. This unpickles."""

from callq.errors import (
    CallqError,
    SerializationError,
    StateLost,
    TaskInterrupted,
    TaskTimeout,
    WorkerCrashed,
    WorkerStartError,
    describe,
    describe_exit,
)
from callq.shipping.replies import decode_error
from callq.shipping.tracebacks import places, rebuild
from callq.wire.notices import Cause, Ended, Loss
from callq.wire.requests import Terms


def explain(ended: Ended, terms: Terms) -> BaseException:
    cause, detail, items = ended.cause, ended.detail, ended.items
    if cause is Cause.STATE_LOST:
        return StateLost(f"worker {terms.pin} was replaced, and this session's state went with it")
    origin: BaseException | None = None
    if isinstance(detail, Loss):
        origin = _crash(detail, items if cause is Cause.CRASHED else None)
    elif detail is not None and type(detail.outcome) is dict:
        origin = decode_error(detail.outcome)
    error: CallqError
    lost = ", and its worker was lost" if isinstance(detail, Loss) else ""
    if origin is not None and cause in (None, Cause.CRASHED, Cause.SETUP_FAILED):
        return origin
    if origin is not None and detail is not None and cause is Cause.NOT_STARTED:
        error = WorkerStartError(f"worker {detail.worker} could not start: {describe(origin)}")
    elif cause is Cause.TIMED_OUT:
        error = TaskTimeout(f"the task ran past its timeout of {terms.timeout:g} s{lost}")
    else:
        error = TaskInterrupted(f"the task was interrupted{lost}")
    error.__cause__ = origin  # for a stopped task, this shows where it had got to
    return error


def _crash(loss: Loss, items: range | None) -> WorkerCrashed:
    how = loss.reason or ("was lost" if loss.exitcode is None else describe_exit(loss.exitcode))
    message = f"worker {loss.worker}{f' (pid {loss.pid})' if loss.pid else ''} {how}"
    if items is not None:
        which = f"item {items[0]}" if len(items) == 1 else f"items {items[0]} to {items[-1]}"
        message += f" while it ran {which} of the map"
    if loss.stderr:
        message += f". Its last lines on stderr:\n{loss.stderr}"
    return WorkerCrashed(message, loss.worker, loss.pid, loss.exitcode, loss.stderr)


def without_frames(error: SerializationError) -> SerializationError:
    """Its causes still say where they arose, but keep neither the values nor the caller's state."""
    chain: list[BaseException] = [error.with_traceback(None)]
    for link in chain:
        link.__traceback__ = rebuild(places(link.__traceback__))
        earlier = link.__cause__
        if earlier is not None and not any(earlier is known for known in chain):
            chain.append(earlier)
    return error
