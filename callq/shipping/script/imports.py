"""The nodes for what a worker imports itself: a module's code, and the objects that it uses."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from callq.shipping.objects import imported, paths
from callq.shipping.objects.changes import is_frozen
from callq.shipping.objects.pickling import TooLarge
from callq.shipping.objects.stdlib import LOCKS
from callq.shipping.script.aliases import Loan
from callq.shipping.script.references import Needs, Wanted
from callq.shipping.script.variables import Attempt, Variable, Watch
from callq.shipping.settings import constants, history, merging, outside

if TYPE_CHECKING:
    from callq.shipping.script.graph import Script


class Import(Variable):
    """An object that a script took from a module. Its pickle is for `merging.adopt`."""

    with_locks = False  # what holds a lock is a resource, of which each worker has its own

    def __init__(self, script: "Script", address: imported.Address) -> None:
        super().__init__(script, address, address[0], f"the global {'.'.join(address)!r}")

    def value(self) -> Any:
        return imported.value_at(self.slot)

    def is_rebound(self) -> bool:
        return False  # it stands for whatever the module holds

    def _positions(self, check: Attempt | Watch, objects: list[Any]) -> list[int | None]:
        return [-1 if each is self.value() else None for each in objects]

    def _borrow(self, objects: list[Any], is_root: bool) -> list[Loan]:
        return [] if is_root else super()._borrow(objects, is_root)

    def _dump(self, value: Any, loans: list[Loan]) -> Attempt:
        dump, (module, key) = super()._dump, self.slot
        constants.note_edit(self.slot)
        changes = outside.survey().changes(module) if module in outside.survey().specs else ()
        editors = sorted({x.module for x in changes if x.key == key and not x.function})
        if merging.is_named_code(value):
            return dump((merging.Unsent, editors), loans)
        attempt = dump((merging.sendable(value, lambda _: True), editors), loans)
        if attempt.error is None or isinstance(attempt.error, TooLarge):
            return attempt
        outline = merging.sendable(value, lambda part: not dump(part, loans).error)
        return dump((outline, editors), loans)

    def _lasting_members(self, value: Any, attempt: Attempt) -> dict[int, int]:
        return {}


class ModuleCode:
    """Importable code. It needs those objects of its modules that the caller may have changed."""

    kept = None
    version = "module code"

    def __init__(self, script: "Script", roots: list[Any], names: frozenset[str]) -> None:
        self._script, self._roots = script, roots  # held, so that their ids stay theirs
        reach = imported.Reach(roots, names)
        self.modules, self._words, self._functions = [*reach.modules], reach.words, reach.functions
        outside.run_by_tasks.update(reach.functions)
        for values in reach.modules.values():
            constants.note_use(values)
        if used := list(filter(has_state, reach.objects)):
            imported.index.update(reread=not script.checks.has_reread)
            script.checks.has_reread = bool(script.checks.active)
        self._objects = [found for each in used if (found := imported.address_of(each, False))]
        is_late = any(map(history.changes_before, self.modules))
        self.reads_data = bool(self._objects or is_late) or any(
            paths.is_data(name, values[name]) or paths.is_class_of(module, values[name])
            for module, values in reach.modules.items()
            for name in reach.words & values.keys()
        )
        self._sizes = -1, -1
        self._names: list[tuple[str, imported.Address]] = []  # that the script has for them
        self._changed: list[imported.Address] = []

    def refresh(self) -> Needs:
        if not self.reads_data:
            return []
        values = getattr(sys.modules.get("__main__"), "__dict__", {})
        if self._sizes != (sizes := (len(values), len(constants.news))):
            own = {id(imported.value_at(each)): each for each in self._objects}
            self._names = [(name, own[id(x)]) for name, x in list(values.items()) if id(x) in own]
            changed = {*self._edited(own), *self._merged(), *self._computed_from()}
            self._changed, self._sizes = sorted(changed), sizes
        if not (self._names or self._changed):
            return []
        held = (each for name, each in self._names if values.get(name) is imported.value_at(each))
        return [Wanted(self._script.import_node(each)) for each in (*held, *self._changed)]

    def _edited(self, own: dict[int, imported.Address]) -> Iterator[imported.Address]:
        """What this code does to an object, or importing it does, a worker does too.

        The rest of its modules is most often more code for workers, so there a hint is not enough.
        """
        survey = outside.survey()
        repeated = {*self._functions, *((module, "") for module in self.modules)}
        repeated.discard((outside.SCRIPT, ""))
        for module in {*self.modules, *(home for home, _ in self._objects)} - {outside.SCRIPT}:
            for key, how, by, function, *_ in survey.changes(module):
                is_hint = how != "edits" and by in self.modules and by not in survey.entry_points
                address = own.get(id(imported.value_at((module, key))))
                if address and not ("assign" in how or is_hint or (by, function) in repeated):
                    yield address

    def _computed_from(self) -> Iterator[imported.Address]:
        """The objects that were changed before one of these modules was imported."""
        for module in self.modules:
            for (home, key), earlier in history.changes_before(module).items():
                is_merged = home in constants.in_use and key in constants.in_use[home].merged
                if is_merged or (earlier.is_edit and has_state(imported.value_at((home, key)))):
                    yield home, key

    def _merged(self) -> Iterator[imported.Address]:
        for module in constants.in_use.keys() & self.modules:
            keys = list(constants.in_use[module].merged)
            yield from ((module, key) for key in keys if key.partition(".")[0] in self._words)


def has_state(value: Any) -> bool:
    """Whether a copy of it could come to differ from it."""
    return imported.has_identity(value) and (type(value) in LOCKS or not is_frozen(value))
