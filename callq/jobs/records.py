"""The records that `stats`, `jobs`, `inspect` and `status` return."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from callq.jobs.failures import FailedAttempt

JobState = Literal["waiting", "delayed", "held", "dead"]
STATES: tuple[JobState, ...] = get_args(JobState)


@dataclass(frozen=True)
class Stats:
    """One moment of a queue. Each job is counted in exactly one state.

    `done` counts every job ever finished. `oldest_wait` is the seconds since the oldest waiting
    job was added.
    """

    waiting: int = 0
    delayed: int = 0
    held: int = 0
    dead: int = 0
    done: int = 0
    oldest_wait: float = 0


@dataclass(frozen=True)
class JobInfo:
    """One job. Only `JobQueue.inspect` fills in `value`.

    `failures` describes its failed attempts, oldest first, and `errors` is their text alone.
    """

    id: str
    state: JobState
    priority: int
    attempts: int
    added: float
    errors: list[str]
    value: Any = field(default=None, repr=False, kw_only=True)
    failures: list[FailedAttempt] = field(default_factory=list, repr=False, kw_only=True)


@dataclass(frozen=True)
class JobStatus:
    """How a job is going, as `JobQueue.status` found it.

    `progress` is the last value that its latest attempt reported, or None. `result` is None until
    the job is done. `failures` describes its failed attempts, oldest first.
    """

    state: JobState | Literal["done"]
    progress: Any = None
    result: Any = field(default=None, repr=False)
    failures: list[FailedAttempt] = field(default_factory=list, repr=False)
