"""Passing what workers print, log and warn to the caller's own streams and settings."""

import logging
import pickle
import sys
import warnings
from contextlib import suppress
from typing import Any

from callq.wire import records

_TAIL_BYTES, _TAIL_LINES = 8192, 40
_LONGEST_LINE = 1 << 16


class Lines:
    """Cuts one of a worker's streams into lines."""

    def __init__(self) -> None:
        self.partial = b""
        self.recent = b""
        self._cut_short = False

    def feed(self, data: bytes) -> bytes:
        """Returns the lines that are now complete."""
        self.recent = (self.recent + data)[-_TAIL_BYTES:]
        if self._cut_short:
            data, self._cut_short = data.removeprefix(b"\n"), False
        data = self.partial + data
        end = data.rfind(b"\n") + 1
        complete, self.partial = data[:end], data[end:]
        if len(self.partial) > _LONGEST_LINE and self.partial[-1:].isascii():
            complete += self.flush()
        return complete

    def flush(self) -> bytes:
        partial, self.partial = self.partial, b""
        self._cut_short = self._cut_short or bool(partial)
        return partial and partial + b"\n"

    def tail(self) -> str:
        return "\n".join(self.recent.decode(errors="replace").splitlines()[-_TAIL_LINES:])


def write(stream: int, worker: int, data: bytes) -> None:
    file = sys.stdout if stream == 1 else sys.stderr
    prefix = f"[callq worker {worker}] "
    text = prefix + data[:-1].decode(errors="replace").replace("\n", "\n" + prefix) + "\n"
    encoding = getattr(file, "encoding", None) or "utf-8"
    # No stream, a closed one or a broken pipe: there is nobody to show it to.
    with suppress(AttributeError, OSError, ValueError):
        file.write(text.encode(encoding, "backslashreplace").decode(encoding))
        file.flush()


def _loaded(blob: bytes | None, fallback: Any) -> Any:
    if blob is not None:
        with suppress(Exception):
            return pickle.loads(blob)
    return fallback


def log(worker: int, content: tuple[Any, ...], show_output: bool) -> None:
    """The caller's settings decide. Where it has none, the worker's own do."""
    logged = records.Logged(*content)
    record = logging.makeLogRecord({name: _loaded(*field) for name, field in logged.fields.items()})
    logger = logging.getLogger(record.name)
    handlers = records.handlers(logger, logged.last_logger)
    due = [each for each in handlers if getattr(each, "baseFilename", None) not in logged.files]
    if logged.handled and not handlers:
        for stream, line in logged.lines if show_output else ():
            write(stream, worker, f"{line}\n".encode(errors="backslashreplace"))
    elif not logger.isEnabledFor(record.levelno):
        return
    elif due == records.handlers(logger):
        logger.handle(record)  # the usual way, which error trackers hook into
    elif logger.filter(record):
        for handler in due:
            if record.levelno >= handler.level:
                handler.handle(record)


class Warner:
    def __init__(self) -> None:
        self._registries: dict[str, dict[Any, Any]] = {}  # what "default" has already shown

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


def show_warning(warning: Warning, content: tuple[Any, ...]) -> None:
    """For an error that has no future to go to."""
    warnings.showwarning(warning, type(warning), content[2], content[3])
