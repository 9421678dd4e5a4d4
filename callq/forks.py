"""The one way to notice that this process is a fork.

Python runs hooks after `os.fork`, but a server that forks in C, as uWSGI does, does not tell it. So
the pid decides. Code that keeps state for one process gives `on_fork` a function that renews it,
and calls `notice` before it touches that state.
"""

import os
import sys
from _thread import RLock
from collections.abc import Callable

from callq.locks import holding

_renewals: list[Callable[[], None]] = []
_pid = _renewing = os.getpid()
_locks: dict[int, RLock] = {}  # by pid, since a fork may inherit its parent's while that is held


def on_fork(renew: Callable[[], None]) -> None:
    """Call `renew` once in each fork: at once if Python made it, or else at the first `notice`."""
    notice()  # the caller's state is new, so it needs no renewal for an earlier fork
    _renewals.append(renew)


def notice() -> None:
    """Renew all state if this process is a new fork. Otherwise it costs one `getpid`."""
    if (pid := os.getpid()) != _pid:
        holding(_locks.setdefault(pid, RLock()), _renew, pid)


def is_imminent() -> bool:
    """Whether this is uWSGI's master, which is to fork once it has loaded the app.

    It does so without taking the GIL, so a fork hangs for good if another thread held that.
    """
    worker_id = getattr(sys.modules.get("uwsgi"), "worker_id", None)
    return worker_id is not None and worker_id() == 0


def _renew(pid: int) -> None:
    global _pid, _renewing
    if _renewing != pid:  # else another thread was first, or a renewal has called `notice`
        _renewing = pid
        try:
            for renew in _renewals:
                renew()
        finally:
            _pid = pid


def _after_pythons_fork() -> None:
    """In a new pid namespace, a child may have the same pid as its parent."""
    global _renewing
    _renewing = 0
    _renew(os.getpid())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_pythons_fork)
