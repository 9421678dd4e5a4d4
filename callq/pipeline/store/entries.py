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
    """The digest of the code and arguments that the value was made from."""
    object: str
    digest: str
    needs: list[str]
    files: dict[str, str]
    """The digests of the paths that a `file=True` target returned."""
    inputs: str
    """The id of what the task was seen to read. Empty in a result of format 1."""
    outputs: dict[str, Any] | None
    """The signatures of the files that the task wrote. None if they are not all known."""
    run: list[Any] | None
    given: str = ""
    """The digest of the key's parts that are not code. Empty in an earlier callq's result."""
    accepted: list[Any] | None = None
    """When `accept` filed the result under newer code, and what had changed."""
    version: str = ""
    """The digest of the code of all the target's branches, when the result was last current."""
    imported: str = ""
    """The id of what the user's modules read at import. Only `accept` checks it."""


class FailedRun(NamedTuple):
    """The latest run of a branch, if that failed. The branch keeps its result."""

    key: str
    status: Verdict
    error: str
    """The object that holds the exception."""
    traceback: str
    was_current: bool
    """Whether the result was up to date when this run failed. If so, the branch must run again."""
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
    """The seconds that `value` took, and when its last branch ended."""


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
    """The names of the variables in `env=`."""
    inputs: list[Any]
    """What the function read."""


def timing_of(results: Iterable[Result]) -> list[float | None]:
    """The `timing` of an `Attempt` with these results. Format 1 kept no runs."""
    runs = [Run._make(each.run) for each in results if each.run]
    if not runs:
        return [None, None]
    return [round(sum(run.seconds or 0 for run in runs), 6), max(run.ended for run in runs)]
