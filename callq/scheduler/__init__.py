"""Every decision about what runs where and when. Facts and the time go in; actions come out.

Nothing here has a thread, a clock, a socket, a pickle or a Future.
"""

from callq.scheduler.core import Scheduler
from callq.scheduler.retry import Retry

__all__ = ["Retry", "Scheduler"]
