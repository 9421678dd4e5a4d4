"""A place that holds a value: a global, a class attribute, a default or a closure's cell."""

import enum
from dataclasses import dataclass
from types import ModuleType
from typing import Any


class _Absent(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT


@dataclass(frozen=True, eq=False)
class Slot:
    holder: Any
    key: str

    @property
    def is_global(self) -> bool:
        return isinstance(self.holder, dict)

    @property
    def holds_data(self) -> bool:
        """Whether the value may be exchanged for a copy: methods and the like may not."""
        if isinstance(self.holder, type):
            special = self.key.startswith("__") or isinstance(self.holder, enum.EnumType)
            return not special and not hasattr(type(self.get()), "__get__")
        return not isinstance(self.get(), ModuleType)

    def get(self) -> Any:
        if self.is_global:
            return self.holder.get(self.key, ABSENT)
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, ABSENT)
        try:
            return getattr(self.holder, self.key)
        except ValueError:  # An empty cell.
            return ABSENT

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if self.is_global and value is ABSENT:
            del self.holder[self.key]
        elif self.is_global:
            self.holder[self.key] = value
        elif value is ABSENT:
            delattr(self.holder, self.key)
        else:
            setattr(self.holder, self.key, value)
