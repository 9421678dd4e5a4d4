"""Durable job queues, kept in SQLite, in Redis or behind callq's server."""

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
