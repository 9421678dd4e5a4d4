"""Wrote jobs.db and redis.rdb, with callq at commit d081292: `python write.py URI`.

Delays and results last 31 years, so that the files do not go stale.
"""

import os
import signal
import sys

import callq

queue = callq.JobQueue("old", sys.argv[1], lease=1, max_attempts=2, result_ttl=10**9)

queue.add_job({"n": 1}, key="done")
queue.take()
queue.mark_done("done", {"answer": 42})

queue.add_job({"n": 2}, key="dead")
queue.take()
queue.mark_reset("dead", "reset in plain words")
queue.take()
try:
    raise ExceptionGroup("two went wrong", [ValueError("one"), KeyError("two")])
except ExceptionGroup as error:
    queue.mark_reset("dead", error)

queue.add_job({"n": 3}, key="held")
queue.take()

queue.add_job({"n": 4, "blob": b"\xff\0"}, key="waiting")
queue.add_job(["é", (5,)], key="urgent", priority=7)
queue.add_job({"n": 6}, key="delayed", delay=10**9)

news = queue.subscribe("news")
queue.publish("unread", "news")
os.kill(os.getpid(), signal.SIGKILL)
