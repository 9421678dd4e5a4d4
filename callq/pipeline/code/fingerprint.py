"""Follows a function to all the code and values that it can reach, and digests each of them."""

import builtins
import importlib
import inspect
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from callq.pipeline.code import bytecode, jit, kinds
from callq.pipeline.code.bytecode import Chain
from callq.pipeline.code.digest import Digester, checksum
from callq.pipeline.code.origins import Origins
from callq.pipeline.code.slots import Slot
from callq.shipping.importable import is_named
from callq.shipping.objects import stdlib, strings

INPUT_CODE = "the code in its inputs"
_WHOLE: list[Chain] = [()]
_FUNCTIONS = FunctionType, BuiltinFunctionType
_FUNCTION_STATE = {
    "__defaults__": "a default",
    "__kwdefaults__": "a keyword default",
    "__dict__": "an attribute",
}


class Fingerprint(Digester):
    """`parts` has a digest for each thing reached, under a label that a person can read.

    One part refers to another by its label alone, so recursion needs no care and an edit shows
    in just the part that it was made to. The search stops at any value that `name_of` can name.
    """

    def __init__(
        self, origins: Origins, name_of: Callable[[Any], str | None] | None = None
    ) -> None:
        super().__init__()
        self.origins = origins
        self.parts: dict[str, str] = {}
        self.modules: dict[str, str] = {}  # The module that each part belongs to.
        self.slots: dict[str, Slot] = {}
        self.definitions: dict[str, Any] = {}  # Functions, classes, and modules used whole.
        self.packages: set[str] = set()
        self.used: set[str] = set()  # The packages, and the standard library's modules.
        self.attributes: set[tuple[str, Chain]] = set()  # Taken from libraries' modules.
        self.references: set[str] = set()
        self.names: set[str] = set()
        self.unknown: list[str] = []  # Why the parts may be incomplete.
        self.caches: list[Any] = []
        self.uncopyable: list[Any] = []  # Objects that must never be copied.
        self.unlisted: list[tuple[FunctionType, list[str]]] = []  # Globals not named in bytecode.
        self.indirect: set[str] = set()  # Parts that only documentation and annotations lead to.
        # For each part, the parts that share an object with it.
        self.sharing: dict[str, set[str]] = {}
        self.held: set[Any] = set()  # Functions in containers, whose calls cannot be foreseen.
        # Globals that strings in the inputs may name.
        self.passed: frozenset[strings.Name] = frozenset()
        self._holders: dict[int, str] = {}
        self._name_of = name_of
        self._labels: dict[object, str] = {}
        self._taken: Counter[str] = Counter()
        self._markers: Counter[str] = Counter()
        self._pending: deque[tuple[str, Callable[[], Any]]] = deque()
        self._current = ""

    @property
    def functions(self) -> list[FunctionType]:
        """The user's functions that were reached."""
        return [x for label, x in self.definitions.items() if label.startswith("helper ")]

    @property
    def libraries(self) -> set[str]:
        """The packages that the code uses, and all that they require."""
        return self.packages.union(*(self.origins.versions(x) or () for x in self.packages))

    @property
    def has_compiled_code(self) -> bool:
        return any(map(kinds.is_compiled, self.definitions.values()))

    @property
    def starts_workers(self) -> bool:
        return not kinds.POOLS.isdisjoint(self.names)

    def follow(self, roots: list[Any], passed: Iterable[strings.Name] = ()) -> "Fingerprint":
        self.passed = frozenset(passed)
        self._add("roots", "its definition", "", partial(self.digest, roots[0]))
        self._add("brought", INPUT_CODE, "", partial(self.each, roots[1:]))
        self._drain()
        while self._reach_passed_names() or self._reach_extensions():
            self._drain()
        direct, count = set(self.parts), 0
        while count < len(self.parts):
            count = len(self.parts)
            for label, each in list(self.definitions.items()):
                self._declared(label, each)
            self._drain()
        self.indirect = self.parts.keys() - direct
        return self

    def each(self, values: Iterable[Any]) -> list[Any]:
        values = list(values)
        present = set(map(type, values))
        if not present.isdisjoint(_FUNCTIONS):
            self.held.update(each for each in values if type(each) in _FUNCTIONS)
        if str in present and not self._name_of:
            values = [self.origins.relocate(x) if type(x) is str else x for x in values]
        return super().each(values)

    def digest(self, value: Any) -> str:
        if type(value) is str and not self._name_of:
            value = self.origins.relocate(value)
        elif kinds.has_identity(value):
            first = self._holders.setdefault(id(value), self._current)
            if first not in (group := self.sharing.get(self._current, {self._current})):
                group = group | self.sharing.get(first, {first})
                self.sharing |= dict.fromkeys(group, group)
        return super().digest(value)

    def describe(self, value: Any) -> Any:
        if self._name_of and (name := self._name_of(value)):
            self.references.add(name)
            return "named", name
        if isinstance(value, ModuleType):
            self.uncopyable.append(value)
            return "module", self._whole_module(value)
        if recipe := kinds.c_recipe(value):
            return "C type", type(value).__name__, self.each(recipe[1])
        if isinstance(value, type):
            return "class", self._class(value)
        if isinstance(value, FunctionType):
            return "function", self._function(value)
        if isinstance(value, CodeType):
            return "code", bytecode.read(value).digest
        if type(value) is stdlib.CachedFunction:
            self.caches.append(value)
            return "cache", self.each([value.__wrapped__, value.cache_parameters()])
        if jit.is_jitted(value) or jit.is_vectorized(value):
            self.uncopyable.append(value)
            return "jitted", self.each([type(value), *jit.description(value)])
        if kinds.is_inert(value):
            self.uncopyable.append(value)
            return "inert", self.digest(type(value))
        if module := kinds.compiled_in(value):
            self._attributes(module, [(value.__name__,)])
            return "compiled", module.__name__.partition(".")[0], value.__name__
        return super().describe(value) if self._name_of else self._describe_live(value)

    def _describe_live(self, value: Any) -> Any:
        """Describe an object that a task uses directly. It may have state that no pickle keeps."""
        if address := kinds.process_wide(value):
            self.uncopyable.append(value)
            self._library(address[0], [address[1:]])
            return address
        if isinstance(value, PurePath) and type(value).__module__.startswith("pathlib"):
            return "path", self.each([type(value), str(value)])
        if kinds.is_marker(value, self.origins.is_own):
            # Markers differ only in identity, so each is known by where it first appeared.
            if type(value) is object:
                self.uncopyable.append(value)
            self._markers[self._current] += 1
            return self._current, self._markers[self._current], self.digest(type(value))
        if self.origins.is_own(str(type(value).__module__)):
            return super().describe(value), self.digest(getattr(value, "__dict__", None))
        return super().describe(value)

    def _add(self, identity: object, label: str, module: str, content: Callable[[], Any]) -> str:
        if identity not in self._labels:
            self._taken[label] += 1
            if self._taken[label] > 1:
                label += f" #{self._taken[label]}"
            self._labels[identity] = label
            self.modules[label] = module
            self._pending.append((label, content))
        return self._labels[identity]

    def _define(self, value: Any, label: str, module: str, content: Callable[[Any], Any]) -> str:
        label = self._add(id(value), label, module, partial(content, value))
        self.definitions[label] = value
        return label

    def _drain(self) -> None:
        while self._pending:
            self._current, content = self._pending.popleft()
            try:
                self.parts[self._current] = checksum(content())
            except Exception as error:
                self.parts[self._current] = "unknown"
                self.unknown.append(f"{self._current} cannot be examined ({error})")

    def _slot(self, slot: Slot, label: str, module: str, chains: Iterable[Chain] = _WHOLE) -> None:
        value = slot.get()
        if isinstance(value, ModuleType):
            content = partial(self.origins.short, self._attributes(value, chains))
        else:
            content = partial(self.digest, value)
        self.slots[self._add((id(slot.holder), slot.key), label, module, content)] = slot

    def _global(self, namespace: dict[str, Any], name: str, chains: Iterable[Chain]) -> None:
        module = str(namespace.get("__name__"))
        if type(value := namespace.get(name)).__name__ == "lazy_import":  # From Python 3.15.
            namespace[name] = value.resolve()  # type: ignore[union-attr]
        if name not in kinds.MODULE_BOOKKEEPING:
            label = f"value {self.origins.title(module, name)}"
            self._slot(Slot(namespace, name), label, module, chains)

    def _library(self, module: str, chains: Iterable[Chain] = ()) -> None:
        self.packages.add(package := module.partition(".")[0])
        self.used.add(kinds.public_name(package))
        for chain in sorted(chains):
            self.attributes.add((module, chain))
            self.names.update(chain[:1])
            if (name := ".".join([module, *chain[:2]])).startswith(kinds.DYNAMIC):
                self.unknown.append(f"{self._current} uses `{name.removeprefix('builtins.')}`")

    def _attributes(self, module: ModuleType, chains: Iterable[Chain]) -> str:
        """Reach only what is taken from a module, so that edits to the rest of it cost nothing."""
        name, namespace = module.__name__, vars(module)
        if not self.origins.is_own(name):
            self._library(name, chains)
            for chain in sorted(chains):
                if chain and kinds.is_patch(namespace.get(chain[0]), self.origins.is_own):
                    self._global(namespace, chain[0], _WHOLE)
        elif kinds.is_compiled(module):
            self._whole_module(module)
        else:
            for chain in sorted(chains):
                if not chain or chain[0] == "__dict__":
                    self._whole_module(module)
                    continue
                if chain[0] not in namespace and "__path__" in namespace:
                    with suppress(ModuleNotFoundError):
                        importlib.import_module(f"{name}.{chain[0]}")
                if chain[0] not in namespace:
                    self._global(namespace, "__getattr__", _WHOLE)
                self._global(namespace, chain[0], [chain[1:]])
        return name

    def _whole_module(self, module: ModuleType) -> str:
        name = module.__name__
        if self.origins.is_own(name):
            label = f"module `{self.origins.short(name)}`"
            return self._define(module, label, name, self._module_content)
        self._library(name)
        return name

    def _module_content(self, module: ModuleType) -> Any:
        if kinds.is_compiled(module):
            return Path(str(module.__file__)).read_bytes()
        names = kinds.public_globals(vars(module))
        for name in names:
            self._global(vars(module), name, _WHOLE)
        # Which submodules a package has as attributes depends on what else was imported.
        return [name for name in names if f"{module.__name__}.{name}" not in sys.modules]

    def _class(self, cls: type) -> str:
        module = str(cls.__module__)
        if not self.origins.is_own(module) and not kinds.is_generated(cls):
            self._library(module, [(cls.__name__,)])
            return f"{module}.{cls.__qualname__}"
        if kinds.is_compiled(sys.modules.get(module)):
            return f"{cls.__qualname__} in {self._whole_module(sys.modules[module])}"
        label = f"class {self.origins.title(module, cls.__qualname__)}"
        return self._define(cls, label, module, self._class_content)

    def _class_content(self, cls: type) -> Any:
        attributes = kinds.class_attributes(cls)
        if any(map(kinds.is_of_an_orm, vars(cls).values())):
            self.unknown.append(f"{self._current} is built by SQLAlchemy")
        self.held.update(x for name in attributes if type(x := vars(cls)[name]) in _FUNCTIONS)
        for name in attributes:
            label = f"attribute `{name}` of {self._current}"
            self._slot(Slot(cls, name), label, self.modules[self._current])
        return attributes, self.each([type(cls), *cls.__bases__, kinds.declarations(cls)])

    def _function(self, function: FunctionType) -> str:
        stated, module = str(function.__module__), str(function.__globals__.get("__name__"))
        if not self.origins.is_own(stated) and is_named(function):
            self._library(stated, [(function.__name__,)])
            return f"{stated}.{function.__qualname__}"
        if self.origins.is_own(module):
            label = f"helper {self.origins.title(module, function.__code__.co_qualname)}"
            return self._define(function, label, module, self._function_content)
        self._library(module)
        label = f"the decorator of {self.origins.title(stated, function.__qualname__)}"
        return self._define(function, label, stated, self._wrapper_content)

    def _wrapper_content(self, function: FunctionType) -> Any:
        """Describe a function that a library made, most often as a wrapper of one of the user's."""
        if stdlib.is_dispatcher(function):
            return self.digest(vars(function)["registry"])
        cells = [Slot(cell, "cell_contents").get() for cell in function.__closure__ or ()]
        state = [getattr(function, name) for name in _FUNCTION_STATE]
        return self.each([function.__code__, *cells, *state])

    def _function_content(self, function: FunctionType) -> Any:
        label, module = self._current, self.modules[self._current]
        reading = bytecode.read(function.__code__)
        self.names |= reading.names
        for name in sorted(reading.names & kinds.DYNAMIC_ATTRIBUTES):
            self.unknown.append(f"{label} uses `{name}`")
        for name, chains in reading.globals.items():
            self._global(function.__globals__, name, chains)
            if name not in function.__globals__ and hasattr(builtins, name):
                self._attributes(builtins, [(name,)])
        self._reach_unlisted(function, _unlisted_globals(function, reading))
        for statement in reading.imports:
            self._import(statement, function, reading)
        for name, part in _FUNCTION_STATE.items():
            self._slot(Slot(function, name), f"{part} of {label}", module)
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            chains = reading.locals.get(name, set())
            self._slot(Slot(cell, "cell_contents"), f"`{name}` in {label}", module, chains)
        # Closures may share a cell, which then has the label that the first of them gave it.
        labels = [self._labels[id(cell), "cell_contents"] for cell in cells]
        return reading.digest, function.__name__, labels

    def _reach_unlisted(self, function: FunctionType, names: Iterable[strings.Name]) -> None:
        namespace = function.__globals__
        if names := [each for each in names if not kinds.is_pipeline(namespace[each[0]])]:
            self.unlisted.append((function, [each[0] for each in names]))
        for name, *chain in names:
            self._global(namespace, name, [tuple(chain)])

    def _reach_passed_names(self) -> bool:
        """A formula is looked up where it is used, which need not be where it was written."""
        functions = self.functions
        names = self.passed.union(*(strings.names_in(strings.strings_of(x)) for x in functions))
        variables = {name for each in functions for name in each.__code__.co_varnames}
        for each in functions if names else ():
            found = (x for x in names if x[0] in each.__globals__ and x[0] not in variables)
            self._reach_unlisted(each, sorted(found))
        return bool(self._pending)

    def _reach_extensions(self) -> bool:
        """Reach accessors, which a library finds by name, as pandas finds `frame.geo`."""
        for name, value in kinds.extensions(self.names, self.origins.is_own):
            self._add(name, f"`{name}`", value.__module__, partial(self.digest, value))
        return bool(self._pending)

    def _import(
        self, statement: bytecode.Import, function: FunctionType, reading: bytecode.Reading
    ) -> None:
        uses = (table.get(statement.variable, ()) for table in (reading.locals, reading.globals))
        chains = [statement.path + chain for chain in set().union(*uses) or _WHOLE]
        first = statement.module if statement.fromlist else statement.module.partition(".")[0]
        if not statement.level and not self.origins.is_own(statement.module):
            # Not imported here, since the import may be slow or absent.
            self._library(first, chains)
            return
        # Once the module exists, its parts change the fingerprint.
        with suppress(ModuleNotFoundError):
            namespace, fromlist = function.__globals__, statement.fromlist
            module = __import__(statement.module, namespace, {}, fromlist, statement.level)
            self._attributes(module, chains)

    def _declared(self, label: str, definition: Any) -> None:
        """Add a class's annotations, and any docstring or annotation if the code asks for them."""
        is_asked, module = self.names & kinds.INTROSPECTION, self.modules[label]
        if is_asked:
            title = f"the documentation of {label}"
            self._add(title, title, module, partial(self._documentation, definition))
        if is_asked or isinstance(definition, type):
            title = f"the annotations of {label}"
            self._add(title, title, module, partial(self._annotations, definition))

    def _annotations(self, definition: Any) -> None:
        for namespace, (name, *chain) in strings.annotation_globals(definition):
            self._global(namespace, name, [tuple(chain)])

    def _documentation(self, definition: Any) -> Any:
        if not isinstance(definition, FunctionType):
            return self.digest(definition.__doc__)
        texts = bytecode.read(definition.__code__).strings
        return self.each([definition.__doc__, texts, inspect.get_annotations(definition)])


def _unlisted_globals(function: FunctionType, reading: bytecode.Reading) -> list[strings.Name]:
    """The globals that a function may use although its bytecode does not name them."""
    if reading.globals.keys() & {"globals", "eval", "exec"} or {"sys", "modules"} <= reading.names:
        return [(name,) for name in kinds.public_globals(function.__globals__)]
    return strings.named_globals(function)


def fingerprint(
    origins: Origins,
    roots: list[Any],
    packages: Iterable[str] = (),
    passed: Iterable[strings.Name] = (),
    kind: Callable[[Origins], Fingerprint] = Fingerprint,
) -> Fingerprint:
    """The reach of `roots`, with a part for each installed package in it or in `packages`."""
    loaded = len(sys.modules)
    reach = kind(origins).follow(roots, passed)
    if len(sys.modules) != loaded:  # A module imported on the way may have changed what was seen.
        reach = kind(origins).follow(roots, passed)
    reach.parts["Python's version"] = checksum(sys.version_info[:2])
    reach.packages = {name for name in (*reach.packages, *packages) if origins.versions(name)}
    for name in sorted(reach.packages):
        reach.parts[f"package `{name}`"] = checksum(origins.versions(name))
    return reach
