"""How much memory a process uses."""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # workers import this module, and must start quickly
    from callq.wire.notices import Status


def with_memory(status: "Status") -> "Status":
    """The status with each worker's memory added. The workers must be on this machine."""
    workers = [replace(each, rss=resident_bytes(each.pid)) for each in status.workers]
    return replace(status, workers=workers)


def resident_bytes(pid: int | None, private: bool = False) -> int | None:
    """A process's resident memory, or None if unknown. `private` leaves out shared pages."""
    if pid is None:
        return None
    if sys.platform == "linux":
        try:
            with open(f"/proc/{pid}/statm", "rb") as file:
                _, resident, shared, *_ = map(int, file.read().split())
        except (OSError, ValueError):
            return None
        return (resident - shared * private) * os.sysconf("SC_PAGE_SIZE")
    if sys.platform == "win32":
        import psutil

        with suppress(psutil.Error):
            used = psutil.Process(pid).memory_info()
            # On Windows, `vms` is the process's private memory.
            return int(min(used.rss, used.vms) if private else used.rss)
    if sys.platform == "darwin" and pid == os.getpid():
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, not the present size
    return None
