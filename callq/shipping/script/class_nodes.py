"""The caller's record of a class that travels by value.

A class's skeleton is sent once, and each attribute follows the same rules as a global. A class that
a library builds may not be divisible like that. Its statement is then run again in the worker, and
the class is called restated.
"""

import sys
from enum import EnumType
from typing import TYPE_CHECKING, Any

from callq.errors import SerializationError
from callq.shipping.importable import Missing
from callq.shipping.objects import classes, identities, orm
from callq.shipping.objects.fingerprints import identical
from callq.shipping.objects.frozen import is_frozen
from callq.shipping.script import statements
from callq.shipping.script.ledgers import SKELETON
from callq.shipping.script.picklers import Needs
from callq.shipping.script.variables import Variable

if TYPE_CHECKING:
    from callq.shipping.script.graph import Script


class Attribute(Variable):
    def __init__(self, owner: "Class", name: str) -> None:
        cls = owner.kept
        title = (
            f"class attribute {cls.__qualname__}.{name}" if name else f"class {cls.__qualname__}"
        )
        super().__init__(owner.script, (owner.key, name), cls.__module__, f"the {title}")
        self._owner, self._name = owner, name

    def value(self) -> Any:
        return self._owner.values().get(self._name, Missing)

    def refresh(self) -> Needs:
        self.withheld = None
        try:
            return super().refresh()
        except SerializationError as error:
            if self._owner.place is None or self._script.checks.limit is not None:
                raise
            self.sent, self.withheld = None, str(error)
            return []

    @property
    def is_fixed(self) -> bool:  # type: ignore[override]
        return not self._name or (self._name.startswith("__") and not is_frozen(self.value()))

    def _named_by(self, value: Any) -> Needs:
        values = getattr(sys.modules.get(self.module), "__dict__", None)
        is_data = values is not None and not self._name.startswith("__")
        return self._script.origin(values).named_by(value) if values and is_data else []


class Class:
    def __init__(self, script: "Script", cls: type) -> None:
        self.script, self.kept, self.key = script, cls, identities.key_of_class(cls)
        self.version = "class", self.key
        self.place = script.place_of(cls)
        # If the worker has the class already, copies must not replace what a library keeps in it.
        is_librarys = self.place is not None and statements.is_built_by_library(cls)
        self.is_restated = is_librarys or statements.is_needed(cls)
        self.attributes: dict[str, Attribute] = {}
        self._read: tuple[list[Any], dict[str, Any]] = [], {}
        self._skeleton: Any = None
        self._annotated: Needs = []
        self._last_check = 0
        self.methods = Methods(self)

    def _outline(self) -> list[Any]:
        own = dict(vars(self.kept))
        own.pop("__slotnames__", None)  # pickle adds it on meeting the first instance
        members: Any = self.kept if isinstance(self.kept, EnumType) else ()
        extras = [value for member in members for value in vars(member).values()]
        return [*own, *own.values(), *classes.virtual_subclasses(self.kept), *extras]

    def is_unchanged(self) -> bool:
        return not self.is_restated and identical(self._read[0], self._outline())

    def values(self) -> dict[str, Any]:
        """The skeleton and the attributes that travel, by name, as of this `submit`."""
        if self._last_check != self.script.checks.serial:
            if not identical(self._read[0], outline := self._outline()):
                self.script.note_change()
                self._read = outline, self._take_apart()
            self._last_check = self.script.checks.serial
        return self._read[1]

    def _take_apart(self) -> dict[str, Any]:
        cls = self.kept
        if self._skeleton is None and self.is_restated:
            try:
                self._skeleton = statements.restate(cls)
            except SerializationError as error:
                if self.place is None:
                    raise
                # Raises only in a worker that lacks the class.
                self._skeleton = classes.Step(_refuse, str(error))
        elif self._skeleton is None:
            made_by_worker = identities.worker_classes.get(cls)
            self._skeleton = classes.Step(classes.rebuild, made_by_worker, classes.skeleton(cls))
        self._annotated = self.script.annotated_by(cls)
        found = statements.attributes(cls) if self.is_restated else classes.attributes(cls)
        return {SKELETON: self._skeleton, **found}

    def refresh(self) -> Needs:
        known = self.attributes
        self.attributes = {name: known.get(name) or Attribute(self, name) for name in self.values()}
        if not self.is_restated and not self._can_pickle_attributes(known):
            self.is_restated, self.attributes, self._skeleton = True, {}, None
            self._read, self._last_check = ([], {}), 0
            return self.refresh()
        related = map(self.script.class_node, orm.related(self.kept))
        return [*self._annotated, *self.attributes.values(), *related]

    def _can_pickle_attributes(self, known: dict[str, Attribute]) -> bool:
        """False if a library has given the class an attribute that cannot be pickled."""
        if statements.is_built_by_library(self.kept) and not any(x.sent for x in known.values()):
            try:
                for attribute in self.attributes.values():
                    attribute.refresh()
            except SerializationError:
                return self.script.checks.limit is not None
        return True


def _refuse(reason: str) -> None:
    raise SerializationError(reason)


class Methods:
    """A class without its skeleton and `__init__`, for a resource that workers have built."""

    kept = None

    def __init__(self, whole: Class) -> None:
        self.whole, self.version = whole, ("methods", whole.key)

    def refresh(self) -> Needs:
        self.whole.refresh()
        attributes = self.whole.attributes.items()
        return [node for name, node in attributes if name not in (SKELETON, "__init__")]
