"""The base of the SQLite operations: one transaction's connection, clocks and notices."""

import sqlite3
import time
from collections.abc import Callable
from typing import Any

from callq.jobs.stores.notices import Subject

ALL_ROWS = -1
LARGE = 1 << 20


class Tables:
    """The tables during one transaction.

    `now` is on the wall clock; `lease_clock` and `asked_at` are on the monotonic clock. A step that
    may change any number of rows changes at most `max_rows`, so that it fits on a full disk.
    """

    def __init__(
        self,
        connection: sqlite3.Connection,
        is_kept_alive: Callable[[str], bool],
        asked_at: float,
        max_rows: int,
    ) -> None:
        self._connection = connection
        self.sql = connection.execute
        self.sql_many = connection.executemany
        self.is_kept_alive = is_kept_alive
        self.now = time.time()
        self.lease_clock = time.monotonic()
        self.asked_at = asked_at
        self.max_rows = max_rows
        self.notices: list[tuple[str, Subject, str]] = []  # Sent after the commit.

    def announce(self, queue: str, subject: Subject, name: str = "") -> None:
        self.notices.append((queue, subject, name))

    def value(self, query: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        row = self.sql(query, parameters).fetchone()
        return row and row[0]

    def insert(self, table: str, data: bytes, **columns: object) -> None:
        """Insert a row with `data`.

        Large data is written as a blob: binding would copy it twice.
        """
        is_large = len(data) > LARGE
        cursor = self.sql(
            f"INSERT INTO {table} ({', '.join(columns)}, data)"
            f" VALUES ({'?, ' * len(columns)}{'zeroblob(?)' if is_large else '?'})",
            (*columns.values(), len(data) if is_large else data),
        )
        if is_large and cursor.lastrowid:
            with self._connection.blobopen(table, "data", cursor.lastrowid) as blob:
                blob.write(data)
