"""What a pipeline raises."""

from typing import TYPE_CHECKING

from callq.errors import CallqError

if TYPE_CHECKING:
    from callq.pipeline.report import Report


class PipelineError(CallqError):
    """The base of a pipeline's errors."""


class DefinitionError(PipelineError, ValueError):
    """The targets cannot be run as written: a cycle, an unknown name or a bad option."""


class StaleCode(PipelineError):
    """The code that would run is not the code that the result would be filed under."""


class StoreError(PipelineError):
    """The store cannot be used."""


class NotBuilt(PipelineError, LookupError):
    """The store has no sound value for this target."""


class BuildFailed(PipelineError):
    """Some targets failed. `report` says which, and what was built all the same."""

    def __init__(self, report: "Report") -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return self.report.describe_failures()


class OutdatedWarning(UserWarning):
    """What was read is from an earlier build, and a build now might give another."""
