"""The import hook, which outlines each of the user's modules as its import ends.

That outline is the module's baseline. One that was imported before the hook has the outline that it
had when the hook came, and the literals in its bytecode say what was changed even earlier. A module
that its own package imports is outlined with that package, which a worker imports as a whole too.

The hook also compares the modules around each import, before it and after it:

- What had changed before, the import has *seen*, and a worker's import must see it too.
- What the import itself changed joins the baseline, and a worker makes that import instead.

There is one record for a process, since imports come before queues. Queues only read it.
"""

import copy
import os
import sys
import threading
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.machinery import ModuleSpec
from itertools import accumulate, count, islice
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from callq import _compat
from callq.shipping import importable
from callq.shipping.importable import Address, Missing, globals_of, installed_package, is_own
from callq.shipping.modules import comparing, outlines
from callq.shipping.modules.comparing import Action, Change
from callq.shipping.modules.outlines import Homes, Outline, Outliner
from callq.shipping.modules.watch import Watch
from callq.wire.messages import SCALARS

Changes: TypeAlias = dict[Address, list[Change]]

_MOST_NEIGHBOURS = 50  # compared around one import, or importing a large project would be quadratic
_OWN_OUTLINES = {*SCALARS, FunctionType, ModuleType}


class Baseline:
    """The outlines of one module's globals as its import ended.

    Attributes:
        outlines: By the name of each global.
        borrowed: The homes of the objects that the module took from other globals, by id.
        sharing: The globals that took or gave those objects.
        order: When the module's import began, relative to other imports.
        is_late: Whether the module was outlined some time after its import had ended.
        seen: The changes in other modules that the import saw.
        editors: For each global, the modules whose imports changed it.
        is_repeatable: Whether the import submitted no task, so that a worker can make it.
        passing: Where the module's objects, assigned ones too, lay at the last comparison.
        at_start: The changes that one queue's workers may start with, by importing the script.
    """

    def __init__(self, name: str, homes: Homes, order: int, is_late: bool) -> None:
        self.name, self._homes, self.order, self.is_late = name, homes, order, is_late
        self.values = globals_of(name)
        self.seen: Changes = {}
        self.editors: dict[str, set[str]] = {}
        self.at_start: Changes = {}
        self.passing: Homes = {}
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
            if type(value) not in _OWN_OUTLINES and not self._is_anothers_class(value):
                outliners.append(outliner := Outliner((self.name, name), homes, digest))
                found[name] = outliner.outline(value)
                if type(found[name]) is Outline and not outliner.borrowed:
                    homes[id(value)] = (self.name, name), ()
                for key, path in outliner.opened.items():
                    homes[key] = (self.name, name), path
        return found, outliners

    def _is_anothers_class(self, value: Any) -> bool:
        return issubclass(type(value), type) and value.__module__ != self.name

    def has_place(self, name: str, value: Any) -> bool:
        """Whether changes to this global count. A submodule's attribute in its package does not."""
        is_submodule = type(value) is ModuleType and value.__name__ == f"{self.name}.{name}"
        return not is_submodule and outlines.is_a_place(name, value)

    def changes(self) -> Changes:
        """What differs now. Large data is compared only by size, since this runs around imports."""
        if self._watch is None or not self._watch.holds([self.values]):
            self.passing = {}
            now, outliners = self._read(outlines.by_size, ChainMap(self.passing, self._homes))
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
        return code_of(self.values.get("__spec__"))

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


class _Import(NamedTuple):
    name: str
    order: int
    before: dict[Baseline, Changes]
    members: list[str]  # the modules of its package that it has imported


class History:
    """The baselines of a process.

    Also the finder in `sys.meta_path`, which finds nothing itself.
    """

    def __init__(self) -> None:
        self.homes: Homes = {}
        self.shared: set[Address] = set()  # globals that began with an object in common
        self._borrowed: Homes = {}  # the first home of each such object
        self.version = 0  # changes after each import
        # Imports from this order on may depend on other imports. None while none does.
        self.first_event: int | None = None
        self.running: dict[int, list[_Import]] = {}  # by thread
        self._baselines: dict[str, Baseline] = {}
        self._unrepeatable: set[str] = set()
        self._imports: dict[str, list[str]] = {}
        self._orders = count()
        self._importer: str | None = None
        self.first_folder, self.first_argv = "", list(sys.argv)  # as callq was imported

    def install(self) -> None:
        """Installs the hook.

        An installed package that imports callq is followed too, since it may make a queue and so
        become the user's.
        """
        frame: Any = sys._getframe()
        while frame and (
            _compat.is_import(frame) or importable.is_callqs(frame.f_code.co_filename)
        ):
            frame = frame.f_back
        self._importer = frame and installed_package(frame.f_code.co_filename)
        with suppress(OSError):
            self.first_folder = os.getcwd()
        self._catch_up()
        sys.meta_path.insert(0, self)

    def claim(self, packages: Iterable[str]) -> None:
        """Count these installed packages as the user's own."""
        if importable.claim(packages):
            outlines.form_of_class.cache_clear()
            self._catch_up()

    def _catch_up(self) -> None:
        """Outlines the loaded modules that have no baseline, or waits for their imports to end."""
        for name in list(sys.modules):
            values = globals_of(name)
            if name in self._baselines or not self._is_followed(values.get("__spec__")):
                continue
            if _compat.is_half_imported(sys.modules[name]):
                self._watch(values["__spec__"])
            else:
                self._outline(name, is_late=True)

    def _is_followed(self, spec: Any) -> bool:
        if not isinstance(spec, ModuleSpec) or not isinstance(file := spec.origin, str):
            return False
        is_importers = self._importer and installed_package(file) == self._importer
        return is_own(file) or bool(is_importers and file.endswith(".py"))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = importable.ask_other_finders(self, name, path, target)
        if spec is not None and self._is_followed(spec):
            if target is None:
                self._watch(spec)
            else:  # `importlib.reload`, which leaves no trace in the spec
                importable.around_execution(spec.loader, lambda _: self.importing(name))
        return spec

    def _watch(self, spec: ModuleSpec) -> None:
        _compat.on_execution(
            spec, lambda name, begins: (self._begin if begins else self._end)(name)
        )

    @contextmanager
    def importing(self, name: str) -> Iterator[None]:
        self._begin(name)
        try:
            yield
        finally:
            self._end(name)

    def package_importing(self, name: str) -> _Import | None:
        """The package of this module that this thread is importing, if there is one."""
        stack = self.running.get(threading.get_ident(), ())
        return next((each for each in stack if name.startswith(f"{each.name}.")), None)

    def _begin(self, name: str) -> None:
        self._baselines.pop(name, None)
        self._imports.pop(name, None)
        if package := self.package_importing(name):
            package.members.append(name)
            return
        before: dict[Baseline, Changes] = {}
        with suppress(Exception):  # nothing may fail the user's import
            before = {each: each.changes() for each in self._neighbours(name)}
        stack = self.running.setdefault(threading.get_ident(), [])
        stack.append(_Import(name, next(self._orders), before, []))

    def _end(self, name: str) -> None:
        stack = self.running.get(thread := threading.get_ident(), [])
        if self.package_importing(name):
            return
        # An import that began before the hook was installed is not on the stack.
        is_known = stack and stack[-1].name == name
        ended = stack.pop() if is_known else _Import(name, next(self._orders), {}, [])
        if not stack:
            self.running.pop(thread, None)
        with suppress(Exception):
            self._record(ended)
        self.version = next(self._orders)

    def _record(self, ended: _Import) -> None:
        name, order, before, members = ended
        self._house(before, [name, *members])
        # In the order that they ended, so that each object's home is the module that made it.
        for each in *filter(set(members).__contains__, list(sys.modules) if members else ()), name:
            self._outline(each, is_late=False, order=order)
        if (own := self._baselines.get(name)) is None:  # the import has failed
            return
        own.seen = {address: x for each in before.values() for address, x in each.items()}
        own.is_repeatable = name not in self._unrepeatable
        has_edited = False
        # If the module imported others.
        around = self._neighbours(name) if self.version > order else []
        since = [each for each in around if each.order > order and not each.is_late]
        for other in dict.fromkeys([*before, *since]) if own.is_repeatable else ():
            for address, found in other.changes().items():
                has_edited |= _absorb(other, address, found, own)
        own.seen = {address: self.whole_if_taken(x) for address, x in own.seen.items()}
        if own.seen or has_edited:
            self.first_event = min(order, order if self.first_event is None else self.first_event)

    def _house(self, others: Iterable[Baseline], importers: list[str]) -> None:
        """An assigned object gets a home once an import takes it, so that workers share it too."""
        changed = [each for each in others if each.changes()]
        taken = {id(x) for name in importers for x in globals_of(name).values()} if changed else ()
        for passing in (each.passing for each in reversed(changed)):  # the earliest module wins
            places = {passing[key][0] for key in passing.keys() & taken}
            self.homes |= {key: home for key, home in passing.items() if home[0] in places}

    def _outline(self, name: str, is_late: bool, order: int | None = None) -> None:
        if name != "__main__" and _has_run(name):
            order = next(self._orders) if order is None else order
            with suppress(Exception):
                self._baselines[name] = self._take(name, order, is_late)
            self.first_event = 0 if is_late else self.first_event

    def _take(self, name: str, order: int, is_late: bool) -> Baseline:
        baseline = Baseline(name, self.homes, order, is_late)
        self.shared |= baseline.sharing
        self._borrowed |= baseline.borrowed
        return baseline

    def _neighbours(self, name: str) -> list[Baseline]:
        """The modules that importing `name` is the most likely to read or change."""
        known = self._baselines
        if len(known) <= _MOST_NEIGHBOURS:
            return [each for key, each in list(known.items()) if key != name]
        nearest = [name]
        for each in islice(nearest, _MOST_NEIGHBOURS):
            nearest += (x for x in self._imported_by(each) if x in known and x not in nearest)
        most = max(_MOST_NEIGHBOURS, len(self._imported_by(name)))
        return [known[each] for each in nearest[1 : most + 1]]

    def _imported_by(self, name: str) -> list[str]:
        if name not in self._imports:
            spec = globals_of(name).get("__spec__") or importable.find(name)
            found = imports_of(code_of(spec), spec.parent or "") if spec else ()
            self._imports[name] = [module for module, _ in found]
        return self._imports[name]

    def baseline(self, name: str) -> Baseline | None:
        """None unless the module is the user's own, fully imported, and importable by a worker."""
        values = globals_of(name)
        if not is_own(values.get("__file__")) or not _has_run(name):
            return None
        if not importable.is_importable(sys.modules[name]):
            return None
        if name not in self._baselines or self._baselines[name].values is not values:
            if _compat.is_half_imported(sys.modules[name]) or self._is_running(name):
                return None
            self._outline(name, is_late=True)  # another finder was ahead of the hook
        return self._baselines.get(name)

    def at_home(self, outline: Any) -> Any:
        """For a baseline's outline of an object that another global had first: the one there."""
        is_known = type(outline) is Outline and outline.form is outlines.Form.IDENTITY
        if is_known and (home := self._borrowed.get(outline.id)):
            (module, name), path = home
            found = module in self._baselines and self._baselines[module].outlines.get(name)
            found = outlines.outline_at(found, path)
            if type(found) is Outline and found[1:3] == outline[1:3]:
                return found
        return outline

    def whole_if_taken(self, changes: list[Change]) -> list[Change]:
        """An assigned object that an import has taken must stay one object, so it goes whole."""
        first = changes[0] if changes else None
        if first and first[:2] == ((), Action.COPY) and first.outline.id in self._borrowed:
            return [first._replace(action=Action.PUT)]
        return changes

    def _is_running(self, name: str) -> bool:
        return any(each.name == name for stack in list(self.running.values()) for each in stack)

    def note_task(self) -> None:
        """Notes a submit during an import. No worker may repeat that, so its changes are sent."""
        self._unrepeatable.update(x.name for x in self.running.get(threading.get_ident(), ()))

    def changed_places(self) -> set[Address]:
        return {address for each in list(self._baselines.values()) for address in each.changes()}

    def for_workers(self, start_method: str | None) -> dict[str, Baseline]:
        """The baselines that differ for a new queue, because of how its workers start."""
        if start_method != "spawn":
            return self.as_they_are() if start_method == "fork" else {}
        found = {name: copy.copy(x) for name, x in list(self._baselines.items()) if x.changes()}
        for each in found.values():
            each.at_start = each.changes()
        return found

    def as_they_are(self) -> dict[str, Baseline]:
        """New baselines, for workers that start with the modules as they are now."""
        found = list(self._baselines.items())
        return {name: self._take(name, each.order, False) for name, each in found}

    def start_afresh(self) -> None:
        self._baselines, self.running = self.as_they_are(), {}
        self.version = next(self._orders)


def _has_run(name: str) -> bool:
    """False for a module that `LazyLoader` has not yet run."""
    kind: Any = type(sys.modules.get(name))
    return issubclass(kind, ModuleType) and kind.__getattribute__ is ModuleType.__getattribute__


def _absorb(other: Baseline, address: Address, found: list[Change], editor: Baseline) -> bool:
    """Adds an import's edits to another module's baseline. Returns whether there were any.

    A part that had already changed before the import goes on being sent, with the import's edit in
    it.
    """
    earlier = editor.seen.get(address, [])
    new = [x for x in found if not any(_is_same(x, old) for old in earlier)]
    for change in new:
        if any(overlap(change.path, old.path) for old in earlier):
            other.editors.setdefault(address[1], set()).add(editor.name)
        else:
            other.absorb(address[1], change, editor.name)
    return bool(new)


def _is_same(one: Change, other: Change) -> bool:
    return one.path == other.path and not comparing.differ(one.outline, other.outline)


def overlap(one: outlines.Path, other: outlines.Path) -> bool:
    """Whether one of these paths lies within the other."""
    return one[: len(other)] == other[: len(one)]


def code_of(spec: Any) -> CodeType:
    """A module's bytecode. It is empty if its loader has none to give."""
    with suppress(Exception):
        if type(code := spec.loader.get_code(spec.name)) is CodeType:
            return code
    return compile("", "", "exec")


def imports_of(code: CodeType, package: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each module that this code may import, with the names taken from it. Not for nested code."""
    from importlib.util import resolve_name

    from callq.shipping.modules import bytecode

    for written, taken in bytecode.imports(code):
        with suppress(ImportError):  # a relative import outside any package
            *packages, name = accumulate(resolve_name(written, package).split("."), "{}.{}".format)
            yield from ((each, ()) for each in packages)
            yield name, taken
            values = globals_of(name)
            for each in taken if "__path__" in values else ():
                if issubclass(type(values.get(each, sys)), ModuleType):
                    yield f"{name}.{each}", ()


history = History()
