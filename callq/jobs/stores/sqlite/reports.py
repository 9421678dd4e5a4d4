"""The operations that read jobs and their outcomes, in SQL. redis/reports.lua is their twin."""

import json
import math
from typing import Any

from callq.jobs import operations as op
from callq.jobs.records import Stats
from callq.jobs.rules import BATCH_BYTES
from callq.jobs.stores.sqlite.jobs import ONE_JOB, JobOperations

_STORED_JOB = "SELECT id, state, priority, attempts, added, errors, seq FROM jobs"


class ReportOperations(JobOperations):
    def list_queues(self, request: op.ListQueues) -> list[str]:
        return [name for (name,) in self.sql("SELECT name FROM queues")]

    def get_stats(self, request: op.GetStats) -> Stats | None:
        queue = request.queue
        self.catch_up(queue)
        row = self.sql("SELECT size, done FROM queues WHERE name = ?", (queue,)).fetchone()
        if row is None:
            return None
        size, done = row
        count = "SELECT count(*) FROM jobs WHERE queue = ? AND state = ?"
        delayed, held, dead = (self.value(count, queue, s) for s in ("delayed", "held", "dead"))
        waiting = size - delayed - held - dead
        return Stats(waiting, delayed, held, dead, done, self._oldest_wait(queue))

    def list_jobs(self, request: op.ListJobs) -> list[op.StoredJob]:
        self.catch_up(request.queue)
        rows = self.sql(
            f"{_STORED_JOB} WHERE queue = ? AND state = ? ORDER BY turn, seq LIMIT ? OFFSET ?",
            (request.queue, request.state, request.limit, request.skip),
        )
        return [self._stored_job(row, with_payload=False) for row in rows]

    def inspect(self, request: op.Inspect) -> op.StoredJob | None:
        self.catch_up(request.queue)
        row = self.sql(f"{_STORED_JOB} WHERE {ONE_JOB}", (request.queue, request.id)).fetchone()
        return self._stored_job(row, request.with_payload) if row else None

    def asked_to_stop(self, request: op.AskedToStop) -> list[str]:
        query = "SELECT stopping FROM jobs INDEXED BY jobs_by_token WHERE token = ? AND queue = ?"
        return [token for token in request.tokens if self.value(query, token, request.queue)]

    def get_status(self, request: op.GetStatus) -> op.JobOutcome:
        self.catch_up(request.queue)
        return self._outcome(request.queue, request.id)

    def get_outcomes(self, request: op.GetOutcomes) -> op.OutcomePage:
        queue = request.queue
        self.catch_up(queue)
        rows = self.sql(
            "SELECT key, stamp, state = 'dead' OR progress IS NOT NULL"
            " FROM json_each(?) LEFT JOIN jobs ON queue = ? AND jobs.id = value",
            (json.dumps(request.ids), queue),
        ).fetchall()
        outcomes, size, ids_read = [], 0, len(request.ids)
        for index, stamp_found, has_update in rows:
            id, stamp = request.ids[index], request.stamps[index]
            if stamp_found == stamp and not has_update:
                continue
            outcome = self._outcome(queue, id)
            if outcome.stamp != stamp:
                outcome = op.JobOutcome(id, stamp, "gone")
            errors = outcome.errors[-1:] if outcome.state == "dead" else []
            outcomes.append(outcome._replace(errors=errors))
            if (size := size + len(outcome.result) + len(outcome.progress)) > BATCH_BYTES:
                ids_read = index + 1
                break
        return op.OutcomePage(outcomes, ids_read, self.time_until(queue, "held"))

    def _stored_job(self, row: Any, with_payload: bool) -> op.StoredJob:
        id, state, priority, attempts, added, errors, seq = row
        payload = self.payload(seq) if with_payload else b""
        return op.StoredJob(id, state, priority, attempts, added, json.loads(errors), payload)

    def _outcome(self, queue: str, id: str) -> op.JobOutcome:
        of_job = f"SELECT stamp, state, x'', progress, errors FROM jobs WHERE {ONE_JOB}"
        of_result = (
            "SELECT stamp, coalesce(stopped, 'done'), data, progress, errors"
            f" FROM results LEFT JOIN endings USING (queue, id) WHERE {ONE_JOB} AND expires > ?"
        )
        row = (
            self.sql(of_job, (queue, id)).fetchone()
            or self.sql(of_result, (queue, id, self.now)).fetchone()
        )
        if row is None:
            return op.JobOutcome(id, 0, "gone")
        stamp, state, result, progress, errors = row
        errors = json.loads(errors or "[]")  # A result of format 1 or 2 has no ending.
        return op.JobOutcome(id, stamp or 0, state, result, progress or b"", errors)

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
