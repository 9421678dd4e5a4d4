"""Bringing a worker up to date with the table in front of a call.

Each variable has a pickle of its own, and one pickle may need another: an instance needs its class,
whose attribute may be that instance. So loading is on demand. A class's attribute that would lead
back to a pickle that is being loaded waits until the end.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from callq.errors import ResourceError, SerializationError
from callq.shipping import handles
from callq.shipping.importable import Address, Missing
from callq.shipping.modules.comparing import Action
from callq.shipping.modules.merging import Part, View
from callq.shipping.modules.outlines import Path
from callq.shipping.objects import generators, identities, imported
from callq.shipping.objects.pickling import Body, open_pickle
from callq.shipping.objects.replies import unloadable
from callq.shipping.script import filled
from callq.shipping.script.ledgers import SKELETON, ClassCopy, Ledger, OriginKey
from callq.wire.buffers import snapshot

if TYPE_CHECKING:
    from callq.shipping.script.receiver import Receiver

# Names a variable. It is (origin key, name) for a script's global, (class key, name) for a class's
# attribute, (module, name) for an imported object, and (module, (name, path, importer)) for a
# changed part of a module's global.
Slot: TypeAlias = tuple[Any, Any]
# A part of a module's global: its slot, and the rest of `merging.Part`.
Listed: TypeAlias = tuple[Slot, int, int, bool]
# Takes a name that is the same in every worker, and the generators that a variable holds.
OnGenerators: TypeAlias = Callable[[str, list[Any]], None]

_FAILURES = ResourceError, SerializationError


class Entry(NamedTuple):
    version: int
    body: Body
    frames: Sequence[int]  # the ids of shared objects
    loans: Sequence[tuple[Slot, Sequence[int]]]  # positions in lenders' memos; -1 is the value
    # The variable's module and title, if it holds a random generator.
    random: tuple[str, str] | None


class ModuleChanges(NamedTuple):
    """A plan, as it travels. See `plans.Plan`."""

    changes: dict[Address, list[Listed]]
    seen: dict[str, list[Listed]]
    imports: list[tuple[str, bool]]
    refused: list[tuple[Address, Path, str]]  # what could not be sent, each with the reason


class Contents(NamedTuple):
    """A table. The flag on a binding or a class says whether the call requires it."""

    # Submodules to import, which `import a.b` does not bind by name.
    modules: list[str]
    module_changes: Any  # the fields of `ModuleChanges`, or None
    mirrored: list[OriginKey]  # see `receiver._Mirror`
    entries: dict[Slot, Any]
    bindings: list[tuple[Slot, bool]]
    classes: dict[int, tuple[list[str], bool]]  # by key: the attributes' names, and the flag
    rebound: dict[OriginKey, dict[str, int]]
    withheld: list[tuple[Any, str, str]]  # slots, each with why its value could not be sent
    places: dict[int, tuple[str, str]]  # the names of classes that a filled worker may have


class Loaded(NamedTuple):
    version: int
    objects: dict[int, Any]  # by position in the memo
    handles: set[Hashable]  # the handles that the pickle, or its lenders' pickles, resolved


class Update:
    """The application of one table."""

    def __init__(self, receiver: "Receiver", table: Contents) -> None:
        self._receiver, self._table = receiver, table
        self._active: list[Slot] = []
        self._visited: set[int] = set()
        self._plan = ModuleChanges(*table.module_changes or ({}, {}, [], []))

    def apply(self) -> None:
        table = self._table
        for origin in table.mirrored:
            self._receiver.namespace(origin, is_mirrored=True)
        for key, place in table.places.items():
            self._receiver.adopt_class(key, *place)
        for key, name, reason in table.withheld:
            if type(key) is int:
                self._receiver.require_own_value(key, name, reason)
        for origin, names in table.rebound.items():
            namespace = self._receiver.namespace(origin)
            for name, version in names.items():
                if 0 < namespace.applied(name) < version:
                    self._receiver.drop(origin, name)
        self._follow_modules()
        for module in table.modules:
            if module not in sys.modules:
                import_module(module)
        for slot, is_needed in table.bindings:
            with nullcontext() if is_needed else suppress(*_FAILURES):
                self.bind(slot)
        for key, (_, is_needed) in table.classes.items():
            if key not in self._receiver.classes and (key, SKELETON) not in table.entries:
                continue  # the class of a resource that this worker could not build
            with nullcontext() if is_needed else suppress(*_FAILURES):
                self.find_class(key)
                self._fill(key)

    def _follow_modules(self) -> None:
        """Applies module changes. What imports saw comes first, as loading a value may import."""
        merger = self._receiver.merger
        for module, listed in self._plan.seen.items():
            if module not in sys.modules:
                merger.seen[module] = self._view(listed)
        if any(module not in sys.modules for module, _ in self._plan.imports):
            merger.hide(self._plan.changes)  # or old parts would come back after each import
        for module, is_needed in self._plan.imports:
            try:
                import_module(module)
            except Exception as error:
                if is_needed:
                    raise SerializationError(
                        f"a worker must import {module!r}, since that changed another of your "
                        f"modules, but the import raised {error!r}; make the change in a function"
                    ) from error
        for address in self._plan.changes:
            self._give(address)

    def _give(self, address: Address) -> None:
        listed = self._plan.changes[address]
        if not any(slot in self._active for slot, *_ in listed):
            self._receiver.merger.want(address, self._view(listed).get(address, {}))
            self._receiver.drop_parts(address, self._table.entries)

    def _view(self, listed: list[Listed]) -> View:
        view: View = {}
        for slot, action, identity, is_early in listed:
            address, path = (slot[0], slot[1][0]), slot[1][1]
            part = Part(Action(action), None, identity, is_early)
            # A part that the worker owns is not loaded: its value may be large, or fail to load.
            if slot[1][2] or len(listed) > 1 or self._receiver.merger.may_need(address, path, part):
                view.setdefault(address, {})[path] = part._replace(value=self._load(slot)[-1])
        return view

    def _find(self, address: Address, spare: Any) -> Any:
        """The worker's own object, for a script that took the caller's from a module."""
        try:
            module = import_module(address[0])
        except ModuleNotFoundError:
            if spare is Missing:
                raise
            return spare
        if address in self._plan.changes:
            self._give(address)
        if not imported.has_identity(value := vars(module).get(address[1])):
            raise SerializationError(
                f"{'.'.join(address)} cannot be pickled, and importing its module does not make "
                "it; make it in each worker with a set-up, and read it through its module"
            )
        return value

    def bind(self, slot: Slot) -> None:
        if slot not in self._table.entries or slot in self._active:
            return
        if type(slot[0]) is str:
            self._load(slot)
        else:
            self._bind(self._receiver.namespace(slot[0]), slot)

    def _bind(self, ledger: Ledger, slot: Slot) -> None:
        version = self._table.entries[slot][0]
        if ledger.wants(slot[1], version):
            ledger.bind(slot[1], version, self._load(slot)[-1])

    def find_class(self, key: int) -> type:
        copies = self._receiver.classes
        if key not in copies:
            # A base may hold the class in a registry. The class is then built while that base is
            # being filled.
            cls = self._unpickle((key, SKELETON))[-1]
            if key not in copies:
                is_original = cls in identities.worker_classes
                copies[key] = ClassCopy(cls, is_original)
                if not is_original:
                    identities.copied_classes[cls] = key
        if key not in self._visited and key in self._table.classes:
            self._visited.add(key)
            self._fill(key)
        return copies[key].cls

    def _fill(self, key: int) -> None:
        copy, names = self._receiver.classes[key], self._table.classes[key][0]
        for name in names:
            is_sent = name != SKELETON and (key, name) in self._table.entries
            if is_sent and not self._must_wait((key, name)):
                self._bind(copy, (key, name))
        for name in copy.given.keys() - names:
            if copy.applied(name) and copy.is_callers(name):  # the caller has deleted it
                copy.bind(name, 0, Missing)

    def _must_wait(self, slot: Slot) -> bool:
        if not self._active:
            return False
        lenders = [lender for lender, _ in self._table.entries[slot][3]]
        return slot in self._active or any(map(self._must_wait, lenders))

    def _load(self, slot: Slot) -> dict[int, Any]:
        loaded, version = (
            self._receiver.loaded.setdefault(slot[0], {}),
            self._table.entries[slot][0],
        )
        if slot[1] not in loaded or loaded[slot[1]].version != version:
            with handles.noting() as resolved:
                objects = self._unpickle(slot)
            if type(slot[0]) is type(slot[1]) is str:
                objects = {-1: self._find(slot, objects[-1][1])}
            loaded[slot[1]] = Loaded(version, objects, resolved)
        handles.note(loaded[slot[1]].handles)
        return loaded[slot[1]].objects

    def _unpickle(self, slot: Slot) -> dict[int, Any]:
        entry = Entry(*self._table.entries[slot])
        self._active.append(slot)
        try:
            lent = [(self._load(lender), positions) for lender, positions in entry.loans]
            known = [objects[position] for objects, positions in lent for position in positions]
            frames = [snapshot(self._receiver.shared[id]()) for id in entry.frames]
            unpickler = open_pickle(entry.body, frames, known)
            value = unpickler.load()
        except Exception as error:
            if isinstance(error, _FAILURES):
                raise
            raise unloadable(self._describe(slot), error) from error
        finally:
            self._active.pop()
        memo = unpickler.memo.copy()
        objects = {n: each for n, each in memo.items() if type(each) not in (str, bytes, tuple)}
        first = Missing if entry.random else self._receiver.first_value(*slot)
        if first is not Missing and (same := filled.counterparts(value, first, known)):
            return {n: same.get(id(each), each) for n, each in (objects | {-1: value}).items()}
        if entry.random:
            own = {id(each) for position, each in objects.items() if position >= len(known)}
            held = generators.generators_in(value, entry.random[0])
            self._receiver.on_generators(" ".join(entry.random), [g for g in held if id(g) in own])
        return objects | {-1: value}

    def _describe(self, slot: Slot) -> str:
        if type(slot[0]) is int:
            return "a class of the script (which might travel if it were moved to a module)"
        return f"the global {slot[1] if type(slot[1]) is str else f'{slot[0]}.{slot[1][0]}'!r}"
