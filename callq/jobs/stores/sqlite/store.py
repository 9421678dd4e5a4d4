"""Runs operations on a SQLite file: waits for its lock, and makes room when its disk is full."""

import sqlite3
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgpack

from callq.jobs import operations as op
from callq.jobs.errors import StoreError, StoreFull, StoreLocked
from callq.jobs.rules import RECEIPT_LIFETIME
from callq.jobs.stores.address import StoreAddress
from callq.jobs.stores.base import JobStore, Receipt
from callq.jobs.stores.notices import LONGEST_SLEEP, Watcher
from callq.jobs.stores.sqlite.file import SqliteFile
from callq.jobs.stores.sqlite.reports import ReportOperations
from callq.jobs.stores.sqlite.tables import ALL_ROWS
from callq.jobs.stores.sqlite.topics import TopicOperations

_LOCK_RETRY = 0.05
_ROWS_WHEN_FULL = 50
_BOOKKEEPING_BYTES = 1000  # A result or an error of up to this size may use the disk's reserve.


class Transaction(ReportOperations, TopicOperations):
    """Implements every operation, as a method with the operation's name."""

    def run(self, operation: op.Operation[Any], receipt: Receipt | None = None) -> Any:
        if not (receipt and operation.needs_receipt):
            return getattr(self, operation.name)(operation)
        sender, number = receipt
        last = self.sql(
            "SELECT number, reply FROM receipts WHERE channel = ?", (sender,)
        ).fetchone()
        if last is None:
            expired = "SELECT channel FROM receipts WHERE expires < ? LIMIT ?"
            self.sql(
                f"DELETE FROM receipts WHERE channel IN ({expired})", (self.now, self.max_rows)
            )
        elif last[0] == number:
            return msgpack.unpackb(last[1])
        elif last[0] > number:
            raise StoreError("a later request has overtaken this one")
        reply = self.run(operation)
        row = (sender, number, msgpack.packb(reply), self.now + RECEIPT_LIFETIME)
        self.sql("REPLACE INTO receipts VALUES (?, ?, ?, ?)", row)
        return reply

    def renew(self, request: op.Renew) -> None:
        self.renew_jobs(request.queue, request.tokens, request.age)
        self.renew_subscriptions(request.tokens)


class SqliteStore(JobStore):
    is_polled = True

    def __init__(self, address: StoreAddress) -> None:
        self._file = SqliteFile.attach(address.uri, self)
        self._patience = address.patience
        self._closed = False

    def run(
        self,
        operation: op.Operation[op.Reply],
        receipt: Receipt | None = None,
        asked_at: float | None = None,
    ) -> op.Reply:
        start = asked_at or time.monotonic()
        run_locked: Callable[[], op.Reply] = partial(self._run_locked, operation, receipt, start)
        try:
            while True:
                try:
                    return self._file.exclusively(run_locked)
                except StoreLocked:
                    if not operation.waits_for_lock or time.monotonic() - start >= self._patience:
                        raise
                time.sleep(_LOCK_RETRY)
        finally:
            if self._closed:  # Another thread closed the store, and this call reopened the file.
                self.close()

    def watch(self, watcher: Watcher) -> None:
        self._file.watchers.add(watcher)

    def unwatch(self, watcher: Watcher) -> None:
        self._file.watchers.discard(watcher)

    def notice_other_processes(self) -> None:
        if self._file.exclusively(self._file.has_changed_elsewhere):
            for queue, subject in self._file.watchers.watched():
                if subject != "jobs" or self._should_wake_consumers(queue):
                    self._file.watchers.notify(queue, subject, None)

    def keep_alive(self, queue: str, token: str, lease: float) -> None:
        self._file.keep_alive(token)

    def drop(self, token: str) -> None:
        self._file.drop(token)

    def stop_waiting(self) -> None:
        self._patience = 0

    def close(self) -> None:
        self._closed = True
        self._file.detach(self)

    def _run_locked(
        self, operation: op.Operation[Any], receipt: Receipt | None, asked_at: float
    ) -> Any:
        try:
            return self._transact(operation, receipt, asked_at, ALL_ROWS)
        except StoreFull:
            if not isinstance(operation, op.Clear | op.Requeue | op.Unstale):
                return self._transact_making_room(operation, receipt, asked_at)
        # The log has no room to change all the jobs at once, so they are changed in batches, and
        # the batches' counts are added up.
        count = sum(iter(lambda: self._transact_making_room(operation, None, asked_at), 0))
        return count + self._transact_making_room(operation, receipt, asked_at)

    def _transact_making_room(
        self, operation: op.Operation[Any], receipt: Receipt | None, asked_at: float
    ) -> Any:
        for _ in self._file.make_room(_adds_data(operation)):
            try:
                return self._transact(operation, receipt, asked_at, _ROWS_WHEN_FULL)
            except StoreFull as error:
                refusal = error
        raise refusal

    def _transact(
        self, operation: op.Operation[Any], receipt: Receipt | None, asked_at: float, max_rows: int
    ) -> Any:
        def begin(connection: sqlite3.Connection) -> tuple[Transaction, Any]:
            transaction = Transaction(connection, self._file.is_kept_alive, asked_at, max_rows)
            return transaction, transaction.run(operation, receipt)

        transaction, reply = self._file.transact(begin, _adds_data(operation))
        for queue, subject, name in transaction.notices:
            self._file.watchers.notify(queue, subject, [name])
        return reply

    def _should_wake_consumers(self, queue: str) -> bool:
        """Whether a job is waiting, or may come before idle consumers would look anyway."""

        def check(connection: sqlite3.Connection) -> bool:
            tables = Transaction(connection, self._file.is_kept_alive, time.monotonic(), ALL_ROWS)
            times = (tables.time_until(queue, state) for state in ("delayed", "held"))
            return tables.has_waiting(queue) or min(times) < LONGEST_SLEEP

        return self._file.exclusively(lambda: self._file.transact(check, adds_data=False))


def _adds_data(operation: op.Operation[Any]) -> bool:
    """Whether a full disk may refuse the operation. All others are needed to drain a queue."""
    if isinstance(operation, op.Finish):
        return len(operation.result or b"") > _BOOKKEEPING_BYTES
    if isinstance(operation, op.Fail):
        return len(operation.text) > _BOOKKEEPING_BYTES
    return isinstance(operation, (op.Add, op.Publish, op.ReportProgress))
