"""The import hook, which outlines each of the user's modules as its import ends.

That outline is the module's baseline (`baselines.py`). A module that its own package imports is
outlined with that package, which a worker imports as a whole too.

The hook also compares the modules around each import, before it and after it:

- What had changed before, the import has *seen*, and a worker's import must see it too.
- What the import itself changed joins the baseline, and a worker makes that import instead.

There is one record for a process, since imports come before queues. Queues only read it.
"""

import copy
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from itertools import count, islice
from types import ModuleType
from typing import Any, NamedTuple

from callq import _compat
from callq.shipping import importable
from callq.shipping.importable import Address, globals_of, installed_package, is_own
from callq.shipping.modules import comparing, outlines
from callq.shipping.modules.baselines import Baseline, Changes
from callq.shipping.modules.comparing import Change
from callq.shipping.modules.homes import HomeIndex

_MOST_NEIGHBOURS = 50  # compared around one import, or importing a large project would be quadratic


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
        self.version = 0  # changes after each import
        # Imports from this order on may depend on other imports. None while none does.
        self.first_dependent: int | None = None
        self.running: dict[int, list[_Import]] = {}  # by thread
        self._baselines: dict[str, Baseline] = {}
        self.homes = HomeIndex(self._baselines)
        self._unrepeatable: set[str] = set()
        self._imports: dict[str, list[str]] = {}
        self._orders = count()
        self._importer: str | None = None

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
        self._outline_loaded()
        sys.meta_path.insert(0, self)

    def claim(self, packages: Iterable[str]) -> None:
        """Count these installed packages as the user's own."""
        if importable.claim(packages):
            outlines.form_of_class.cache_clear()
            self._outline_loaded()

    def _outline_loaded(self) -> None:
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
        self.homes.add_taken(before, [name, *members])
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
        own.seen = {address: self.homes.whole_if_taken(x) for address, x in own.seen.items()}
        if own.seen or has_edited:
            self.first_dependent = min(
                order, order if self.first_dependent is None else self.first_dependent
            )

    def _outline(self, name: str, is_late: bool, order: int | None = None) -> None:
        if name != "__main__" and _has_run(name):
            order = next(self._orders) if order is None else order
            with suppress(Exception):
                self._baselines[name] = self._new_baseline(name, order, is_late)
            self.first_dependent = 0 if is_late else self.first_dependent

    def _new_baseline(self, name: str, order: int, is_late: bool) -> Baseline:
        baseline = Baseline(name, self.homes, order, is_late)
        self.homes.add_borrowed(baseline)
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
        from callq.shipping.modules.bytecode import code_of, imports_of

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
            return self._new_baselines() if start_method == "fork" else {}
        found = {name: copy.copy(x) for name, x in list(self._baselines.items()) if x.changes()}
        for each in found.values():
            each.at_start = each.changes()
        return found

    def _new_baselines(self) -> dict[str, Baseline]:
        """New baselines, for workers that start with the modules as they are now."""
        found = list(self._baselines.items())
        return {name: self._new_baseline(name, each.order, False) for name, each in found}

    def start_afresh(self) -> None:
        self._baselines.update(self._new_baselines())
        self.running = {}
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
        if any(outlines.overlap(change.path, old.path) for old in earlier):
            other.editors.setdefault(address[1], set()).add(editor.name)
        else:
            other.absorb(address[1], change, editor.name)
    return bool(new)


def _is_same(one: Change, other: Change) -> bool:
    return one.path == other.path and not comparing.differ(one.outline, other.outline)


history = History()
