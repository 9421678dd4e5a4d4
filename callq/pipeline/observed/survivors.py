"""Carries what a process read over to the later tasks that it works for.

joblib's workers outlive the task that started them, and may have cached a file by the time that
the next task uses them. A process has worked for a task if it used a processor while that ran.
"""

import time
from collections import defaultdict
from typing import NamedTuple

from callq.pipeline.observed.access import TraceEvent
from callq.pipeline.observed.summary import Summary, Use


class _Survivor(NamedTuple):
    uses: dict[tuple[str, ...], Use]
    addresses: set[str]


_survivors: dict[int, _Survivor] = {}  # By pid.


def processor_times() -> dict[int, int | None]:
    return {pid: _processor_time(pid) for pid in _survivors}


def carry(before: dict[int, int | None], events: list[TraceEvent], files: Summary) -> None:
    """Add to a task's `files` what its survivors read earlier, and keep what they read now."""
    earlier = [_survivors[pid] for pid in before if _processor_time(pid) != before[pid]]
    touched = defaultdict(list)
    for event in events:
        for pid in event.processes if event.access else ():
            touched[pid].append(event.access)
    for pid in {*before, *touched}:
        if _processor_time(pid) is None:
            _survivors.pop(pid, None)
        elif accesses := [each for each in touched[pid] if each]:
            survivor = _survivors.setdefault(pid, _Survivor({}, set()))
            paths = {each.path for each in accesses}
            # A file that this task wrote for a survivor is an input of the later tasks.
            made = [x for x in accesses if x.action == "read" and x.path in files.outputs]
            uses = [x for x in files.uses if x.access.path in paths]
            uses += (Use("contents", each) for each in made)
            survivor.uses.update({use.key: use for use in uses if use.key not in survivor.uses})
            survivor.addresses.update(paths.intersection(files.sockets))
    for survivor in earlier:
        files.include(x for x in survivor.uses.values() if x.access.path not in files.written)
        files.sockets += sorted(survivor.addresses)


def _processor_time(pid: int) -> int | None:
    """None once the process has ended. The clock is the one that `clock_getcpuclockid` gives."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)
    except OSError:
        return None
