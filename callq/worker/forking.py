"""Forking the caller, for `mp_context` "fork", and making the copy fit to be a worker.

The copy keeps all that a task could want, and gives up what belongs to the caller's process alone:
its terminal, its log handlers, its unfinished imports, and whatever it will do at exit. It never
returns to the caller's code, whose frames stay beneath its own.
"""

import ctypes
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

from callq import _compat
from callq.worker import context
from callq.worker.imports import ImportWatcher


def run_in_fork(main: Callable[[], None]) -> int:
    """Fork, and return the child's pid. The child leads a session, runs `main`, and exits."""
    streams = [sys.stdout, sys.stderr]
    _flush(streams)  # or the copy would print it again
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.setsid()
        _compat.forget_exit_handlers()
        try:
            _kept = _leave_caller()
            main()
            status = 0
        except Exception:
            traceback.print_exc()
        _compat.run_exit_handlers()
        _flush([*streams, sys.stdout, sys.stderr])
    finally:
        os._exit(status)


def _leave_caller() -> list[object]:
    """Drop the caller's state. Returns objects to keep alive, lest they close its files."""
    kept: list[object] = [sys.stdin]
    signal.set_wakeup_fd(-1)  # or the caller's event loop would get a worker's signals
    # If the queue was made in an `except` block, its error would be the context of every task's.
    ctypes.pythonapi.PyErr_SetHandledException(None)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.stdin = open(os.devnull)  # noqa: SIM115
    # Records go to the caller, which has these handlers, and which says what the levels are.
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            kept.append(logger.handlers)
            logger.handlers, logger.level = [], logger.level if logger is logging.root else 0
    # Nothing here will finish these imports, so a task that needs one of them starts it again.
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and _compat.is_half_imported(module):
            kept.append(sys.modules.pop(name))
    _compat.forget_import_locks()
    # The caller may be a worker itself.
    context.of_thread.set(None)
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, ImportWatcher)]
    return kept


def _flush(streams: list[object]) -> None:
    for stream in streams:
        with suppress(Exception):  # it was closed, or is None
            stream.flush()  # type: ignore[attr-defined]
