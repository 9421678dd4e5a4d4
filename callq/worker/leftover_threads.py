"""Naming the threads that a stopped task leaves running, which nothing can stop from outside."""

import logging
import threading
from time import monotonic

# Threads get this long to notice `current().stopping`.
_GRACE_SECONDS = 1.0
_OURS = "callq-", "Dummy-"  # the second kind were not started by Python, and cannot be joined


def log_threads_other_than(earlier: list[threading.Thread]) -> None:
    left = [t for t in threading.enumerate() if t not in earlier and not t.name.startswith(_OURS)]
    if left:
        threading.Thread(target=_watch, args=(left,), name="callq-leftovers", daemon=True).start()


def _watch(threads: list[threading.Thread]) -> None:
    deadline = monotonic() + _GRACE_SECONDS
    for thread in threads:
        thread.join(max(deadline - monotonic(), 0))
    if names := [t.name for t in threads if t.is_alive()]:
        logging.getLogger("callq").warning(
            "a stopped task left threads running: %s. They can end on callq.current().stopping",
            ", ".join(names),
        )
