"""Sending every log record to the caller, so that each is shown once.

A worker takes over the delivery of records, `Logger.callHandlers`. A handler on the root logger
would miss loggers that do not propagate, could be removed by `basicConfig(force=True)`, and could
not keep a record from being shown in both processes.
"""

import logging
import sys
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

from callq.shipping.objects.replies import encode_error, pickled
from callq.wire import log_records
from callq.wire.messages import LOG
from callq.worker.context import current, process_name
from callq.worker.control import uninterruptible
from callq.worker.reporting import Reporter

_PLAIN = (type(None), bool, int, float, str)
# Makes `basicConfig` do nothing, or importing the caller's module could empty its log file.
_placeholder = logging.NullHandler()
# The module that has hooked into the delivery of the caller's records, as Sentry's does.
callers_hook: str | None = None


def forward() -> Callable[[], None]:
    """Forward every log record to the caller. Returns the function that stops forwarding."""

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        context = current()
        reporter = context._reporter
        vars(record).setdefault("worker", context.worker)
        files, consoles = [], []
        for handler in log_records.handlers(logger):
            if record.levelno < handler.level:
                continue
            if (descriptor := _console(handler)) is None:
                if handler.handle(record) and isinstance(handler, logging.FileHandler):
                    files.append(handler.baseFilename)
            elif handler.filter(record):
                consoles.append((descriptor, handler))
        route = list(log_records.route(logger))
        handled = any(each is not _placeholder for step in route for each in step.handlers)
        reporter.wait_while_paused()
        _send(reporter, record, route[-1].name, files, consoles, handled)

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        """Drop the caller's hook if importing the app has added it here, or it would run twice."""
        if getattr(logging.Logger.callHandlers, "__module__", "") == callers_hook:
            _deliver_with(call_handlers)
        record = factory(*args, **kwargs)
        if record.processName == "MainProcess":  # nothing has imported multiprocessing
            record.processName = process_name(current().worker)
        return record

    def stop() -> None:
        global callers_hook
        callers_hook = None
        logging.root.removeHandler(_placeholder)
        _deliver_with(original)

    logging.root.addHandler(_placeholder)
    original = logging.Logger.callHandlers
    _deliver_with(call_handlers)
    factory = logging.getLogRecordFactory()
    logging.setLogRecordFactory(make_record)
    return stop


def _deliver_with(call_handlers: Callable[[logging.Logger, logging.LogRecord], None]) -> None:
    logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign,assignment]


def set_level(name: str, level: int) -> None:
    """Set a level now, or once that logger or a child exists. See `log_records.logger_for`."""
    if not name or name in logging.root.manager.loggerDict:
        logging.getLogger(name).setLevel(level)
    else:
        _awaited_levels()[name] = level


@cache
def _awaited_levels() -> dict[str, int]:
    """The levels for loggers that do not exist yet. `logging` has no hook for a new logger."""
    levels: dict[str, int] = {}
    manager: Any = logging.root.manager
    original: Callable[[str], logging.Logger] = manager.getLogger

    def get_logger(name: str) -> logging.Logger:
        logger = original(name)
        for each in accumulate(logger.name.split("."), "{}.{}".format):
            if (level := levels.pop(each, None)) is not None:
                original(each).setLevel(level)
        return logger

    manager.getLogger = get_logger
    return levels


def _console(handler: logging.Handler) -> int | None:
    if not isinstance(handler, logging.StreamHandler):
        return None
    return (
        1 if handler.stream is sys.__stdout__ else 2 if handler.stream is sys.__stderr__ else None
    )


@uninterruptible
def _send(
    reporter: Reporter,
    record: logging.LogRecord,
    last_logger: str,
    files: list[str],
    consoles: list[tuple[int, logging.Handler]],
    handled: bool,
) -> None:
    try:
        lines = [(descriptor, str(handler.format(record))) for descriptor, handler in consoles]
        raised = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
        error = None if raised is None else encode_error(raised)
        reporter.report(LOG, (_fields(record), last_logger, files, lines, handled, error))
    except Exception:
        _placeholder.handleError(record)


def _fields(record: logging.LogRecord) -> dict[str, tuple[bytes | None, Any]]:
    fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {
        str(name): (None, value) if type(value) in _PLAIN else (pickled(value), repr(value))
        for name, value in fields.items()
    }
