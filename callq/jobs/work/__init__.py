"""`callq work`: runs the jobs of some queues on a TaskQueue's workers."""

from callq.jobs.work.command import work
from callq.jobs.work.feeder import WorkSettings

__all__ = ["WorkSettings", "work"]
