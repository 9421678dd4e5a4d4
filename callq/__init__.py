"""A task queue with persistent, stateful workers."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from callq.backend import WORKER_VARIABLE
from callq.errors import (
    BatchError,
    CallqError,
    MissingExtra,
    QueueFull,
    ResourceError,
    SerializationError,
    StateLost,
    TaskInterrupted,
    TaskTimeout,
    Unsupported,
    WorkerCrashed,
    WorkerStartError,
)

if TYPE_CHECKING:
    from callq.controller import Controller, Outcome
    from callq.jobs import JobQueue
    from callq.pipeline import Pipeline
    from callq.plugins import hookimpl
    from callq.queue import (
        Batched,
        Future,
        ResourceStatus,
        Retry,
        Session,
        Status,
        Stream,
        TaskEvent,
        TaskQueue,
        View,
        WorkerEvent,
        WorkerStatus,
        connect,
    )
    from callq.shipping.objects.shared import Shared
    from callq.shipping.settings.declared import follow_setting
    from callq.worker.context import current

__all__ = [
    "BatchError",
    "Batched",
    "CallqError",
    "Controller",
    "Future",
    "JobQueue",
    "MissingExtra",
    "Outcome",
    "Pipeline",
    "QueueFull",
    "ResourceError",
    "ResourceStatus",
    "Retry",
    "SerializationError",
    "Session",
    "Shared",
    "StateLost",
    "Status",
    "Stream",
    "TaskEvent",
    "TaskInterrupted",
    "TaskQueue",
    "TaskTimeout",
    "Unsupported",
    "View",
    "WorkerCrashed",
    "WorkerEvent",
    "WorkerStartError",
    "WorkerStatus",
    "connect",
    "current",
    "follow_setting",
    "hookimpl",
]

# These load on first use.
_HOMES = {
    "Controller": "callq.controller",
    "JobQueue": "callq.jobs",
    "Outcome": "callq.controller",
    "Pipeline": "callq.pipeline",
    "Shared": "callq.shipping.objects.shared",
    "current": "callq.worker.context",
    "follow_setting": "callq.shipping.settings.declared",
    "hookimpl": "callq.plugins",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("pipeline", "prometheus"):
            return import_module(f"callq.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'callq' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES.get(name, "callq.queue")), name)
        return value

    def __dir__() -> list[str]:
        return __all__


# Now, or making the first queue would block an event loop while this loads. A worker seldom needs
# it, and must start quickly.
if WORKER_VARIABLE not in os.environ:
    import_module("callq.shipping.modules.history").history.install()
    import_module("callq.queue")
    if "asyncio" in sys.modules:  # any other program loads this while its first workers start
        import_module("callq.shipping.calls")
