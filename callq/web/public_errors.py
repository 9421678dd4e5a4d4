"""What a visitor is told when a task fails."""

from typing import NamedTuple

import callq


class PublicError(NamedTuple):
    status: int
    text: str


# The errors' own messages can quote a worker's stderr, which is not for visitors.
PUBLIC_ERRORS: dict[type[Exception], PublicError] = {
    callq.QueueFull: PublicError(503, "The server is busy. Try again shortly."),
    callq.WorkerCrashed: PublicError(503, "The worker that ran this task died. Try again."),
    callq.WorkerStartError: PublicError(503, "The server's workers could not start."),
    callq.ResourceError: PublicError(503, "The server could not load what this task needs."),
    callq.TaskTimeout: PublicError(504, "The task ran past its time limit."),
    callq.StateLost: PublicError(410, "The worker that held this session is gone. Start again."),
}


def public_error_for(error: BaseException) -> PublicError | None:
    return next((public for kind, public in PUBLIC_ERRORS.items() if isinstance(error, kind)), None)
