"""A log record on its way from a worker, and the handlers that it would reach on either side."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple


class PackedRecord(NamedTuple):
    fields: dict[str, tuple[bytes | None, Any]]  # a pickle, and a plain value to fall back on
    last_logger: str  # the logger at which it stopped propagating in the worker
    files: list[str]  # the files that the worker's own handlers wrote it to
    lines: list[tuple[int, str]]  # what its console handlers would have shown, by descriptor
    handled: bool  # whether the worker had any handler for it
    error: dict[str, Any] | None  # its `exc_info`, encoded as a task's error is


def logger_for(name: str) -> logging.Logger:
    """The logger with this name, or one that behaves as a new one would.

    `getLogger` would make it for good, and a library such as astropy must make its own first.
    """
    found = logging.root if name in ("", "root") else logging.root.manager.loggerDict.get(name)
    if not isinstance(found, logging.Logger):
        found = logging.Logger(name)
        found.parent = logger_for(name.rpartition(".")[0])
    return found


def route(logger: logging.Logger, last: str | None = None) -> Iterator[logging.Logger]:
    yield logger
    while logger.propagate and logger.parent is not None and logger.name != last:
        logger = logger.parent
        yield logger


def handlers(logger: logging.Logger, last: str | None = None) -> list[logging.Handler]:
    """The handlers that a record would reach from this logger, without the null ones."""
    found = (handler for step in route(logger, last) for handler in step.handlers)
    return [handler for handler in found if type(handler) is not logging.NullHandler]
