"""The layout of a SQLite store."""

import sqlite3
from collections.abc import Callable

from callq.jobs.errors import StoreError
from callq.jobs.operations import FORMAT
from callq.jobs.stores.base import unknown_format

_APPLICATION_ID = int.from_bytes(b"calq")

_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE queues (
    name TEXT PRIMARY KEY,
    size INTEGER NOT NULL DEFAULT 0,  -- jobs in all states, so that no count reads a long line
    done INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- Apart from the jobs, since SQLite rewrites a whole row to change any part of it.
CREATE TABLE payloads (seq INTEGER PRIMARY KEY, id TEXT NOT NULL, data BLOB NOT NULL);

CREATE TABLE jobs (
    queue TEXT NOT NULL,
    id TEXT NOT NULL,
    seq INTEGER NOT NULL,
    state TEXT NOT NULL,
    turn REAL NOT NULL,  -- waiting: -priority; delayed: due at; held: lease's end; dead: -died at
    priority INTEGER NOT NULL,
    added REAL NOT NULL,
    max_attempts INTEGER,
    awaited INTEGER NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    errors TEXT NOT NULL DEFAULT '[]',
    token TEXT,  -- this column and the next three describe the latest take
    lease REAL,
    taken REAL,
    allowed INTEGER,
    PRIMARY KEY (queue, id)
) WITHOUT ROWID;
CREATE INDEX jobs_in_line ON jobs (queue, state, turn, seq);
CREATE INDEX jobs_by_token ON jobs (token) WHERE token IS NOT NULL;

CREATE TABLE results (queue TEXT, id TEXT, expires REAL, data BLOB, PRIMARY KEY (queue, id));
CREATE INDEX results_by_expiry ON results (expires);

CREATE TABLE subscriptions (
    number INTEGER PRIMARY KEY,
    token TEXT UNIQUE,  -- NULL while it gathers rpc replies for a caller who is yet to subscribe
    queue TEXT NOT NULL,
    topic TEXT NOT NULL,
    expires REAL NOT NULL,
    sent INTEGER NOT NULL DEFAULT 0,
    received INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX subscriptions_by_topic ON subscriptions (queue, topic);
CREATE INDEX subscriptions_by_expiry ON subscriptions (expires);
CREATE TABLE messages (subscription INTEGER, number INTEGER, data BLOB);
CREATE INDEX messages_in_order ON messages (subscription, number);

CREATE TABLE receipts (channel TEXT PRIMARY KEY, number, reply, expires) WITHOUT ROWID;

PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Tables:
    """The tables during one transaction."""

    def __init__(
        self, connection: sqlite3.Connection, now: float, is_kept: Callable[[str], bool]
    ) -> None:
        self.sql = connection.execute
        self.sql_many = connection.executemany
        self.now = now
        self.is_kept = is_kept


def connect(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
    try:
        is_new = _check_format(connection, path)
        if is_new:  # A commit logs each page that it touches in full, and most jobs are small.
            connection.execute("PRAGMA page_size = 2048")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA journal_size_limit = 16000000")
        # Debian's default would write a finished payload a second time, as zeros.
        connection.execute("PRAGMA secure_delete = FAST")
        if is_new:
            connection.executescript(_TABLES)
    except BaseException:
        connection.close()
        raise
    return connection


def _check_format(connection: sqlite3.Connection, path: str) -> bool:
    """Refuse a file that is not ours to change, and return whether it is empty."""
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, tables) == (0, 0, 0):
        return True
    if application != _APPLICATION_ID:
        raise StoreError(f"{path} is another program's database; nothing was changed")
    if version != FORMAT:
        raise unknown_format(path, version)
    return False
