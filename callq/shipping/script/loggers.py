"""loguru's logger, whose sinks are open files and so cannot be copied.

A script's logger arrives as the worker's own, which passes its records to the caller's sinks by way
of `logging`. A worker that has added sinks itself, as a module may on import, uses only those.
"""

import logging
import sys
from contextlib import suppress
from typing import Any

from callq import _compat
from callq.shipping.script import receiver

_CHANNEL = "callq.loguru"
_FIELDS = "time", "elapsed", "name", "module", "function", "line", "file", "process", "thread"
_forwarding: set[int] = {0}  # the id of the worker's sink, at first loguru's default one


class _Relay(logging.Handler):
    def emit(self, record: Any) -> None:
        def restore(fields: dict[str, Any]) -> None:
            fields.update(record.fields)
            fields["extra"].update(record.extra if isinstance(record.extra, dict) else {})

        sys.modules["loguru"].logger.patch(restore).log(record.level, record.getMessage())


def reduce_core(obj: Any) -> Any:
    """Reduces the object that holds the sinks of every logger. None for any other object."""
    if type(obj).__module__ != "loguru._logger":
        return None
    core, _, lowest, levels = _compat.loguru_state(sys.modules["loguru"].logger)
    if obj is not core:
        return None
    if not (channel := logging.getLogger(_CHANNEL)).handlers:
        channel.propagate, channel.handlers = False, [_Relay()]
        channel.setLevel(1)
    return _worker_core, (min(lowest, 1000), levels)


def _worker_core(lowest: int, levels: dict[str, int]) -> Any:
    from loguru import logger

    core, sinks, _, known = _compat.loguru_state(logger)
    if receiver.current.get().own_process and sinks == _forwarding:
        for name in levels.keys() - known.keys():
            logger.level(name, levels[name])
        logger.remove(_forwarding.pop())
        _forwarding.add(logger.add(_forward, level=lowest, format="{message}", diagnose=False))
    return core


def _forward(message: Any) -> None:
    from loguru import logger

    if _compat.loguru_state(logger)[1] != _forwarding:
        print(message, end="", file=sys.stderr)  # in place of the default sink
        return
    fields, level = message.record, message.record["level"]
    record = logging.makeLogRecord({"name": _CHANNEL, "levelno": max(level.no, 1)})
    record.msg = message.removesuffix("\n")
    vars(record).update(fields={name: fields[name] for name in _FIELDS}, extra=fields["extra"])
    vars(record)["level"] = level.no
    with suppress(ValueError):  # the record was logged with a bare number as its level
        vars(record)["level"] = logger.level(level.name).name
    logging.getLogger(_CHANNEL).callHandlers(record)
