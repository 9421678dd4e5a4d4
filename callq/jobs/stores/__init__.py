"""The places where jobs are kept."""

from callq.errors import MissingExtra
from callq.jobs.stores.address import StoreAddress
from callq.jobs.stores.base import JobStore, Receipt
from callq.jobs.stores.remote import RemoteStore

__all__ = ["JobStore", "Receipt", "StoreAddress", "open_store"]


def open_store(address: StoreAddress) -> JobStore:
    """Nothing is read or connected to until the first operation."""
    if address.kind == "sqlite":
        from callq.jobs.stores.sqlite.store import SqliteStore

        return SqliteStore(address)
    if address.kind == "http":
        from callq.jobs.stores.http import HttpConnection

        return RemoteStore(address, HttpConnection)
    try:
        from callq.jobs.stores.redis.connection import RedisConnection
    except ModuleNotFoundError as error:
        raise MissingExtra("A job queue on Redis", "redis") from error
    return RemoteStore(address, RedisConnection)
