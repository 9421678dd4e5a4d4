"""Passing what workers print, log and warn to the caller's own streams and settings.

One thread does that, in order, and a task's future ends only behind its worker's reports. If that
thread falls behind, as when stdout is a full pipe, the pool is told to pause the workers.
"""

import logging
import pickle
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from callq import shipping
from callq.queue.executors import DeferredExecutor
from callq.wire import log_records

_HIGH_WATER, _LOW_WATER = 1 << 22, 1 << 20  # bytes that wait to be shown
_OVERHEAD = 512  # about what a waiting report costs besides its own bytes


class Reports:
    def __init__(self, executor: DeferredExecutor, notify_pool: Callable[[bool], None]) -> None:
        self.executor, self._notify_pool = executor, notify_pool
        self.pending: Counter[int] = Counter()  # unshown reports, by worker's index; never 0
        self._bytes = 0
        self._congested, self._notified_at = False, 0.0
        self._lock = threading.RLock()
        self._registries: dict[str, dict[Any, Any]] = {}  # the warnings that were shown once

    def add(self, worker: int, size: int, show: Callable[..., object], *args: Any) -> None:
        self._count(worker, 1, size)
        self.executor.put(self._show, worker, size, show, args)

    def _show(self, worker: int, size: int, show: Callable[..., object], args: Any) -> None:
        try:
            show(*args)
        finally:
            self._count(worker, -1, size)

    def _count(self, worker: int, sign: int, size: int) -> None:
        with self._lock:
            self.pending[worker] += sign
            if not self.pending[worker]:
                del self.pending[worker]
            self._bytes += sign * (size + _OVERHEAD)
            congested = self._bytes > (_LOW_WATER if self._congested else _HIGH_WATER)
            is_reading = congested and sign < 0 and monotonic() > self._notified_at + 1
            if congested != self._congested or is_reading:
                self._congested, self._notified_at = congested, monotonic()
                self._notify_pool(congested)

    def warn(self, worker: int, content: tuple[Any, ...]) -> tuple[Warning, bool]:
        """Returns the warning, and whether the caller's filters make it an error."""
        blob, fallback, file, line, module = content
        warning: Any = _loaded(blob, None) or _loaded(fallback, None)
        vars(warning).setdefault("worker", worker)
        registry = self._registries.setdefault(file, {})
        try:
            warnings.warn_explicit(warning, type(warning), file, line, module or file, registry)
        except Warning:
            return warning.with_traceback(None), True
        return warning, False

    def show_warning(self, worker: int, content: tuple[Any, ...]) -> None:
        """Show a warning that has no future to fail, even if the filters make it an error."""
        warning, is_error = self.warn(worker, content)
        if is_error:
            warnings.showwarning(warning, type(warning), content[2], content[3])


def write(stream: int, worker: int, data: bytes) -> None:
    file = sys.stdout if stream == 1 else sys.stderr
    prefix = f"[callq worker {worker}] "
    text = prefix + data[:-1].decode(errors="replace").replace("\n", "\n" + prefix) + "\n"
    encoding = getattr(file, "encoding", None) or "utf-8"
    # The stream may be None, closed or a broken pipe. Then nobody could see the text.
    with suppress(AttributeError, OSError, ValueError):
        file.write(text.encode(encoding, "backslashreplace").decode(encoding))
        file.flush()


def write_raw(stream: int, worker: int, data: bytes) -> None:
    """Write output to this process's descriptor, as a worker that had inherited it would."""
    with suppress(OSError), open(stream, "wb", closefd=False) as file:
        file.write(data)


def _loaded(blob: bytes | None, fallback: Any) -> Any:
    if blob is not None:
        with suppress(Exception):
            return pickle.loads(blob)
    return fallback


def log(worker: int, content: tuple[Any, ...], show_output: bool) -> None:
    """Give a worker's record to the caller's handlers. With none, show the worker's own lines."""
    logged = log_records.PackedRecord(*content)
    record = logging.makeLogRecord({name: _loaded(*field) for name, field in logged.fields.items()})
    if logged.error is not None:
        error = shipping.replies.decode_error(logged.error)
        record.exc_info = type(error), error, error.__traceback__
    logger = log_records.logger_for(str(record.name))
    handlers = log_records.handlers(logger, logged.last_logger)
    due = [each for each in handlers if getattr(each, "baseFilename", None) not in logged.files]
    if logged.handled and not handlers:
        for stream, line in logged.lines if show_output else ():
            write(stream, worker, f"{line}\n".encode(errors="backslashreplace"))
    elif not logger.isEnabledFor(record.levelno):
        return
    elif due == log_records.handlers(logger):
        logger.handle(record)  # the usual way, which error trackers hook into
    elif logger.filter(record):
        for handler in due:
            if record.levelno >= handler.level:
                handler.handle(record)
