"""The places where jobs are kept."""

from callq.errors import MissingExtra
from callq.jobs.stores.address import Address
from callq.jobs.stores.base import Receipt, Store
from callq.jobs.stores.remote import RemoteStore

__all__ = ["Address", "Receipt", "Store", "open_store"]


def open_store(address: Address) -> Store:
    if address.kind == "sqlite":
        from callq.jobs.stores.sqlite import SqliteStore

        return SqliteStore(address.uri)
    if address.kind == "http":
        from callq.jobs.stores.http import HttpChannel

        return RemoteStore(address, HttpChannel)
    try:
        from callq.jobs.stores.redis import RedisChannel
    except ModuleNotFoundError as error:
        raise MissingExtra("A job queue on Redis", "redis") from error
    return RemoteStore(address, RedisChannel)
