"""Pipelines that rerun exactly what changed.

`Pipeline.make` takes each target through these steps, upstream first:

    code/       fingerprints the code and values that the target reaches
    building/   looks for a valid result of each branch, and submits the branches that have none
    worker/     checks the worker's code against the fingerprint, and calls the function
    observed/   records the files and variables that the call read, and checks them next time
    store/      keeps the value, with the fingerprint and the record of what was read
"""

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
