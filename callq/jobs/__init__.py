"""Durable job queues, kept in SQLite, in Redis or behind callq's server.

`JobQueue` (queue.py) turns each call into an operation (operations.py), which a store (stores/)
runs as one transaction. A consumer holds a job under a lease (client.py), and a producer's futures
are settled from the outcomes in the store (results.py). work/ is `callq work`, and server/ is
`callq server`.
"""

from callq.jobs.errors import (
    DuplicateJob,
    JobFailed,
    JobNotFound,
    LeaseLost,
    PayloadError,
    ResultLost,
    StoreError,
    StoreFull,
    StoreUnavailable,
    SubscriptionLost,
)
from callq.jobs.failures import FailedAttempt
from callq.jobs.queue import JobQueue
from callq.jobs.records import JobInfo, JobStatus, Stats
from callq.jobs.results import JobFuture
from callq.jobs.topics import Subscription

__all__ = [
    "DuplicateJob",
    "FailedAttempt",
    "JobFailed",
    "JobFuture",
    "JobInfo",
    "JobNotFound",
    "JobQueue",
    "JobStatus",
    "LeaseLost",
    "PayloadError",
    "ResultLost",
    "Stats",
    "StoreError",
    "StoreFull",
    "StoreUnavailable",
    "Subscription",
    "SubscriptionLost",
]
