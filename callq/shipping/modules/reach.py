"""The places in the user's modules that some code can read, itself or through more code.

A place is one global. Code reaches the places that it names, in its own module and in the modules
that it names. It reaches all of a module that it uses in any other way. From a place, the search
goes on to the functions, classes and objects that the value holds. Reaching too much only sends
more.
"""

import copy
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache, cached_property, lru_cache, partial, singledispatchmethod
from inspect import getattr_static
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple, Self

from callq.shipping import importable
from callq.shipping.importable import Address, Missing, globals_of, is_own
from callq.shipping.modules import bytecode, comparing, outlines
from callq.shipping.modules.baselines import Baseline
from callq.shipping.modules.comparing import Action, Change
from callq.shipping.modules.history import history
from callq.shipping.modules.outlines import Outline, Outliner, overlap
from callq.shipping.modules.watch import Watch
from callq.shipping.objects import lazy, stdlib, strings
from callq.shipping.objects.code import ANY_GLOBAL, nested
from callq.shipping.objects.functions import cell_values
from callq.wire.messages import SCALARS

_MODULES = ModuleType, lazy.Placeholder
# What is inside each of the standard library's wrappers.
_WRAPPED: dict[type, Callable[[Any], Iterable[Any]]] = {
    classmethod: lambda each: [each.__func__],
    staticmethod: lambda each: [each.__func__],
    property: lambda each: [each.fget, each.fset, each.fdel],
    cached_property: lambda each: [each.func],
    singledispatchmethod: lambda each: [each.dispatcher],
    MethodType: lambda each: [each.__func__, each.__self__],
    partial: lambda each: [each.func, each.args, each.keywords],
    MappingProxyType: gc.get_referents,
}


class CodeBody(NamedTuple):
    """Code, and the globals that it runs with."""

    code: CodeType
    values: dict[str, Any]
    is_import: bool = False  # only the module's top level runs, and none of its functions


class PlannedChange(NamedTuple):
    """A change that may be sent."""

    address: Address
    change: Change
    is_early: bool = False
    importer: str = ""  # the module whose import saw this value, if it has been replaced since

    @property
    def slot(self) -> tuple[str, Any]:
        """The change's name in a table."""
        return self.address[0], (self.address[1], self.change.path, self.importer)


class Place:
    """A global as one queue last read it.

    Attributes:
        changes: What differs from the baseline.
        early: How a late baseline already differed from the module's literals.
        contents: The outliner, which lists what the value holds. None for an immutable value.
    """

    def __init__(self, baseline: Baseline, name: str) -> None:
        self.baseline, self.name, self.address = baseline, name, (baseline.name, name)
        self._digests: dict[int, tuple[Any, Any]] = {}
        self._read()

    def refresh(self) -> None:
        value = self._value()
        is_same = self.watch.holds([value]) if self.watch else value is self.outline
        if not is_same or (self.watch and self._home != outlines.home_of(value, history.homes)):
            self._read()
        elif self.version != history.version:
            self._compare(self.outline)

    def _value(self) -> Any:
        return self.baseline.values.get(self.name, Missing)

    def _read(self) -> None:
        outline = value = self._value()
        watch = contents = None
        is_data = value is not self.baseline.outlines.get(self.name, Missing)
        if is_data and self.baseline.has_place(self.name, value):
            known, self._digests = self._digests, {}
            if type((first := self._outliner(known)).outline(value)) is Outline:
                # The watch is made before the final outline, so no edit falls between the two.
                watch = Watch.of([value], [first], keep=True)
                outline = (contents := self._outliner(self._digests)).outline(value)
                contents.digested, contents.known = [], []
        self._compare(outline)
        self.outline, self.contents, self.watch = outline, contents, watch
        self._home = watch and outlines.home_of(value, history.homes)

    def _outliner(self, known: dict[int, tuple[Any, Any]]) -> Outliner:
        def digest(value: Any) -> Any:
            """Large data is read in full once, and again only if its size changes."""
            size, found = outlines.size_of(value), known.get(id(value))
            if found is None or found[0] != size:
                found = size, outlines.digest_of(value)
            self._digests[id(value)] = found
            return found[1]

        return Outliner(self.address, history.homes, digest)

    def _compare(self, now: Any) -> None:
        baseline = self.baseline
        old, changes, early = baseline.outlines.get(self.name, Missing), [], []
        if old is not now and baseline.has_place(self.name, self._value()):
            # The global that the object came from may have been given another since.
            is_split = type(now) is Outline and now.form is not outlines.Form.IDENTITY
            if is_split and outlines.identity(old) == now.id:
                old = history.homes.at_home(old)
                # The object had been assigned.
                old = Missing if old.form is outlines.Form.IDENTITY else old
            found = comparing.changes(old, now, exact=self.address in history.homes.shared)
            changes = history.homes.whole_if_taken(
                [x for x in found if not _is_library_descriptor(x, old)]
            )
        for path, action, _ in baseline.at_start.get(self.address, ()):
            # The workers made this change themselves, so they must be told that it is undone.
            if action is not Action.COPY and not any(overlap(path, x.path) for x in changes):
                changes.append(Change(path, action, outlines.outline_at(now, path)))
        if baseline.is_late and not callable(old):
            early = list(_early_changes(baseline.as_literal(self.name), old))
        self.changes, self.early, self.version = changes, early, history.version

    def current(self) -> Iterator[PlannedChange]:
        """The changes to send. A later change replaces an early one at or around its part."""
        for change in self.early:
            if not any(change.path[: len(later.path)] == later.path for later in self.changes):
                outline = outlines.outline_at(self.outline, change.path)
                yield PlannedChange(self.address, change._replace(outline=outline), is_early=True)
        yield from (PlannedChange(self.address, change) for change in self.changes)

    def leads_to(self) -> list[Any]:
        """The code that the value holds, except methods. A module is reached only by its names."""
        if self.contents is None:
            return [] if type(self.outline) is ModuleType else [self.outline]
        return list(self.contents.held.values())

    def edges(self) -> set[Any]:
        """A set that is equal for two readings that lead to the same code and places."""
        if self.contents is None:
            is_code = callable(self.outline) or type(self.outline) is ModuleType
            return {id(self.outline)} if is_code else set()
        methods = (id(method) for _, method in self.contents.methods)
        return {*self.contents.held, *self.contents.elsewhere, *methods}


def _early_changes(literal: Any, baseline: Any) -> Iterator[Change]:
    """The changes from a literal to a late baseline.

    Nothing shows whether a container was edited or replaced, so it counts as edited.
    """
    for change in comparing.changes(literal, baseline):
        old, new = outlines.outline_at(literal, change.path), change.outline
        is_same_kind = type(old) is type(new) is Outline and old.kind is new.kind
        if change.action is not Action.COPY:
            yield change._replace(action=Action.REFILL) if is_same_kind else change


def _is_library_descriptor(change: Change, baseline: Any) -> bool:
    """Whether a library has added a descriptor to a class, as an ORM does for a relation."""
    kind = type(change.outline)
    is_foreign = kind.__module__ not in sys.stdlib_module_names and hasattr(kind, "__get__")
    return is_foreign and outlines.outline_at(baseline, change.path) is Missing


class Reach:
    """A search for all that some code can read.

    `place` gives the queue's record of a global, if that is in one of the user's modules.

    With `methods`, only code that is named counts. A method is then not reached through its class.
    It is taken from `methods` once some reached code has its name.

    Attributes:
        bodies: The code that was reached, by id.
        methods: The methods of the classes that were reached, by name.
        words: Every global and attribute that the code names.
        modules: The globals of the user's modules that were reached.
        imported: The user's modules that the code imports as it runs.
        registrars: The modules whose imports added a dispatch case or a subclass to what is used.
    """

    def __init__(
        self,
        place: Callable[[str, str], Place | None],
        methods: dict[str, list[Any]] | None = None,
    ) -> None:
        self._place, self._waiting = place, methods
        self.places: dict[Address, Place] = {}
        self.bodies: dict[int, CodeBody] = {}
        self.methods: dict[str, list[Any]] = {}
        self.words: set[str] = set()
        self.modules: dict[str, dict[str, Any]] = {}
        self.imported: set[str] = set()
        self.registrars: set[str] = set()
        self.seen: dict[int, Any] = {}
        self._baseline = cache(history.baseline)
        self._pending: list[Any] = []
        self._classes: list[type] = []
        self._unloaded: dict[str, bool] = {}  # each with whether it is a package of the user's

    def add(self, values: Iterable[Any], addresses: Iterable[Address] = ()) -> None:
        self._pending += values
        for address in addresses:
            self._enter(*address)
        while self._pending:
            while self._pending:
                if id(value := self._pending.pop()) not in self.seen:
                    self.seen[id(value)] = value
                    self._visit(value)
            while self._classes and "__subclasses__" in self.words:
                self._register(type.__subclasses__(cls := self._classes.pop()), cls)

    def copy(self) -> Self:
        """A copy that can be added to without changing this reach."""
        other = copy.copy(self)
        vars(other).update(
            {k: x.copy() for k, x in vars(self).items() if type(x) in (dict, list, set)}
        )
        other.methods = {name: methods.copy() for name, methods in self.methods.items()}
        return other

    def name(self, words: Iterable[str]) -> None:
        new = set(words) - self.words
        self.words |= new
        waiting = self._waiting or {}
        for word in new & waiting.keys():
            # To name a property is to run its getter.
            self._pending += (x.fget if type(x) is property else x for x in waiting[word])

    def _enter(self, module: str, name: str) -> None:
        if (module, name) in self.places or (place := self._place(module, name)) is None:
            return
        self.places[module, name], self.modules[module] = place, place.baseline.values
        self._pending += place.leads_to()
        if place.contents is None:
            return
        self._take(place.contents)
        for each in place.leads_to() if place.baseline.is_late and not place.changes else ():
            # No hook saw who filled this value, but code from a later module must have been put
            # there by that module.
            home = self._baseline(str(getattr(each, "__module__", "")))
            if home and home.is_late and home.order > place.baseline.order:
                self.registrars.add(home.name)

    def _take(self, contents: Outliner) -> None:
        for address in contents.elsewhere:
            self._enter(*address)
        for name, method in contents.methods if self._waiting is None else ():
            self.methods.setdefault(name, []).append(method)
            self._pending.append(method)

    def _register(self, definitions: Iterable[Any], holder: Any) -> None:
        own = self._baseline(str(holder.__module__))
        for each in definitions:
            self._pending.append(each)
            home = self._baseline(str(getattr(each, "__module__", "")))
            if own and home and home.order != own.order:
                self.registrars.add(home.name)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is CodeBody:
            self._visit_code(value)
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is ModuleType:
            self._enter_all(vars(value))
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind not in SCALARS and kind is not str:
            for base in _WRAPPED.keys() & set(kind.__mro__):
                self._pending += _WRAPPED[base](value)
            self._visit_data(value, "")
            if callable(value):  # perhaps a cache, or a compiled function
                self._pending += kind, getattr_static(value, "__wrapped__", None)

    def _visit_data(self, value: Any, module: str) -> None:
        """Visits a value that was not reached as a global, though it may be one."""
        outliner = Outliner((module, ""), history.homes, outlines.by_size)
        outliner.outline(value)
        self._pending += outliner.held.values()
        self._take(outliner)

    def _visit_class(self, cls: type) -> None:
        if (
            is_own(globals_of(module := str(cls.__module__)).get("__file__"))
            and module != "__main__"
        ):
            self._pending += *cls.__bases__, type(cls)
            self._classes.append(cls)
            if home := outlines.home_of(cls, history.homes):
                self._enter(*home[0])
            elif issubclass(cls, Enum):
                self._pending += vars(cls).values()
            else:
                self._visit_data(cls, module)

    def _visit_function(self, function: FunctionType) -> None:
        values, cells = function.__globals__, cell_values(function.__closure__)
        if stdlib.is_dispatcher(function):
            self._register(list(vars(function)["registry"].values()), function)
        elif not is_own(values.get("__file__")):  # perhaps a library's decorator
            self._pending += *filter(callable, cells), vars(function).get("__wrapped__")
        elif values.get("__name__") != "__main__":
            self._visit_code(CodeBody(function.__code__, values))
            self._pending += *cells, *(function.__defaults__ or ()), function.__kwdefaults__

    def _visit_code(self, body: CodeBody) -> None:
        self.bodies[id(body.code)] = body
        package = body.values.get("__package__") or ""
        names, imports, texts = names_in(body.code, body.is_import, package)
        self.name(names)
        has_modules = self._enter_named(body.values, names)
        if not ANY_GLOBAL.isdisjoint(names):
            self._enter_all(body.values)
        bound: list[Any] = []  # the modules that the code's imports may bind to its variables
        for name, taken in imports:
            if name not in sys.modules:
                self._read_unloaded(name, taken)
            elif _is_user_module(module := sys.modules[name]):
                self.imported.add(name)
                self._enter_named(vars(module), frozenset(taken) or names)
                self._enter_all(vars(module) if "*" in taken else {})
                bound += filter(_is_user_module, map(vars(module).get, taken))
        bound += (sys.modules[x] for x in self.imported & names if (x, ()) in imports)
        # A string may name a module, for `import_module` or `sys.modules`.
        bound += filter(_is_user_module, map(sys.modules.get, texts))
        for module in bound:
            self._enter_named(vars(module), names)
        is_loaded = "__name__" in body.values
        for module in _used_whole(body, bound) if is_loaded and (has_modules or bound) else ():
            self._enter_all(vars(module))

    def _enter_named(self, first: dict[str, Any], names: frozenset[str]) -> bool:
        """Enters the globals with these names, here and in each user's module that they lead to.

        Returns whether there was such a module.
        """
        pending = [first]
        for values in pending:
            baseline = self._baseline(module := str(values.get("__name__")))
            present = values.keys() & (names if values is first else {*names, "__getattr__"})
            if baseline is not None and baseline.values is values:
                self.modules[module] = values
                for name in present | (baseline.outlines.keys() & names):
                    self._enter(module, name)
            found = [x for x in map(values.get, present) if type(x) in _MODULES]
            for inner in (each.__dict__ for each in map(lazy.peek, found) if _is_user_module(each)):
                pending += [] if any(inner is each for each in pending) else [inner]
        return len(pending) > 1

    def _enter_all(self, values: dict[str, Any]) -> None:
        is_new = values and self._waiting is None and id(values) not in self.seen
        if is_new and self._baseline(module := str(values.get("__name__"))):
            self.modules[module], self.seen[id(values)] = values, values
            for name, value in values.copy().items():
                if outlines.is_a_place(name, value):
                    self._enter(module, name)

    def _read_unloaded(self, name: str, taken: tuple[str, ...]) -> None:
        """Adds a module that only workers import. Any of its code may read another module."""
        if name not in self._unloaded:
            parent = name.rpartition(".")[0]
            may_be = (
                not parent or self._unloaded.get(parent) or _is_user_module(sys.modules.get(parent))
            )
            spec = importable.find(name) if may_be else None
            is_users = spec is not None and (is_own(spec.origin) or spec.origin is None)
            self._unloaded[name] = bool(spec and is_users and spec.submodule_search_locations)
            if spec and is_users:
                self._pending.append(CodeBody(bytecode.code_of(spec), {"__package__": spec.parent}))
        for each in taken if self._unloaded[name] else ():
            self._read_unloaded(f"{name}.{each}", ())


def _is_user_module(module: Any) -> bool:
    """Whether it is one of the user's modules, or a namespace package, which may hold some."""
    if type(module) is not ModuleType:
        return False
    file = vars(module).get("__file__")
    return is_own(file) if file else "__path__" in vars(module)


@lru_cache(maxsize=1 << 15)
def names_in(
    code: CodeType, is_import: bool = False, package: str = ""
) -> tuple[frozenset[str], list[tuple[str, tuple[str, ...]]], list[str]]:
    """The globals and attributes that code names, its imports, and its texts as module names."""
    pieces = list(bytecode.run_at_import(code) if is_import else nested(code))
    names = {name for each in pieces for name in each.co_names}
    if is_import:  # to define a function is not to use it
        loaded = {chain.name for each in pieces for chain in bytecode.uses(each).chains}
        names -= {x.co_name for x in code.co_consts if type(x) is CodeType} - loaded
    texts = [text for each in pieces for text in each.co_consts if type(text) is str]
    names.update(*strings.names_in(texts))
    imports = (found for each in pieces for found in bytecode.imports_of(each, package))
    absolute = [package + text if text.startswith(".") else text for text in texts]
    return frozenset(names), list(dict.fromkeys(imports)), absolute


def _used_whole(body: CodeBody, bound: list[ModuleType]) -> Iterator[ModuleType]:
    """The modules that the code uses in some other way than by naming their attributes."""
    pieces = bytecode.run_at_import(body.code) if body.is_import else nested(body.code)
    found = [bytecode.uses(each) for each in pieces]
    variables = set().union(*(each.imported_as for each in found))
    for name, is_global, steps, *_ in (chain for each in found for chain in each.chains):
        starts: list[Any] = (
            [body.values.get(name)] if is_global else bound if name in variables else []
        )
        for value in starts:
            for step in steps:
                if step == "__dict__" or not _is_user_module(value):
                    break
                value = vars(value).get(step)
            if _is_user_module(value):
                yield value
