"""The owner of the scheduler and the backend. `pool.py` says how it works."""

from callq.pool.claim import Claim
from callq.pool.mailbox import BackgroundMailbox, InlineMailbox, Mailbox, ThreadMailbox, can_wait
from callq.pool.pool import Pool
from callq.scheduler import Policy

__all__ = [
    "BackgroundMailbox",
    "Claim",
    "InlineMailbox",
    "Mailbox",
    "Policy",
    "Pool",
    "ThreadMailbox",
    "can_wait",
]
