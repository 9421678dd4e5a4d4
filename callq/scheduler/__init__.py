"""Every decision about what runs where and when. `scheduler.py` says how it works.

Nothing here has a thread, a clock, a socket, a pickle or a future.
"""

from callq.scheduler.model import Policy
from callq.scheduler.scheduler import Scheduler

__all__ = ["Policy", "Scheduler"]
