"""The operations on jobs and results, in SQL. redis_jobs.lua is their twin."""

import json
import math
from typing import Any

from callq.jobs import operations as rules
from callq.jobs.stores.sqlite_schema import Tables

_NIL = b"\xc0"  # None, in msgpack
_INFO = "jobs.id, state, priority, attempts, added, errors"
_ONE_JOB = "queue = ? AND id = ?"


class JobOperations(Tables):
    def create(self, queue: str) -> None:
        self.sql("INSERT OR IGNORE INTO queues (name) VALUES (?)", (queue,))
        self._expire_results()

    def queues(self) -> list[str]:
        return [name for (name,) in self.sql("SELECT name FROM queues")]

    def add(
        self,
        queue: str,
        ids: list[str],
        payloads: list[bytes],
        priority: int,
        delay: float,
        max_attempts: int | None,
        awaited: bool,
    ) -> list[str]:
        """Returns the ids that were refused as duplicates."""
        (last,) = self.sql("SELECT coalesce(max(seq), 0) FROM payloads").fetchone()
        self.sql_many("INSERT INTO payloads VALUES (NULL, ?, ?)", zip(ids, payloads, strict=True))
        state, turn = ("delayed", self.now + delay) if delay else ("waiting", -priority)
        insert = (
            "INSERT OR IGNORE INTO jobs"
            " (queue, id, seq, state, turn, priority, added, max_attempts, awaited)"
            " SELECT ?, id, seq, ?, ?, ?, ?, ?, ? FROM payloads WHERE seq > ? ORDER BY seq"
        )
        terms = (queue, state, turn, priority, self.now, max_attempts, awaited, last)
        added = self.sql(insert, terms).rowcount
        duplicates = []
        if added < len(ids):
            duplicates = self._resolve_clashes(queue, last)
            added += self.sql(insert, terms).rowcount
        self._resize(queue, added)
        return duplicates

    def take(self, queue: str, token: str, lease: float | None, max_attempts: int | None) -> Any:
        """Returns the id and payload. A repeat after a lost reply returns the same job."""
        self._catch_up(queue)
        row = self.sql(
            "SELECT id, seq FROM jobs INDEXED BY jobs_by_token WHERE token = ? AND queue = ?",
            (token if lease else None, queue),  # zaku's takes all share one token.
        ).fetchone() or self._claim(queue, token, lease, max_attempts)
        return row and [row[0], self._payload(row[1])]

    def finish(
        self, queue: str, id: str, token: str, result: bytes | None, lifetime: float
    ) -> bool:
        query = f"SELECT seq, awaited FROM jobs WHERE {_ONE_JOB} AND token = ?"
        if (row := self.sql(query, (queue, id, token)).fetchone()) is None:
            return False
        self._remove(queue, id, row[0], done=1)
        if result or row[1]:
            self._expire_results()
            stored = (queue, id, self.now + lifetime, result or _NIL)
            self.sql("INSERT INTO results VALUES (?, ?, ?, ?)", stored)
        return True

    def fail(self, queue: str, id: str, token: str, error: str, back_off: bool = True) -> bool:
        query = (
            f"SELECT priority, attempts, allowed, errors FROM jobs WHERE {_ONE_JOB} AND token = ?"
        )
        if (row := self.sql(query, (queue, id, token)).fetchone()) is None:
            return False
        priority, attempts, allowed, errors = row
        if attempts >= allowed:
            state, turn = "dead", -self.now
        elif attempts > 1 and back_off:
            pause = min(rules.FIRST_BACKOFF * 2 ** min(attempts - 2, 30), rules.LONGEST_BACKOFF)
            state, turn = "delayed", self.now + pause
        else:
            state, turn = "waiting", -priority
        errors = json.dumps([*json.loads(errors), error][-rules.ERRORS_KEPT :])
        update = f"UPDATE jobs SET state = ?, turn = ?, errors = ?, token = NULL WHERE {_ONE_JOB}"
        self.sql(update, (state, turn, errors, queue, id))
        return True

    def release(self, queue: str, token: str) -> bool:
        update = (
            "UPDATE jobs INDEXED BY jobs_by_token SET state = 'waiting', turn = -priority,"
            " attempts = attempts - 1, token = NULL WHERE token = ? AND queue = ? AND lease"
        )
        return self.sql(update, (token, queue)).rowcount > 0

    def renew_jobs(self, queue: str, tokens: list[str]) -> None:
        self.sql_many(
            "UPDATE jobs INDEXED BY jobs_by_token SET turn = ? + lease"
            " WHERE token = ? AND queue = ? AND lease",
            [(self.now, token, queue) for token in tokens],
        )

    def grant_leases(self) -> None:
        self.sql("UPDATE jobs SET turn = ? + lease WHERE token IS NOT NULL AND lease", (self.now,))

    def unstale(self, queue: str, age: float) -> int:
        stale = self.sql(
            "SELECT id FROM jobs INDEXED BY jobs_by_token WHERE token = ? AND queue = ?"
            " AND taken <= ?",
            (rules.NO_TOKEN, queue, self.now - age if age else math.inf),
        ).fetchall()
        for (id,) in stale:
            self.fail(queue, id, rules.NO_TOKEN, rules.UNSTALED, back_off=False)
        return len(stale)

    def requeue(self, queue: str, id: str | None) -> int:
        self._catch_up(queue)
        change = "SET state = 'waiting', turn = -priority, attempts = 0 WHERE state = 'dead' AND"
        if id is None:
            update = f"UPDATE jobs INDEXED BY jobs_in_line {change} queue = ?"
            return self.sql(update, (queue,)).rowcount
        return self.sql(f"UPDATE jobs {change} {_ONE_JOB}", (queue, id)).rowcount

    def discard(self, queue: str, id: str, only_untried: bool) -> bool:
        query = (
            f"SELECT seq FROM jobs WHERE {_ONE_JOB} AND state != 'held' AND NOT (? AND attempts)"
        )
        if row := self.sql(query, (queue, id, only_untried)).fetchone():
            self._remove(queue, id, row[0])
        return row is not None

    def clear(self, queue: str) -> int:
        ours = "FROM jobs WHERE queue = ?1"
        self.sql(f"DELETE FROM payloads WHERE seq IN (SELECT seq {ours})", (queue,))
        self.sql("UPDATE queues SET size = 0 WHERE name = ?", (queue,))
        return self.sql(f"DELETE {ours}", (queue,)).rowcount

    def stats(self, queue: str) -> Any:
        """Returns the fields of Stats, or None for a queue that nobody made."""
        self._catch_up(queue)
        row = self.sql("SELECT size, done FROM queues WHERE name = ?", (queue,)).fetchone()
        if row is None:
            return None
        query = "SELECT count(*) FROM jobs WHERE queue = ? AND state = ?"
        others = [self.sql(query, (queue, s)).fetchone()[0] for s in ("delayed", "held", "dead")]
        return [row[0] - sum(others), *others, row[1], self._oldest_wait(queue)]

    def jobs(self, queue: str, state: str, limit: int) -> list[Any]:
        self._catch_up(queue)
        query = f"SELECT {_INFO} FROM jobs WHERE queue = ? AND state = ? ORDER BY turn, seq LIMIT ?"
        return [[*row[:-1], json.loads(row[-1])] for row in self.sql(query, (queue, state, limit))]

    def inspect(self, queue: str, id: str) -> Any:
        self._catch_up(queue)
        row = self.sql(f"SELECT {_INFO}, seq FROM jobs WHERE {_ONE_JOB}", (queue, id)).fetchone()
        return row and [*row[:-2], json.loads(row[-2]), self._payload(row[-1])]

    def outcomes(self, queue: str, ids: list[str]) -> list[Any]:
        """Returns the id, the kind of end and its content, for those jobs that have ended."""
        self._catch_up(queue)
        ended = self.sql(
            "SELECT value, errors FROM json_each(?) LEFT JOIN jobs ON queue = ? AND jobs.id = value"
            " WHERE state IS NULL OR state = 'dead'",
            (json.dumps(ids), queue),
        ).fetchall()
        outcomes, size = [], 0
        for id, errors in ended:
            kind, content = ("dead", json.loads(errors)[-1]) if errors else self._result(queue, id)
            outcomes.append([id, kind, content])
            if (size := size + len(content)) > rules.BATCH_BYTES:
                break
        return outcomes

    def forget(self, queue: str, ids: list[str]) -> None:
        self.sql_many(f"DELETE FROM results WHERE {_ONE_JOB}", [(queue, id) for id in ids])

    def _catch_up(self, queue: str) -> None:
        """Apply the passing of time: no process is there to do it in the background."""
        due = "queue = ?1 AND state = '{}' AND turn <= ?2"
        delayed, held, terms = due.format("delayed"), due.format("held"), (queue, self.now)
        query = f"SELECT 1 FROM jobs WHERE {delayed} UNION ALL SELECT 1 FROM jobs WHERE {held}"
        if self.sql(f"{query} LIMIT 1", terms).fetchone() is None:
            return
        in_line = "jobs INDEXED BY jobs_in_line"
        self.sql(f"UPDATE {in_line} SET state = 'waiting', turn = -priority WHERE {delayed}", terms)
        for id, token in self.sql(
            f"SELECT id, token FROM {in_line} WHERE {held}", terms
        ).fetchall():
            if self.is_kept(token):
                self.renew_jobs(queue, [token])
            else:  # Waiting out the lease was its back-off.
                self.fail(queue, id, token, rules.LAPSED, back_off=False)

    def _claim(self, queue: str, token: str, lease: float | None, max_attempts: int | None) -> Any:
        row = self.sql(
            "SELECT id, seq FROM jobs WHERE queue = ? AND state = 'waiting'"
            " ORDER BY turn, seq LIMIT 1",
            (queue,),
        ).fetchone()
        if row:
            ends = self.now + (lease or math.inf)
            self.sql(
                "UPDATE jobs SET state = 'held', turn = ?, token = ?, lease = ?, taken = ?,"
                " attempts = attempts + 1, allowed = coalesce(?, max_attempts, ?)"
                f" WHERE {_ONE_JOB}",
                (ends, token, lease, self.now, max_attempts, rules.DEFAULT_ATTEMPTS, queue, row[0]),
            )
        return row

    def _resolve_clashes(self, queue: str, last: int) -> list[str]:
        """Of new payloads whose id was in use, drop the duplicates; dead jobs make way."""
        clashes = self.sql(
            "SELECT new.seq, new.id FROM payloads AS new CROSS JOIN jobs"
            " ON queue = ? AND jobs.id = new.id WHERE new.seq > ? AND jobs.seq != new.seq",
            (queue, last),
        ).fetchall()
        duplicates, dead = [], f"SELECT seq FROM jobs WHERE {_ONE_JOB} AND state = 'dead'"
        for seq, id in clashes:
            if row := self.sql(dead, (queue, id)).fetchone():
                self._remove(queue, id, row[0])
            else:
                self.sql("DELETE FROM payloads WHERE seq = ?", (seq,))
                duplicates.append(id)
        return duplicates

    def _remove(self, queue: str, id: str, seq: int, done: int = 0) -> None:
        self.sql(f"DELETE FROM jobs WHERE {_ONE_JOB}", (queue, id))
        self.sql("DELETE FROM payloads WHERE seq = ?", (seq,))
        # An earlier job with this key may have left a result, which is not this job's.
        self.sql(f"DELETE FROM results WHERE {_ONE_JOB}", (queue, id))
        self._resize(queue, -1, done)

    def _resize(self, queue: str, change: int, done: int = 0) -> None:
        self.sql(
            "INSERT INTO queues VALUES (?1, ?2, ?3)"
            " ON CONFLICT (name) DO UPDATE SET size = size + ?2, done = done + ?3",
            (queue, change, done),
        )

    def _payload(self, seq: int) -> Any:
        return self.sql("SELECT data FROM payloads WHERE seq = ?", (seq,)).fetchone()[0]

    def _result(self, queue: str, id: str) -> tuple[str, Any]:
        query = f"SELECT data FROM results WHERE {_ONE_JOB} AND expires > ?"
        row = self.sql(query, (queue, id, self.now)).fetchone()
        return ("done", row[0]) if row else ("gone", "")

    def _expire_results(self) -> None:
        self.sql("DELETE FROM results WHERE expires < ?", (self.now,))

    def _oldest_wait(self, queue: str) -> float:
        """The oldest job is the first of some priority, so only those are read."""
        oldest, turn = self.now, -math.inf
        while row := self.sql(
            "SELECT added, turn FROM jobs WHERE queue = ? AND state = 'waiting' AND turn > ?"
            " ORDER BY turn, seq LIMIT 1",
            (queue, turn),
        ).fetchone():
            oldest, turn = min(oldest, row[0]), row[1]
        return self.now - oldest
