"""The record of a failed attempt: made from an exception, stored, and summed up in one line."""

import re
import traceback
from dataclasses import dataclass
from typing import Any, Self

_MAX_TEXT = 8000
_MAX_LINE = 300
# Where Python prints an exception's own line: after the indented frames of a traceback. In an
# exception group, every line has a margin.
_AFTER_FRAMES = re.compile(
    r"^Traceback.*\n(?: .*\n)*(\S.*)"
    r"|^ {0,2}\+ Exception Group Traceback.*\n(?:  \|  .*\n)*  \| (.*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class FailedAttempt:
    """Why one attempt at a job failed.

    `text` is the whole error, with its traceback, and `message` is one line. `type` names the
    exception's class, or is empty if the error was given as text. `time` is in seconds since the
    epoch, or None if the store did not keep it.
    """

    text: str
    type: str = ""
    message: str = ""
    time: float | None = None

    @property
    def headline(self) -> str:
        """The type and the message, as Python prints them."""
        return ": ".join(filter(None, [self.type, self.message]))

    @classmethod
    def of(cls, error: str | BaseException) -> Self:
        """Describe an error in text that any store can keep."""
        if not isinstance(error, BaseException):
            return cls.read(_storable(str(error), _MAX_TEXT))
        text = _storable("".join(traceback.format_exception(error)), _MAX_TEXT)
        return cls(text, _storable(type(error).__name__, _MAX_LINE), _message(error))

    @classmethod
    def read(cls, stored: str | list[Any]) -> Self:
        """Read a stored failure: a list of the fields, or in format 1 only the text."""
        text, kind, message, time = (stored, "", "", None) if isinstance(stored, str) else stored
        if not (kind or message):
            lines = [plain or group for plain, group in _AFTER_FRAMES.findall(text)]
            message = _first_line(lines[-1] if lines else text)
        return cls(text, kind, message, time)


def _message(error: BaseException) -> str:
    """A group's own message seldom says what went wrong, so its first member is named too."""
    message = str(traceback.TracebackException(type(error), error, None))  # `str` may raise.
    if isinstance(error, BaseExceptionGroup):
        first = error.exceptions[0]
        message = f"{error.message}: {type(first).__name__}: {_message(first)}"
    return _first_line(message)


def _first_line(text: str) -> str:
    return _storable(next(iter(text.strip().splitlines()), ""), _MAX_LINE)


def _storable(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return text.strip().encode(errors="backslashreplace").decode()
