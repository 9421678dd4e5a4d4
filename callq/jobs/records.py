"""What a queue reports about itself."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

State = Literal["waiting", "delayed", "held", "dead"]
STATES: tuple[State, ...] = get_args(State)


@dataclass(frozen=True)
class Stats:
    """One moment of a queue. Each job is counted in exactly one state."""

    waiting: int
    delayed: int
    held: int
    dead: int
    done: int
    oldest_wait: float


@dataclass(frozen=True)
class JobInfo:
    """One job. Only `JobQueue.inspect` fills in `value`."""

    id: str
    state: State
    priority: int
    attempts: int
    added: float
    errors: list[str]
    value: Any = field(default=None, repr=False, kw_only=True)
