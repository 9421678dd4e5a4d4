"""The layout of a SQLite store, and how a file is opened and upgraded.

Leases end at a time on the monotonic clock, which all the processes of a machine share and which
nobody can set. Every other time is on the wall clock, since it must outlast a reboot.
"""

import sqlite3
import time

from callq.jobs.errors import StoreError
from callq.jobs.rules import FORMAT, OLDEST_FORMAT, SUBSCRIPTION_LEASE
from callq.jobs.stores.base import unknown_format
from callq.jobs.stores.sqlite.locks import STALL

_APPLICATION_ID = int.from_bytes(b"calq")

_TOPIC_TABLES = """
CREATE TABLE subscriptions (
    token TEXT UNIQUE,  -- NULL while it gathers rpc replies for a caller who is yet to subscribe
    queue TEXT NOT NULL,
    topic TEXT NOT NULL,
    expires REAL NOT NULL,
    first INTEGER NOT NULL,  -- the number of its first message
    unread INTEGER NOT NULL  -- and of the first that it has not acknowledged
);
CREATE INDEX subscriptions_by_topic ON subscriptions (queue, topic, unread);
CREATE INDEX subscriptions_by_expiry ON subscriptions (expires);
CREATE TABLE messages (
    queue TEXT, topic TEXT, number INTEGER, data BLOB, PRIMARY KEY (queue, topic, number)
);
"""

# What a result keeps from its job. As columns after `data`, these would make SQLite copy a large
# result.
_ENDINGS_TABLE = """
CREATE TABLE endings (
    queue TEXT, id TEXT, stamp INTEGER NOT NULL, errors TEXT NOT NULL, PRIMARY KEY (queue, id)
) WITHOUT ROWID;
CREATE TRIGGER delete_ending AFTER DELETE ON results BEGIN
    DELETE FROM endings WHERE queue = old.queue AND id = old.id;
END;
"""

_TABLES = f"""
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
    progress BLOB,
    stopping INTEGER,  -- set once its holder is asked to stop
    stamp INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (queue, id)
) WITHOUT ROWID;
CREATE INDEX jobs_in_line ON jobs (queue, state, turn, seq);
CREATE INDEX jobs_by_token ON jobs (token) WHERE token IS NOT NULL;

CREATE TABLE results (
    queue TEXT,
    id TEXT,
    expires REAL,
    data BLOB,
    progress BLOB,
    stopped TEXT,  -- 'cancelled' or 'interrupted', in place of data
    PRIMARY KEY (queue, id)
);
CREATE INDEX results_by_expiry ON results (expires);

{_ENDINGS_TABLE}
{_TOPIC_TABLES}
CREATE TABLE receipts (channel TEXT PRIMARY KEY, number, reply, expires) WITHOUT ROWID;

PRAGMA application_id = {_APPLICATION_ID};
"""

# Subscriptions are not carried over: they end with the programs that made them.
_FROM_FORMAT_1 = f"""
ALTER TABLE jobs ADD COLUMN progress BLOB;
ALTER TABLE jobs ADD COLUMN stopping INTEGER;
ALTER TABLE results ADD COLUMN progress BLOB;
ALTER TABLE results ADD COLUMN stopped TEXT;
UPDATE jobs SET turn = turn + {{wall_to_monotonic}} WHERE token IS NOT NULL AND lease;
DROP TABLE subscriptions;
DROP TABLE messages;
{_TOPIC_TABLES}
"""

_FROM_FORMAT_2 = f"""
ALTER TABLE jobs ADD COLUMN stamp INTEGER NOT NULL DEFAULT 0;
{_ENDINGS_TABLE}
"""


def connect(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=STALL, isolation_level=None, check_same_thread=False)
    try:
        found = _format(connection, path)
        if found is None:
            # A commit logs each page that it touches in full, and most jobs are small.
            connection.execute("PRAGMA page_size = 2048")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")  # On macOS, fsync stops at the disk's cache.
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA journal_size_limit = 4000000")
        # Debian's default would write a finished payload a second time, as zeros.
        connection.execute("PRAGMA secure_delete = FAST")
        connection.execute("PRAGMA temp_store = MEMORY")  # The full disk may hold /tmp too.
        if found != FORMAT:
            script = _TABLES if found is None else _upgrade_from(found)
            connection.executescript(
                f"BEGIN IMMEDIATE; {script} PRAGMA user_version = {FORMAT}; COMMIT;"
            )
        _end_leases_of_earlier_boot(connection)
    except BaseException:
        connection.close()
        raise
    return connection


def _upgrade_from(version: int) -> str:
    steps = "".join([_FROM_FORMAT_1, _FROM_FORMAT_2][version - 1 :])
    return steps.format(wall_to_monotonic=time.monotonic() - time.time())


def _format(connection: sqlite3.Connection, path: str) -> int | None:
    """None for an empty file. Refuses a file that is not ours to change."""
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, tables) == (0, 0, 0):
        return None
    if application != _APPLICATION_ID:
        raise StoreError(f"{path} is another program's database; nothing was changed")
    if not OLDEST_FORMAT <= version <= FORMAT:
        raise unknown_format(path, version)
    return int(version)


def _end_leases_of_earlier_boot(connection: sqlite3.Connection) -> None:
    """The monotonic clock restarts at boot, so leases from before it end too far ahead."""
    now = time.monotonic()
    connection.execute(
        "UPDATE jobs INDEXED BY jobs_by_token SET turn = 0"
        " WHERE token IS NOT NULL AND turn > ? + lease",
        (now,),
    )
    connection.execute(
        "UPDATE subscriptions SET expires = 0 WHERE expires > ?", (now + SUBSCRIPTION_LEASE,)
    )
