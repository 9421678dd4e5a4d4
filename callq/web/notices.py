"""What a visitor is told when a task fails."""

from typing import NamedTuple

import callq


class Notice(NamedTuple):
    status: int
    text: str


# The errors' own messages can quote a worker's stderr, which is not for visitors.
NOTICES: dict[type[Exception], Notice] = {
    callq.QueueFull: Notice(503, "The server is busy. Try again shortly."),
    callq.WorkerCrashed: Notice(503, "The worker that ran this task died. Try again."),
    callq.WorkerStartError: Notice(503, "The server's workers could not start."),
    callq.ResourceError: Notice(503, "The server could not load what this task needs."),
    callq.TaskTimeout: Notice(504, "The task ran past its time limit."),
    callq.StateLost: Notice(410, "The worker that held this session is gone. Start again."),
}


def notice_for(error: BaseException) -> Notice | None:
    return next((notice for kind, notice in NOTICES.items() if isinstance(error, kind)), None)
