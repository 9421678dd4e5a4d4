"""Objects that two variables hold, such as the parameters in a model and in its optimizer.

Each variable has a pickle of its own, which alone would give the worker two copies. So the first
variable to be sent lends the object. The borrower's pickle starts with the object in its memo, and
the worker takes it from the lender's memo. A new version of the lender therefore makes a new
version of the borrower.
"""

import weakref
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any, NamedTuple, Protocol

from callq.shipping.importable import goes_by_name
from callq.shipping.objects import generators, imported
from callq.shipping.objects.frozen import is_frozen
from callq.shipping.objects.stdlib import LOCKS, CachedFunction
from callq.wire.messages import TEXTS

_CONTAINERS = {dict, list, set, bytearray, CellType, *LOCKS}
# These libraries share their inner objects freely, which would tie unrelated globals together.
_OPAQUE = {"pandas", "numpy", "pyarrow", "polars", "callq", "logging", "typing", "dataclasses"}
_WHOLE = {"ndarray", "MaskedArray", "DataFrame", "Series"}


class Lender(Protocol):
    slot: tuple[Any, str]

    @property
    def version(self) -> int: ...

    def positions(self, objects: list[Any]) -> list[int | None]:
        """Where each object lies in the memo of an up-to-date pickle, if it is there."""


class Loan(NamedTuple):
    lender: Any
    version: int
    objects: list[Any]
    positions: list[int]

    @classmethod
    def of(cls, lender: Lender, wanted: list[Any]) -> "Loan":
        """A loan of those wanted objects that the lender has."""
        found = lender.positions(wanted)
        objects = [each for each, at in zip(wanted, found, strict=True) if at is not None]
        return cls(lender, lender.version, objects, [at for at in found if at is not None])

    def holds(self) -> bool:
        is_in_place = self.lender.positions(self.objects) == self.positions
        return bool(is_in_place and self.lender.version == self.version)


def borrowable(memo: Mapping[int, tuple[int, Any]], known: int) -> dict[int, tuple[int, Any]]:
    """The part of a pickler's memo whose identity a program could notice."""
    found = {
        key: entry
        for key, entry in memo.items()
        if type(entry[1]) not in TEXTS and entry[0] >= known and has_own_state(entry[1])
    }
    # An instance's state may include its class's own list or dict, as a table's does.
    kinds = [each for _, each in memo.values() if issubclass(type(each), type)] if found else ()
    for base in {base for kind in kinds if goes_by_name(kind) for base in kind.__mro__}:
        for value in list(vars(base).values()):
            found.pop(id(value), None)
    return found


def has_own_state(value: Any) -> bool:
    kind: Any = type(value)
    if kind in _CONTAINERS or kind is tuple:
        return kind is not tuple
    if kind is FunctionType or kind is CachedFunction:
        return not goes_by_name(value)
    if str(kind.__module__).partition(".")[0] in _OPAQUE:
        return kind.__name__ in _WHOLE or generators.is_generator(value)
    if kind is slice or hasattr(kind, "__get__"):  # a compiled function, which goes by name
        return False
    has_state = kind.__dictoffset__ or hasattr(kind, "__slots__") or kind.__hash__ is None
    return bool(has_state) and not imported.is_a_librarys(value) and not is_frozen(value)


class Holders:
    """Which variable last sent each object.

    Objects are known by id, so an answer is only a hint.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, weakref.ref[Any]] = {}
        self._prune_at = 0

    def add(self, variable: Any) -> None:
        self._by_id.update(dict.fromkeys(variable.sent.members, weakref.ref(variable)))
        if len(self._by_id) > self._prune_at:
            self._by_id = {key: ref for key, ref in self._by_id.items() if self.find(key)}
            self._prune_at = 2 * len(self._by_id) + 10_000

    def find(self, key: int) -> Any:
        variable = (ref := self._by_id.get(key)) and ref()
        return variable if variable and variable.sent and key in variable.sent.members else None
