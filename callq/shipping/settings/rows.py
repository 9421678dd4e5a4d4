"""What a row of the table of settings is made of. `libraries.py` has the rows."""

import logging
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from callq import _compat
from callq.shipping.importable import Missing

Values: TypeAlias = dict[str, Any]
# Whether the settings are as they were when the watch was made.
Watch: TypeAlias = Callable[[], bool]


class Scope(IntEnum):
    """How widely a change to a setting is seen."""

    CONTEXT = 0
    THREAD = 1
    PROCESS = 2


def differ(one: Any, other: Any) -> bool:
    try:
        return one is not other and bool(one != other)
    except ValueError:  # an array
        return True


class Library(NamedTuple):
    """One row. Each function takes the library's module."""

    read: Callable[[Any], Values]
    defaults: Callable[[Any], Values]
    write: Callable[[Any, Values], object]
    watch: Callable[[Any], Watch]  # runs at every `submit`, so it must be much faster than `read`
    scope: Callable[[Any, str], Scope] = lambda module, key: Scope.PROCESS

    def changed(self, module: Any) -> Values:
        """The settings that differ from the defaults."""
        now, usual = self.read(module), self.defaults(module)
        return {key: now[key] for key in usual if key in now and differ(now[key], usual[key])}

    def set(self, module: Any, values: Values) -> None:
        # The caller has had any warning about a deprecated setting.
        with _compat.ignoring_warnings():
            self.write(module, values)

    def move(self, module: Any, present: Values, wanted: Values) -> None:
        """Changes the settings from `present` to `wanted`. Both are results of `changed`."""
        usual = self.defaults(module)
        values = {key: usual.get(key, Missing) for key in present.keys() - wanted.keys()}
        values |= {k: x for k, x in wanted.items() if differ(present.get(k, usual.get(k)), x)}
        if values:
            self.set(module, values)


_skipped: set[str] = set()


def skip(row: str, error: Exception) -> None:
    """Warns once of a row that cannot be read, most often since a private name has gone."""
    if row not in _skipped:
        _skipped.add(row)
        logging.getLogger("callq").warning(
            "Tasks will not see the settings of %s, which cannot be read: %r", row, error
        )


def copied(value: Any, depth: int = 8) -> Any:
    """A copy with new lists, sets and dicts. Other objects are kept, so they compare quickly."""
    if type(value) is dict and depth:
        return {key: copied(each, depth - 1) for key, each in value.copy().items()}
    if type(value) is list and depth:
        return [copied(each, depth - 1) for each in value]
    return value.copy() if type(value) is set else value


def watching(read: Callable[[], Any]) -> Watch:
    seen = copied(read())
    return lambda: read() == seen
