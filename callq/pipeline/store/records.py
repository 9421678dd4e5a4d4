"""The entries of a store's journal. Each is written as a JSON list of its fields."""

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
