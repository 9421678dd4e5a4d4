"""What a build tells its caller."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from callq.errors import Verdict

State = Literal["running", "built", "skipped", "failed", "blocked"]


@dataclass(frozen=True)
class Progress:
    """A target's state, and how many of the tasks that it needed have ended."""

    target: str
    state: State
    done: int
    total: int


@dataclass(frozen=True)
class Failure:
    """One failed task. `branch` spells out its inputs, and is empty if the target has none."""

    target: str
    branch: str
    error: BaseException
    traceback: str


class Branch(NamedTuple):
    """How one branch last ended. A list of these goes straight into `pandas.DataFrame`."""

    inputs: dict[str, Any]
    """The branch's element for each parameter that the target branches over."""
    status: Verdict
    """As an `Outcome`'s. It is "cancel" for a branch that has not run."""
    value: Any
    error: BaseException | None
    seconds: float | None
    warnings: list[str]


@dataclass
class Report:
    """Each target is in one of `built`, `skipped` and `failed`, upstream first."""

    built: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    blocked: list[str] = field(default_factory=list)
    """Those of `skipped` that are not up to date, because something they need failed."""
    failures: list[Failure] = field(default_factory=list)

    def describe_failures(self) -> str:
        """The first traceback of each failed target."""
        sections = []
        for name in self.failed:
            first, *others = (failure for failure in self.failures if failure.target == name)
            where = f" for {first.branch}" if first.branch else ""
            more = f" (and {len(others)} more of its branches)" if others else ""
            sections.append(f"target `{name}` failed{where}{more}:\n{first.traceback.rstrip()}")
        if self.blocked:
            sections.append(f"left unbuilt as a result: {', '.join(self.blocked)}")
        return "\n\n".join(sections)
