"""The errors of job queues."""

from collections.abc import Sequence

from callq.errors import CallqError, SerializationError


class DuplicateJob(CallqError):
    """Jobs with these `keys` are already waiting or held."""

    def __init__(self, message: str, keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.keys = list(keys)


class LeaseLost(CallqError):
    """The caller does not hold this job, so it cannot finish, fail or release it."""


class JobNotFound(CallqError, LookupError):
    """The queue has no such job."""


class JobFailed(CallqError):
    """The job is on the dead list: it used its last attempt, or its result cannot be stored."""


class ResultLost(CallqError):
    """The job is gone and no result is stored for it."""


class SubscriptionLost(CallqError):
    """The store ended this subscription, so messages may have been missed."""


class PayloadError(SerializationError, TypeError):
    """A value cannot be stored as data, or stored data cannot be read here."""


class StoreError(CallqError):
    """The store cannot be used, or refused a request."""


class StoreFull(StoreError):
    """The store has no room. What it acknowledged earlier is intact."""


class StoreUnavailable(StoreError, ConnectionError):
    """The store stayed out of reach. The last request may or may not have taken effect."""


class StoreLocked(StoreUnavailable):
    """Another process holds a SQLite store's lock, and has stopped working."""


class RequestTooLarge(StoreError):
    """The server refuses a request of this size, so repeating it is of no use."""
