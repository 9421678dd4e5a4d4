"""The journal's entries that a build seldom needs, kept where they cost nothing until it does.

Every build reads the whole journal, so with all earlier results in it each would be slower than the
last. The archive is an index of the same checksummed lines. Losing it only makes a target rerun.
"""

import weakref
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from callq.pipeline.store.journal import Key, decode, encode

if TYPE_CHECKING:
    import sqlite3

_TABLE = """
CREATE TABLE IF NOT EXISTS entries (kind, name, branch, line, PRIMARY KEY (kind, name, branch))
"""


class Archive:
    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, key: Key) -> Any:
        lines = self._select("line FROM entries WHERE kind = ? AND name = ? AND branch = ?", *key)
        return dict(decode(lines)).get(key)

    def first_branch(self, kind: str, name: str, after: str, before: str) -> str | None:
        """The least third part of a key, strictly between `after` and `before`."""
        query = "min(branch) FROM entries WHERE kind = ? AND name = ? AND branch > ? AND branch < ?"
        return next(iter(self._select(query, kind, name, after, before)), None)

    def everything(self) -> dict[Key, Any]:
        return dict(decode(self._select("line FROM entries")))

    def add(self, entries: Mapping[Key, Any]) -> bool:
        """Returns whether the entries were stored. The caller must hold the store's lock."""
        import sqlite3

        rows = [(*key, encode(key, value)) for key, value in entries.items()]
        try:
            with closing(sqlite3.connect(self._path)) as database, database:
                database.execute(_TABLE)
                database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", rows)
        except sqlite3.OperationalError:  # As on a full disk, or a file system without locks.
            return False
        except sqlite3.DatabaseError:  # The archive is damaged. The next build starts another.
            self.delete()
            return False
        return True

    def delete(self) -> None:
        if database := vars(self).pop("_database", None):
            database.close()
        self._path.unlink(missing_ok=True)

    def _select(self, query: str, *values: str) -> list[Any]:
        if self._database is not None:
            with suppress(self._database.DatabaseError):
                return [
                    row[0] for row in self._database.execute(f"SELECT {query}", values) if row[0]
                ]
        return []

    @cached_property
    def _database(self) -> "sqlite3.Connection | None":
        if not self._path.exists():
            return None
        import sqlite3

        with suppress(sqlite3.DatabaseError):
            address = f"{self._path.absolute().as_uri()}?mode=rw"  # SQLite falls back to read-only.
            database = sqlite3.connect(address, uri=True, check_same_thread=False)
            weakref.finalize(self, database.close)
            return database
        return None
