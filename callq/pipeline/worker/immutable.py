"""Code that holds only immutable values need not be fingerprinted again for each branch.

Such code is unchanged if each slot that it reaches still holds the very same object.
"""

from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from callq.pipeline.code.digest import is_atom
from callq.pipeline.code.fingerprint import Fingerprint
from callq.pipeline.code.slots import ABSENT

# The contents of the user's functions, modules and classes are in slots of their own.
_NAMED = FunctionType, ModuleType, type


class ImmutableCode:
    def __init__(self, reach: Fingerprint) -> None:
        self._values = [(slot, slot.get()) for slot in reach.slots.values()]
        self._code = [(each, each.__code__) for each in reach.functions]

    @classmethod
    def of(cls, reach: Fingerprint) -> "ImmutableCode | None":
        """None if the code has a class or a mutable value, which a task could change unseen."""
        is_plain = len(reach.functions) == len(reach.definitions) and not reach.unknown
        slots = (slot for slot in reach.slots.values() if slot.key != "__dict__")
        if is_plain and all(_is_immutable(slot.get()) for slot in slots):
            immutable = cls(reach)
            return immutable if immutable.is_untouched() else None
        return None

    def is_untouched(self) -> bool:
        return all(slot.get() is value for slot, value in self._values) and all(
            function.__code__ is code and not vars(function) for function, code in self._code
        )


def _is_immutable(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_immutable, value))
    # A bound method, such as a list's, holds its object.
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | None)
    return is_atom(value) or value is ABSENT or isinstance(value, (*_NAMED, PurePath))
