"""Turning the pool's reasons into errors that name their cause. This unpickles."""

import re
import traceback

from callq import shipping
from callq.errors import (
    CallqError,
    SerializationError,
    StateLost,
    TaskInterrupted,
    TaskTimeout,
    WorkerStartError,
    crash_error,
    describe,
)
from callq.shipping.objects.tracebacks import places, rebuild
from callq.shipping.resources import IN_USE
from callq.wire.notices import Cause, Ended, Stack, WorkerExit
from callq.wire.requests import Terms

_OURS = re.compile(r"[/\\]callq(_backends|[/\\]worker)[/\\]|^<string>$")


def explain(ended: Ended, terms: Terms) -> BaseException:
    cause, detail, items = ended.cause, ended.detail, ended.items
    if cause is Cause.STATE_LOST:
        worker = "its worker" if terms.pin is None else f"worker {terms.pin}"
        afresh = "" if terms.key is None else ". Its key now starts afresh"
        return StateLost(f"{worker} is gone, and this session's state went with it{afresh}")
    if cause is Cause.IN_USE:
        return ValueError(f"the resource {IN_USE}")
    origin: BaseException | None = None
    if isinstance(detail, WorkerExit):
        origin = crash_error(detail, _describe_items(items if cause is Cause.CRASHED else None))
    elif detail is not None and type(detail.outcome) is dict:
        origin = shipping.replies.decode_error(detail.outcome)
    error: CallqError
    lost = ", and its worker was lost" if isinstance(detail, WorkerExit) else ""
    if origin is not None and cause in (None, Cause.CRASHED, Cause.SETUP_FAILED):
        return origin
    if origin is not None and detail is not None and cause is Cause.NOT_STARTED:
        error = WorkerStartError(f"worker {detail.worker} could not start: {describe(origin)}")
    elif cause is Cause.TIMED_OUT:
        error = TaskTimeout(f"the task ran past its timeout of {terms.timeout:g} s{lost}")
    elif cause is Cause.EXPIRED:
        error = TaskTimeout(f"the task missed its deadline of {terms.deadline:g} s")
    else:
        error = TaskInterrupted(f"the task was interrupted{lost}")
    if isinstance(detail, WorkerExit) and detail.stack:
        error.args = (f"{error}. It was at:\n{format_stack(detail.stack)}",)
    error.__cause__ = origin  # for a stopped task, this shows where it had got to
    return error


def format_stack(stack: Stack) -> str:
    """Format stacks as tracebacks, without the worker's own frames unless there are no others."""
    parts = []
    for thread, frames in stack.items():
        # In a fork of the caller, the frames beneath the worker's loop are the caller's own.
        loops = [n for n, frame in enumerate(frames) if frame[2] == "serve" and _is_ours(frame)]
        frames = frames[loops[-1] :] if loops else frames
        users = [frame for frame in frames if not _is_ours(frame)]
        lines = traceback.format_list([(*frame, None) for frame in users or frames])
        parts.append(f"{thread} (most recent call last):\n{''.join(lines)}")
    return "\n".join(parts).rstrip()


def _is_ours(frame: tuple[str, int, str]) -> bool:
    return _OURS.search(frame[0]) is not None


def _describe_items(items: range | None) -> str:
    if items is None:
        return ""
    which = f"item {items[0]}" if len(items) == 1 else f"items {items[0]} to {items[-1]}"
    return f" while it ran {which} of the map"


def without_frames(error: SerializationError) -> SerializationError:
    """Drop the frames, and so the values, that an error keeps alive. Causes keep their lines."""
    chain: list[BaseException] = [error.with_traceback(None)]
    for link in chain:
        link.__traceback__ = rebuild(places(link.__traceback__))
        earlier = link.__cause__
        if earlier is not None and not any(earlier is known for known in chain):
            chain.append(earlier)
    return error
