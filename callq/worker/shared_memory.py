"""Having the pool track the `multiprocessing.shared_memory` that a local worker makes or opens.

Python's resource tracker removes every segment that its processes have opened, once they have all
ended. The standard pool's workers share the caller's tracker, so a segment lasts as long as the
program. callq's workers would each start their own, whose end would remove segments that others
still use. So a worker reports its segments to the pool, whose process starts a tracker only if
there are any.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from callq.wire.messages import SEGMENT
from callq.worker import context


def report_to_pool(tracker: Any) -> None:
    """`tracker` is the module `multiprocessing.resource_tracker`."""
    tracker.register = partial(_report, tracker.register, True)
    tracker.unregister = partial(_report, tracker.unregister, False)


def _report(original: Callable[[str, str], None], exists: bool, name: str, kind: str) -> None:
    reporter = context.current()._reporter
    if kind != "shared_memory":
        original(name, kind)
    elif not reporter.muted:  # a task's fork has no channel, and leaves its segments to the task
        reporter.report(SEGMENT, (name, exists))
