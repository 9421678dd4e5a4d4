"""The queue as its caller sees it, and the machinery that acts on the scheduler's decisions."""

from callq.queue.future import Future
from callq.queue.status import Status, WorkerStatus
from callq.queue.stream import Stream
from callq.queue.taskqueue import TaskQueue
from callq.queue.view import Session, View
from callq.wire.parcels import Shared

__all__ = ["Future", "Session", "Shared", "Status", "Stream", "TaskQueue", "View", "WorkerStatus"]
