"""The operations that change jobs, in SQL. redis/jobs.lua is their twin.

A job's `turn` is its sort key within its state. schema.py says what it holds in each state.
"""

import json
import math
from typing import Any, Literal

from callq.jobs import operations as op
from callq.jobs import rules
from callq.jobs.stores.sqlite.tables import LARGE, Tables

ONE_JOB = "queue = ? AND id = ?"
_NIL = b"\xc0"  # None, in msgpack
_ENDING = "stamp, progress, errors"  # The columns that an outcome keeps from its job.
_BY_TOKEN = "jobs INDEXED BY jobs_by_token"
_IN_LINE = "jobs INDEXED BY jobs_in_line"
_WAITING = f"SELECT 1 FROM {_IN_LINE} WHERE queue = ? AND state = 'waiting' LIMIT 1"
_DELAY_OVER, _LEASE_OVER = "state = 'delayed' AND turn <= ?", "state = 'held' AND turn <= ?"
_ANY_DUE = (
    f"SELECT 1 FROM jobs WHERE queue = ? AND {_DELAY_OVER}"
    f" UNION ALL SELECT 1 FROM jobs WHERE queue = ? AND {_LEASE_OVER} LIMIT 1"
)


class JobOperations(Tables):
    def create(self, request: op.Create) -> None:
        self.sql("INSERT OR IGNORE INTO queues (name) VALUES (?)", (request.queue,))
        self._expire_results()

    def add(self, request: op.Add) -> list[str]:
        queue, priority = request.queue, request.priority
        query = f"SELECT coalesce(max(seq), 0), EXISTS ({_WAITING}) FROM payloads"
        last, has_waiting = self.sql(query, (queue,)).fetchone()
        if not has_waiting:  # Consumers sleep only while no job is waiting.
            self.announce(queue, "jobs")
        self._insert_payloads(request.ids, request.payloads)
        place = ("delayed", self.now + request.delay) if request.delay else ("waiting", -priority)
        insert = (
            "INSERT OR IGNORE INTO jobs"
            " (queue, id, seq, state, turn, priority, added, max_attempts, awaited, stamp)"
            " SELECT ?, id, seq, ?, ?, ?, ?, ?, ?, ? FROM payloads WHERE seq > ? ORDER BY seq"
        )
        options = request.max_attempts, request.awaited, request.stamp
        parameters = (queue, *place, priority, self.now, *options, last)
        added = self.sql(insert, parameters).rowcount
        duplicates = []
        if added < len(request.ids):
            duplicates = self._resolve_clashes(queue, last)
            added += self.sql(insert, parameters).rowcount
        self._resize(queue, added)
        return duplicates

    def take(self, request: op.Take) -> op.Taken | op.NoJob:
        queue = request.queue
        self.catch_up(queue)
        row = self.sql(
            f"SELECT id, seq FROM {_BY_TOKEN} WHERE token = ? AND queue = ?",
            (request.token if request.lease else None, queue),  # zaku's takes all share one token.
        ).fetchone() or self._claim(request)
        if row is None:
            return op.NoJob(self.time_until(queue, "delayed"), self.time_until(queue, "held"))
        return op.Taken(row[0], self.payload(row[1]))

    def finish(self, request: op.Finish) -> bool:
        queue, id = request.queue, request.id
        query = f"SELECT seq, awaited, {_ENDING} FROM jobs WHERE {ONE_JOB} AND token = ?"
        if (row := self.sql(query, (queue, id, request.token)).fetchone()) is None:
            return False
        seq, awaited, *ending = row
        self._remove(queue, id, seq, done=1)
        if request.result or awaited:
            self._store_result(queue, id, request.lifetime, request.result or _NIL, ending)
        return True

    def fail(self, request: op.Fail, back_off: bool = True) -> bool:
        queue, id = request.queue, request.id
        query = (
            "SELECT priority, attempts, allowed, errors, stopping"
            f" FROM jobs WHERE {ONE_JOB} AND token = ?"
        )
        if (row := self.sql(query, (queue, id, request.token)).fetchone()) is None:
            return False
        priority, attempts, allowed, errors, stopping = row
        if stopping:
            self._stop(queue, id, "interrupted")
            return True
        if attempts >= allowed or request.final:
            state, turn = "dead", -self.now
        elif attempts > 1 and back_off:
            pause = min(rules.FIRST_BACKOFF * 2 ** min(attempts - 2, 30), rules.LONGEST_BACKOFF)
            state, turn = "delayed", self.now + pause
        else:
            state, turn = "waiting", -priority
        error = [request.text, request.type, request.message, self.now]
        errors = json.dumps([*json.loads(errors), error][-rules.ERRORS_KEPT :])
        update = f"UPDATE jobs SET state = ?, turn = ?, errors = ?, token = NULL WHERE {ONE_JOB}"
        self.sql(update, (state, turn, errors, queue, id))
        if state == "dead":
            self.announce(queue, "outcomes", id)
        else:
            self.announce(queue, "jobs")
        return True

    def release(self, request: op.Release) -> bool:
        queue = request.queue
        query = f"SELECT id, stopping FROM {_BY_TOKEN} WHERE token = ? AND queue = ? AND lease"
        if (row := self.sql(query, (request.token, queue)).fetchone()) is None:
            return False
        id, stopping = row
        if stopping:
            self._stop(queue, id, "interrupted")
            return True
        self.sql(
            "UPDATE jobs SET state = 'waiting', turn = -priority, attempts = attempts - 1,"
            f" token = NULL WHERE {ONE_JOB}",
            (queue, id),
        )
        self.announce(queue, "jobs")
        return True

    def renew_jobs(self, queue: str, tokens: list[str], age: float = 0) -> None:
        self.sql_many(
            f"UPDATE {_BY_TOKEN} SET turn = max(turn, ? + lease)"
            " WHERE token = ? AND queue = ? AND lease",
            [(self.lease_clock - age, token, queue) for token in tokens],
        )

    def extend_leases(self, request: op.ExtendLeases) -> None:
        self.sql(
            f"UPDATE {_BY_TOKEN} SET turn = iif(?1 < lease, min(turn + ?1, ?2 + lease), ?2 + lease)"
            " WHERE token IS NOT NULL AND lease",
            (request.outage, self.lease_clock),
        )

    def report_progress(self, request: op.ReportProgress) -> None:
        queue = request.queue
        query = f"SELECT id FROM {_BY_TOKEN} WHERE token = ? AND queue = ? AND lease"
        if id := self.value(query, request.token, queue):
            self.sql(f"UPDATE jobs SET progress = ? WHERE {ONE_JOB}", (request.payload, queue, id))
            self.announce(queue, "outcomes", id)

    def cancel(self, request: op.Cancel) -> Literal["cancelled", "stopping"] | None:
        queue, id = request.queue, request.id
        self.catch_up(queue)
        query = (
            f"SELECT state FROM jobs WHERE {ONE_JOB}"
            " AND NOT (? AND attempts) AND stamp = coalesce(?, stamp)"
        )
        state = self.value(query, queue, id, request.only_untried, request.stamp)
        if state in (None, "dead"):
            return None
        if state != "held":
            self._stop(queue, id, "cancelled")
            return "cancelled"
        self.sql(f"UPDATE jobs SET stopping = 1 WHERE {ONE_JOB}", (queue, id))
        self.announce(queue, "stops", id)
        self.announce(queue, "outcomes", id)
        return "stopping"

    def unstale(self, request: op.Unstale) -> int:
        taken_by = self.now - request.age if request.age else math.inf
        stale = self.sql(
            f"SELECT id FROM {_BY_TOKEN} WHERE token = ? AND queue = ? AND taken <= ? LIMIT ?",
            (rules.NO_TOKEN, request.queue, taken_by, self.max_rows),
        ).fetchall()
        for (id,) in stale:
            self.fail(op.Fail(request.queue, id, rules.NO_TOKEN, rules.UNSTALED), back_off=False)
        return len(stale)

    def requeue(self, request: op.Requeue) -> int:
        queue = request.queue
        self.catch_up(queue)
        self.announce(queue, "jobs")
        update = "UPDATE jobs SET state = 'waiting', turn = -priority, attempts = 0 WHERE"
        if request.dead_id is None:
            return self._change_some(update, queue, "state = 'dead'")
        return self.sql(f"{update} {ONE_JOB} AND state = 'dead'", (queue, request.dead_id)).rowcount

    def discard(self, request: op.Discard) -> bool:
        query = f"SELECT seq FROM jobs WHERE {ONE_JOB} AND state != 'held' AND NOT (? AND attempts)"
        if seq := self.value(query, request.queue, request.id, request.only_untried):
            self._remove(request.queue, request.id, seq)
        return seq is not None

    def clear(self, request: op.Clear) -> int:
        queue = request.queue
        first = "FROM jobs WHERE queue = ?1 ORDER BY id LIMIT ?2"
        parameters = queue, self.max_rows
        self.sql(f"DELETE FROM payloads WHERE seq IN (SELECT seq {first})", parameters)
        chosen = f"WHERE queue = ?1 AND id IN (SELECT id {first})"
        # Earlier jobs with these keys may have left results.
        self.sql(f"DELETE FROM results {chosen}", parameters)
        if removed := self.sql(f"DELETE FROM jobs {chosen}", parameters).rowcount:
            self._resize(queue, -removed)
            self.announce(queue, "outcomes")
        return removed

    def forget(self, request: op.Forget) -> None:
        keys = [(request.queue, *job) for job in zip(request.ids, request.stamps, strict=True)]
        stamp = "coalesce((SELECT stamp FROM endings WHERE queue = ?1 AND id = ?2), 0)"
        self.sql_many(f"DELETE FROM results WHERE queue = ?1 AND id = ?2 AND {stamp} = ?3", keys)

    def catch_up(self, queue: str) -> None:
        """End the delays and leases that are due. No process does that in the background."""
        if not self.value(_ANY_DUE, queue, self.now, queue, self.asked_at):
            return
        update = "UPDATE jobs SET state = 'waiting', turn = -priority WHERE"
        if self._change_some(update, queue, _DELAY_OVER, self.now):
            self.announce(queue, "jobs")
        for id, token in self.sql(
            f"SELECT id, token FROM {_IN_LINE} WHERE queue = ? AND {_LEASE_OVER} LIMIT ?",
            (queue, self.asked_at, self.max_rows),
        ).fetchall():
            if self.is_kept_alive(token):
                self.renew_jobs(queue, [token])
            else:  # Waiting out the lease was its back-off.
                self.fail(op.Fail(queue, id, token, rules.LAPSED), back_off=False)

    def has_waiting(self, queue: str) -> bool:
        return bool(self.value(_WAITING, queue))

    def time_until(self, queue: str, state: Literal["delayed", "held"]) -> float:
        """The seconds until the first delay, or the first lease, ends."""
        first = self.value("SELECT min(turn) FROM jobs WHERE queue = ? AND state = ?", queue, state)
        now = self.now if state == "delayed" else self.lease_clock
        return rules.FOREVER if first is None else min(float(first - now), rules.FOREVER)

    def payload(self, seq: int) -> Any:
        return self.value("SELECT data FROM payloads WHERE seq = ?", seq)

    def _change_some(self, change: str, queue: str, condition: str, *parameters: object) -> int:
        chosen = f"SELECT id FROM {_IN_LINE} WHERE queue = ? AND {condition} LIMIT ?"
        statement = f"{change} queue = ? AND id IN ({chosen})"
        return self.sql(statement, (queue, queue, *parameters, self.max_rows)).rowcount

    def _claim(self, request: op.Take) -> Any:
        row = self.sql(
            "SELECT id, seq, attempts + 1, max_attempts FROM jobs"
            " WHERE queue = ? AND state = 'waiting' ORDER BY turn, seq LIMIT 1",
            (request.queue,),
        ).fetchone()
        if row is None:
            return None
        id, _, attempts, allowed = row
        allowed = request.max_attempts or allowed or rules.DEFAULT_ATTEMPTS
        ends = self.lease_clock + (request.lease or math.inf)
        self.sql(
            "UPDATE jobs SET state = 'held', turn = ?, token = ?, lease = ?, taken = ?,"
            f" attempts = ?, allowed = ?, progress = NULL WHERE {ONE_JOB}",
            (ends, request.token, request.lease, self.now, attempts, allowed, request.queue, id),
        )
        if attempts >= allowed:
            self.announce(request.queue, "outcomes", id)
        return row

    def _insert_payloads(self, ids: list[str], payloads: list[bytes]) -> None:
        rows = zip(ids, payloads, strict=True)
        if max(map(len, payloads), default=0) <= LARGE:
            self.sql_many("INSERT INTO payloads VALUES (NULL, ?, ?)", rows)
        else:
            for id, payload in rows:
                self.insert("payloads", payload, id=id)

    def _resolve_clashes(self, queue: str, last: int) -> list[str]:
        """Drop the new payloads whose ids are in use, and return those ids. Dead jobs make way."""
        clashes = self.sql(
            "SELECT new.seq, new.id FROM payloads AS new CROSS JOIN jobs"
            " ON queue = ? AND jobs.id = new.id WHERE new.seq > ? AND jobs.seq != new.seq",
            (queue, last),
        ).fetchall()
        duplicates, find_dead = [], f"SELECT seq FROM jobs WHERE {ONE_JOB} AND state = 'dead'"
        for seq, id in clashes:
            if dead := self.value(find_dead, queue, id):
                self._remove(queue, id, dead)
            else:
                self.sql("DELETE FROM payloads WHERE seq = ?", (seq,))
                duplicates.append(id)
        return duplicates

    def _stop(self, queue: str, id: str, how: Literal["cancelled", "interrupted"]) -> None:
        query = f"SELECT seq, {_ENDING} FROM jobs WHERE {ONE_JOB}"
        seq, *ending = self.sql(query, (queue, id)).fetchone()
        self._remove(queue, id, seq)
        self._store_result(queue, id, rules.RESULT_LIFETIME, b"", ending, stopped=how)

    def _remove(self, queue: str, id: str, seq: int, done: int = 0) -> None:
        self.sql(f"DELETE FROM jobs WHERE {ONE_JOB}", (queue, id))
        self.sql("DELETE FROM payloads WHERE seq = ?", (seq,))
        # An earlier job with this key may have left a result, which is not this job's.
        self.sql(f"DELETE FROM results WHERE {ONE_JOB}", (queue, id))
        self._resize(queue, -1, done)
        self.announce(queue, "outcomes", id)

    def _resize(self, queue: str, change: int, done: int = 0) -> None:
        self.sql(
            "INSERT INTO queues VALUES (?1, ?2, ?3)"
            " ON CONFLICT (name) DO UPDATE SET size = size + ?2, done = done + ?3",
            (queue, change, done),
        )

    def _store_result(
        self, queue: str, id: str, lifetime: float, data: bytes, ending: Any, **columns: object
    ) -> None:
        self._expire_results()
        stamp, progress, errors = ending
        columns |= {"expires": self.now + lifetime, "progress": progress}
        self.insert("results", data, queue=queue, id=id, **columns)
        self.sql("INSERT INTO endings VALUES (?, ?, ?, ?)", (queue, id, stamp, errors))

    def _expire_results(self) -> None:
        expired = "SELECT rowid FROM results WHERE expires < ? LIMIT ?"
        self.sql(f"DELETE FROM results WHERE rowid IN ({expired})", (self.now, self.max_rows))
