"""How one task ended."""

import traceback
from typing import Any, NamedTuple

import callq
from callq.errors import Verdict


class Outcome(NamedTuple):
    """A named tuple, so that a list of them goes straight into `pandas.DataFrame`."""

    name: str
    status: Verdict
    result: Any
    error: BaseException | None
    traceback: str | None
    warnings: list[str]
    seconds: float | None
    worker: int | None
    seed: int | None


def outcome_of(name: str, future: "callq.Future[Any]", terminated: bool = False) -> Outcome:
    error = None if future.cancelled() else future.exception()
    status = "cancel" if terminated and future.status == "crash" else future.status
    assert status is not None
    return Outcome(
        name,
        status,
        future.result() if status == "success" else None,
        error,
        None if error is None else "".join(traceback.format_exception(error)),
        [str(warning) for warning in future.warnings],
        future.seconds,
        future.worker,
        future.seed,
    )
