"""Wrote jobs.db and redis.rdb, with callq at commit 13e9054: `python write.py URI`.

Delays and outcomes last 31 years, so that the files do not go stale.
"""

import os
import signal
import sys

from callq.jobs import rules

rules.RESULT_LIFETIME = 10**9  # No option sets it for a cancelled job.

import callq  # noqa: E402
from callq.jobs import payloads  # noqa: E402
from callq.jobs.operations import Cancel, ReportProgress  # noqa: E402

queue = callq.JobQueue("old", sys.argv[1], lease=1, max_attempts=2, result_ttl=10**9)
store = queue._client.store


def report(progress):
    """As `callq work` does."""
    store.run(ReportProgress("old", queue._client.find(None).token, payloads.encode(progress)))


queue.add_job({"n": 1}, key="done")
queue.take()
report("all of it")
queue.mark_done("done", {"answer": 42})

queue.add_job({"n": 2}, key="dead")
queue.take()
queue.mark_reset("dead", "reset in plain words")
queue.take()
queue.mark_reset("dead", ExceptionGroup("two went wrong", [ValueError("one"), KeyError("two")]))

queue.add_job({"n": 7}, key="cancelled")
store.run(Cancel("old", "cancelled"))

queue.add_job({"n": 8}, key="interrupted")
queue.take()
store.run(Cancel("old", "interrupted"))
queue.release()

queue.add_job({"n": 9}, key="delayed")
queue.take()
queue.mark_done("delayed", "of an earlier job with this key")

queue.add_job({"n": 3}, key="held")
queue.take()
report("half")

queue.add_job({"n": 4, "blob": b"\xff\0"}, key="waiting")
queue.add_job(["é", (5,)], key="urgent", priority=7)
queue.add_job({"n": 6}, key="delayed", delay=10**9)

news = queue.subscribe("news")
queue.publish("unread", "news")
os.kill(os.getpid(), signal.SIGKILL)
