"""The queue as its caller sees it: futures, maps and streams. `client.py` says how it works."""

from callq.queue.batched import Batched
from callq.queue.connected import connect
from callq.queue.future import Future
from callq.queue.observers import TaskEvent, WorkerEvent
from callq.queue.retry import Retry
from callq.queue.session import Session
from callq.queue.stream import Stream
from callq.queue.taskqueue import TaskQueue
from callq.queue.view import View
from callq.wire.notices import ResourceStatus, Status, WorkerStatus

__all__ = [
    "Batched",
    "Future",
    "ResourceStatus",
    "Retry",
    "Session",
    "Status",
    "Stream",
    "TaskEvent",
    "TaskQueue",
    "View",
    "WorkerEvent",
    "WorkerStatus",
    "connect",
]
