"""The embedded store."""

import time
from typing import Any

import msgpack

from callq.jobs.errors import StoreError
from callq.jobs.operations import NEEDS_RECEIPT, RECEIPT_LIFETIME
from callq.jobs.stores.base import Receipt, Store
from callq.jobs.stores.sqlite_file import SqliteFile
from callq.jobs.stores.sqlite_jobs import JobOperations
from callq.jobs.stores.sqlite_topics import TopicOperations


class Transaction(JobOperations, TopicOperations):
    """Every operation, as a method."""

    def renew(self, queue: str, tokens: list[str]) -> None:
        self.renew_jobs(queue, tokens)
        self.renew_subscriptions(tokens)

    def once(self, receipt: Receipt, operation: str, arguments: tuple[Any, ...]) -> Any:
        channel, number = receipt
        last = self.sql(
            "SELECT number, reply FROM receipts WHERE channel = ?", (channel,)
        ).fetchone()
        if last is None:
            self.sql("DELETE FROM receipts WHERE expires < ?", (self.now,))
        elif last[0] == number:
            return msgpack.unpackb(last[1])
        elif last[0] > number:
            raise StoreError("a later request has overtaken this one")
        reply = getattr(self, operation)(*arguments)
        row = (channel, number, msgpack.packb(reply), self.now + RECEIPT_LIFETIME)
        self.sql("REPLACE INTO receipts VALUES (?, ?, ?, ?)", row)
        return reply


class SqliteStore(Store):
    def __init__(self, path: str) -> None:
        self._file = SqliteFile.attach(path, self)
        self._closed = False

    def call(self, operation: str, *arguments: Any, receipt: Receipt | None = None) -> Any:
        def run(connection: Any) -> Any:
            transaction = Transaction(connection, time.time(), self._file.is_kept)
            if receipt and operation in NEEDS_RECEIPT:
                return transaction.once(receipt, operation, arguments)
            return getattr(transaction, operation)(*arguments)

        try:
            return self._file.transact(run)
        finally:
            if self._closed:  # Another thread closed it, and this call opened the file again.
                self.close()

    def keep(self, queue: str, token: str, lease: float) -> None:
        self._file.keep(token)

    def drop(self, token: str) -> None:
        self._file.drop(token)

    def stop_waiting(self) -> None:
        """A file is never out of reach."""

    def close(self) -> None:
        self._closed = True
        self._file.detach(self)
