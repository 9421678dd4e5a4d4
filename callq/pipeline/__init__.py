"""Pipelines that rerun exactly what changed."""

from callq.pipeline.errors import (
    BuildFailed,
    DefinitionError,
    NotBuilt,
    OutdatedWarning,
    PipelineError,
    StaleCode,
    StoreError,
)
from callq.pipeline.pipeline import Pipeline
from callq.pipeline.report import Branch, Failure, Progress, Report
from callq.pipeline.results import Results, StoredTarget
from callq.pipeline.store.store import Pruned

__all__ = [
    "Branch",
    "BuildFailed",
    "DefinitionError",
    "Failure",
    "NotBuilt",
    "OutdatedWarning",
    "Pipeline",
    "PipelineError",
    "Progress",
    "Pruned",
    "Report",
    "Results",
    "StaleCode",
    "StoreError",
    "StoredTarget",
]
