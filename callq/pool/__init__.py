"""The owner of the scheduler and the backend. `pool.py` says how it works."""

from callq.pool.mailbox import InlineMailbox, Mailbox, ThreadMailbox
from callq.pool.pool import Pool
from callq.scheduler import Policy

__all__ = ["InlineMailbox", "Mailbox", "Policy", "Pool", "ThreadMailbox"]
