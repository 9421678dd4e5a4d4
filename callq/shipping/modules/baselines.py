"""A module's baseline: the outlines of its globals as its import ended. `history.py` takes it.

A module that was imported before the import hook has the outlines that it had when the hook came.
The literals in its bytecode then say what was changed even earlier.
"""

from collections import ChainMap
from collections.abc import Sequence
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

from callq.shipping.importable import Address, Missing, globals_of
from callq.shipping.modules import comparing, outlines
from callq.shipping.modules.comparing import Change
from callq.shipping.modules.outlines import Homes, Outline, Outliner
from callq.shipping.modules.watch import Watch
from callq.wire.messages import SCALARS

Changes: TypeAlias = dict[Address, list[Change]]

_OWN_OUTLINES = {*SCALARS, FunctionType, ModuleType}


class Baseline:
    """The outlines of one module's globals, and what is known of its import.

    Attributes:
        outlines: By the name of each global.
        borrowed: The homes of the objects that the module took from other globals, by id.
        sharing: The globals that took or gave those objects.
        order: When the module's import began, relative to other imports.
        is_late: Whether the module was outlined some time after its import had ended.
        seen: The changes in other modules that the import saw.
        editors: For each global, the modules whose imports changed it.
        is_repeatable: Whether the import submitted no task, so that a worker can make it.
        latest_homes: Where the module's objects, assigned ones too, lay at the last comparison.
        at_start: The changes that one queue's workers may start with, by importing the script.
    """

    def __init__(self, name: str, homes: Homes, order: int, is_late: bool) -> None:
        self.name, self._homes, self.order, self.is_late = name, homes, order, is_late
        self.values = globals_of(name)
        self.seen: Changes = {}
        self.editors: dict[str, set[str]] = {}
        self.at_start: Changes = {}
        self.latest_homes: Homes = {}
        self.is_repeatable = True
        self.outlines, outliners = self._read(outlines.digest_of, homes)
        self.borrowed = {key: home for each in outliners for key, home in each.borrowed.items()}
        self.sharing = {x for o in outliners if o.borrowed for x in (o.address, *o.elsewhere)}
        self._watch: Watch | None = None  # holds for as long as `_changes` is up to date
        self._changes: Changes = {}

    def _read(self, digest: Any, homes: Any) -> tuple[dict[str, Any], list[Outliner]]:
        found, outliners = {}, []
        for name, value in self.values.copy().items():
            if not self.has_place(name, value):
                continue
            found[name] = value
            if type(value) not in _OWN_OUTLINES and not self._is_foreign_class(value):
                outliners.append(outliner := Outliner((self.name, name), homes, digest))
                found[name] = outliner.outline(value)
                if type(found[name]) is Outline and not outliner.borrowed:
                    homes[id(value)] = (self.name, name), ()
                for key, path in outliner.opened.items():
                    homes[key] = (self.name, name), path
        return found, outliners

    def _is_foreign_class(self, value: Any) -> bool:
        return issubclass(type(value), type) and value.__module__ != self.name

    def has_place(self, name: str, value: Any) -> bool:
        """Whether changes to this global count. A submodule's attribute in its package does not."""
        is_submodule = type(value) is ModuleType and value.__name__ == f"{self.name}.{name}"
        return not is_submodule and outlines.is_a_place(name, value)

    def changes(self) -> Changes:
        """What differs now. Large data is compared only by size, since this runs around imports."""
        if self._watch is None or not self._watch.holds([self.values]):
            self.latest_homes = {}
            now, outliners = self._read(outlines.by_size, ChainMap(self.latest_homes, self._homes))
            outliners.append(whole := Outliner((self.name, ""), {}, outlines.by_size))
            whole.opened[id(self.values)] = ()
            self._watch, self._changes = Watch.of([self.values], outliners, keep=False), {}
            for name in self.outlines | now:
                old, new = self.outlines.get(name, Missing), now.get(name, Missing)
                if old is not new and (found := list(comparing.changes(old, new, exact=True))):
                    self._changes[self.name, name] = found
        return self._changes

    def absorb(self, name: str, change: Change, editor: str) -> None:
        """Makes a change part of the baseline, since importing `editor` made it."""
        self.editors.setdefault(name, set()).add(editor)
        parts, (*steps, last) = self.outlines, (name, *change.path)
        for step in steps:
            parts = parts[step].content
        value = outlines.value_at((self.name, name), change.path)
        outliner = Outliner((self.name, name), self._homes, outlines.digest_of)
        parts[last] = outliner.outline(value, change.path)  # type: ignore[index]
        self._homes |= {key: ((self.name, name), path) for key, path in outliner.opened.items()}
        if value is Missing:
            del parts[last]  # type: ignore[arg-type]
        self._watch = None

    def outline_at(self, names: Sequence[str]) -> Any:
        return outlines.outline_at(self.outlines.get(names[0], Missing), tuple(names[1:]))

    @cached_property
    def code(self) -> CodeType:
        from callq.shipping.modules import bytecode

        return bytecode.code_of(self.values.get("__spec__"))

    @cached_property
    def stores(self) -> tuple[set[str], set[str]]:
        """The globals, and the attributes, that the module's functions store to."""
        from callq.shipping.modules import bytecode

        found = [*map(bytecode.uses, bytecode.functions_in(self.code))]
        names = {name for each in found for name in each.stored_globals}
        return names, {name for each in found for name in each.stored_attributes}

    @cached_property
    def literals(self) -> dict[tuple[str, ...], Any]:
        from callq.shipping.modules import bytecode

        return bytecode.literals(self.code)

    def as_literal(self, name: str) -> Any:
        """The outline that a global would have, if all its literals were as they are written."""
        outline = self.outlines.get(name, Missing)
        if (name,) in self.literals:
            return Outliner((self.name, name), {}, outlines.digest_of).outline(self.literals[name,])
        if (
            type(outline) is not Outline
            or not issubclass(outline.kind, type)
            or not outline.content
        ):
            return outline
        parts = dict(outline.content) if outline.form is outlines.Form.PARTS else {}
        for key, part in parts.items():
            # A library may have put its own descriptor in place of a default.
            if (name, key) in self.literals and not hasattr(type(part), "__get__"):
                outliner = Outliner((self.name, name), {}, outlines.digest_of)
                parts[key] = outliner.outline(self.literals[name, key], (key,))
        return outline._replace(content=parts) if parts else outline
