"""The entries of a store's journal. Each is written as a JSON list of its fields."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from callq.errors import Verdict
from callq.pipeline.code.digest import checksum

NO_BRANCHES = checksum([])
"""The id of the one call of a target that has no branches."""

OUTLINE = 16
"""Ids of inputs agree in this many characters if they are of the same paths and variables."""


class Run(NamedTuple):
    """One call of a target's function, as the log tells it."""

    ended: float
    seconds: float | None
    reason: str
    warnings: list[str]


class Result(NamedTuple):
    """A value of a target or of one branch."""

    key: str
    """The digest of the code and arguments that it was made from."""
    object: str
    digest: str
    needs: list[str]
    files: dict[str, str]
    """The digests of the paths that it declared."""
    inputs: str
    """The id of what it was seen to read. Empty if it is from before that was recorded."""
    outputs: dict[str, Any] | None
    """The signatures of the files that it left behind. None if they are not all known."""
    run: list[Any] | None
    given: str = ""
    """The digest of all in its key that is not code. Empty if an earlier callq made it."""
    accepted: list[Any] | None = None
    """When `accept` filed it under other code than made it, and what had changed."""


class FailedRun(NamedTuple):
    """The latest run of a branch, if that failed. The branch keeps its result."""

    key: str
    status: Verdict
    error: str
    """The object that holds the exception."""
    traceback: str
    was_current: bool
    """Whether the result was up to date when this ran, so that it now proves nothing."""
    run: list[Any]


class Attempt(NamedTuple):
    """The latest build of a target, kept to explain what has changed since."""

    pipeline: str
    finished: bool
    branches: list[str]
    parts: dict[str, str]
    inputs: dict[str, str]
    value: str | list[str] | None
    """The object, or those of the branches, from the last build that gave a whole value."""
    timing: list[float | None]
    """The seconds that this value took, and when it was whole."""


class LastValue(NamedTuple):
    """A target's last good value, whichever code and pipeline made it."""

    pipeline: str
    objects: str | list[str]
    seconds: float | None
    ended: float | None

    @property
    def names(self) -> list[str]:
        return [self.objects] if isinstance(self.objects, str) else self.objects


class QueueRecord(NamedTuple):
    """What a queue's function gave when it was last called."""

    code: str
    env: str
    """The digest of the queue's `env=`."""
    names: list[str]
    """The variables in that."""
    inputs: list[Any]
    """What the function read."""


def timing_of(results: Iterable[Result]) -> list[float | None]:
    """For an `Attempt`. Format 1 kept no runs."""
    runs = [Run._make(each.run) for each in results if each.run]
    if not runs:
        return [None, None]
    return [round(sum(run.seconds or 0 for run in runs), 6), max(run.ended for run in runs)]
