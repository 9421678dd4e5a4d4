"""A worker's lasting copies of a script's globals and classes, and the rules that they follow.

1. Functions from one script share one namespace in each worker.
2. A name that the worker has assigned is the worker's.
3. Any other name takes the caller's value when its version differs from the last applied.
"""

import builtins
from collections.abc import Mapping
from typing import Any, TypeAlias

from callq.shipping.importable import Missing
from callq.shipping.objects import classes

# A module's name, and 0 or, for globals that are no module's own (as under `exec`), a serial.
OriginKey: TypeAlias = tuple[str, int]

# Code that is made afresh for each task must not pile up, so only this much is remembered.
MOST_ORIGINS = 1024
MOST_CLASSES = 1024

SKELETON = ""  # the name under which a bare class travels, beside its attributes


class Ledger:
    """The value that the caller last gave each name.

    A name with any other value is the worker's.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values: Any = values
        # By name: the version and the value.
        self.given = {name: (0, value) for name, value in values.items()}
        # The names that the worker has assigned.
        self.owned: set[str] = set()

    def is_callers(self, name: str) -> bool:
        if self.values.get(name, Missing) is not self.given.get(name, (0, Missing))[1]:
            self.owned.add(name)
        return name not in self.owned

    def applied(self, name: str) -> int:
        return self.given.get(name, (0, Missing))[0]

    def first_value(self, name: str) -> Any:
        """What the name held as the worker started, if it still does. Else Missing."""
        is_untouched = self.is_callers(name) and not self.applied(name)
        return self.values.get(name, Missing) if is_untouched else Missing

    def wants(self, name: str, version: int) -> bool:
        return self.is_callers(name) and self.applied(name) != version

    def bind(self, name: str, version: int, value: Any) -> None:
        raise NotImplementedError


class Namespace(Ledger):
    def __init__(self, name: str, values: dict[str, Any]) -> None:
        values.update(__name__=name, __builtins__=builtins)
        super().__init__(values)

    def bind(self, name: str, version: int, value: Any) -> None:
        self.given[name] = version, value
        if value is Missing:
            self.values.pop(name, None)
        else:
            self.values[name] = value


class ClassCopy(Ledger):
    def __init__(self, cls: type, is_original: bool) -> None:
        super().__init__(vars(cls))
        self.cls, self._is_original = cls, is_original

    def is_callers(self, name: str) -> bool:
        return not self._is_original and super().is_callers(name)

    def bind(self, name: str, version: int, value: Any) -> None:
        if value is Missing:
            classes.remove(self.cls, name)
        elif value is not self.values.get(name, Missing):
            classes.assign(self.cls, name, value)
        self.given[name] = version, self.values.get(name, Missing)
