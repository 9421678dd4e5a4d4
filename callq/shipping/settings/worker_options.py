"""Giving a worker's modules the settings that came with a call. `options.py` is the caller's side.

A worker sets them once it has the module, which it does not import for their sake. It remembers
what it last gave each, so that another value there is its own, and stays. An import that the caller
has made too finds the other modules as it did there.
"""

import logging
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from callq import _compat
from callq.shipping.objects import paths
from callq.shipping.objects.imported import Address
from callq.shipping.objects.paths import Missing
from callq.shipping.settings import edits, originals, places
from callq.shipping.settings.libraries import LIBRARIES, Library, Scope, module_of

Pickled: TypeAlias = dict[str, dict[str, bytes]]  # by module, then by setting
# For a module that the caller has imported: the assignments that it saw, with a pickle of any value
# that has been replaced since.
Order: TypeAlias = dict[str, dict[Address, bytes | None]]

_log = logging.getLogger("callq")


class _Given(NamedTuple):
    pickle: bytes
    value: Any  # as the library gave it back
    before: Any


class Follower:
    """A worker's side. `widest` is the widest scope that is not also the caller's."""

    def __init__(self, widest: Scope) -> None:
        self._widest = widest
        self._wanted: Pickled = {}
        self.order: Order = {}
        self._visible: dict[Address, bytes | None] | None = None  # of the user's; None is all
        self._given: dict[str, dict[str, _Given]] = {}
        self._own: set[tuple[str, str]] = set()
        self._imported: list[str] = []  # by a task, whose context and thread may since have ended
        self.is_settled = True

    def follow(self, wanted: Pickled) -> None:
        for name in wanted.keys() & {"csv", "locale", "socket"}:
            import_module(name)  # compiled code has their settings, with or without them
        self._wanted = wanted
        self.settle()

    def settle(self) -> None:
        """To be called in the worker's own context, from which each task's is copied."""
        self.is_settled = True
        while self._imported:
            self._forget_lost(self._imported.pop())
        for name in self._wanted.keys() | self._given.keys():
            if (module := module_of(name)) is not None:
                self._set(name, module)
            elif name not in LIBRARIES:
                self.is_settled = False  # loading a call may import it

    def wants(self, name: str) -> bool:
        return bool(self._within(name))

    def _within(self, package: str) -> list[str]:
        return [name for name in self._wanted if f"{name}.".startswith(f"{package}.")]

    def _library(self, name: str) -> Library:
        if places.is_of_a_library(name):
            return places.library_of({*self._wanted.get(name, ()), *self._given.get(name, ())})
        return LIBRARIES.get(name, originals.OWN_MODULE)

    def on_import(self, module: ModuleType) -> None:
        """A package's own import may set its modules' settings, so that must have ended too."""
        packages = accumulate(module.__name__.split(".")[:-1], "{}.{}".format)
        if any(_compat.is_half_imported(sys.modules.get(each)) for each in packages):
            return
        for name in filter(sys.modules.__contains__, self._within(module.__name__)):
            self._set(name, sys.modules[name])
            self._imported.append(name)
            self.is_settled = False

    def _forget_lost(self, name: str) -> None:
        library, given = self._library(name), self._given.get(name, {})
        now = library.read(sys.modules[name]) if library is not originals.OWN_MODULE else {}
        for key in given.keys() & now.keys():
            if not library.differ(now[key], given[key].before):
                del given[key]

    def _set(self, name: str, module: ModuleType) -> None:
        wanted, given = self._wanted.get(name, {}), self._given.setdefault(name, {})
        if self._visible is not None and self._library(name) is originals.OWN_MODULE:
            seen = ((key, x) for (home, key), x in self._visible.items() if home == name)
            wanted = {key: x or wanted[key] for key, x in seen if x or key in wanted}
        keys = [key for key in given if key not in wanted]  # first, as it may hold a new one
        keys += [key for key in wanted if key not in given or given[key].pickle != wanted[key]]
        if not (keys := [key for key in keys if (name, key) not in self._own]):
            return
        library = self._library(name)
        now, changed, written = library.read(module), library.changed(module), {}
        for key in [key for key in keys if library.scope(module, key) <= self._widest]:
            last, value = given.pop(key, None), now.get(key, Missing)
            if library.differ(value, last.value) if last else key in changed:
                self._own.add((name, key))
                continue
            before = last.before if last else value
            try:
                library.set(module, {key: pickle.loads(wanted[key]) if key in wanted else before})
                written[key] = before
            except Exception as error:
                _log.warning("This worker cannot take the caller's %s of %s: %s", key, name, error)
        now = library.read(module)
        given |= {k: _Given(wanted[k], now.get(k), x) for k, x in written.items() if k in wanted}

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For a while, go without those that a pipeline looks after itself."""
        if not (wanted := self._wanted):
            yield
            return
        self.follow({name: x for name, x in wanted.items() if places.is_of_a_library(name)})
        try:
            yield
        finally:
            self.follow(wanted)

    @contextmanager
    def importing(self, name: str, is_loading: bool) -> Iterator[None]:
        """One of the user's modules finds the others as it did in the caller.

        One that a task imports as it runs finds them as they are, unless the caller knows better.
        """
        outer = self._visible
        self._show(self.order.get(name, {} if is_loading else outer))
        before, is_repeated = self._assignable(), is_loading or name in self.order
        try:
            with self._undoing_changes() if is_repeated else nullcontext():
                yield
        finally:
            # What it has assigned in another module, the caller's import did too.
            for (home, key), value in self._assignable().items() if is_repeated else ():
                given = self._given.get(home, {})
                known = given[key].value if key in given else before.get((home, key), Missing)
                if value is not known and value is not before.get((home, key), Missing):
                    given.pop(key, None)
                    originals.take_as_imported(sys.modules[home], key)
            self._show(outer)

    def _of_other_libraries(self) -> list[str]:
        return list(filter(places.is_of_a_library, self._given))

    def _own_modules(self) -> list[str]:
        homes = (home for each in self.order.values() for home, _ in each)
        found = filter(originals.has_been_imported, {*self._wanted, *homes})
        return [name for name in found if self._library(name) is originals.OWN_MODULE]

    def _assignable(self) -> dict[Address, Any]:
        addresses = ((x, key) for x in self._own_modules() for key in self._wanted.get(x, ()))
        return {(name, key): paths.get(vars(sys.modules[name]), key) for name, key in addresses}

    def _show(self, visible: dict[Address, bytes | None] | None) -> None:
        self._visible = visible
        edits.show(visible)
        for name in self._own_modules():
            self._set(name, sys.modules[name])

    @contextmanager
    def keeping_given(self) -> Iterator[None]:
        """An import must not replace what came from the caller, in a library that is not listed."""
        before = {x: self._library(x).read(sys.modules[x]) for x in self._of_other_libraries()}
        yield
        for name in self._of_other_libraries():
            old = before.get(name, {})
            values = {key: old.get(key, each.value) for key, each in self._given[name].items()}
            self._library(name).set(sys.modules[name], values)

    @contextmanager
    def _undoing_changes(self) -> Iterator[None]:
        """For an import that the caller has made too. What that sets has come with the call."""
        before = {x: LIBRARIES[x].changed(sys.modules[x]) for x in _ready()}
        with self.keeping_given():
            yield
        for name in _ready():
            module, given = sys.modules[name], self._given.get(name, {})
            old = before.get(name, {key: each.value for key, each in given.items()})
            LIBRARIES[name].move(module, LIBRARIES[name].changed(module), old)


def _ready() -> list[str]:
    modules = ((name, module_of(name)) for name in LIBRARIES)
    return [name for name, each in modules if each and not _compat.is_half_imported(each)]


here = Follower(Scope.PROCESS)
