"""The caller's record of the code and globals that travel by value: the nodes of a graph."""

import itertools
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from inspect import isasyncgenfunction, iscoroutinefunction
from types import CellType, FunctionType, ModuleType
from typing import Any

from callq.backend import Frame
from callq.errors import SerializationError
from callq.shipping.importable import Address, Missing, globals_of, is_named, is_own
from callq.shipping.modules.history import history
from callq.shipping.modules.plans import Planner
from callq.shipping.modules.reach import CodeBody, Place, PlannedChange, names_in
from callq.shipping.objects import imported, lazy, strings
from callq.shipping.objects.code import ANY_GLOBAL, analyse, submodules, to_bytes
from callq.shipping.objects.fingerprints import identical
from callq.shipping.objects.pickling import TooLarge
from callq.shipping.objects.shared import SharedObject
from callq.shipping.objects.stdlib import CachedFunction
from callq.shipping.script import aliases, assignments
from callq.shipping.script.aliases import Holders
from callq.shipping.script.class_nodes import Class
from callq.shipping.script.ledgers import MOST_CLASSES, MOST_ORIGINS
from callq.shipping.script.module_nodes import Code, Import, PartNode, has_state
from callq.shipping.script.picklers import GlobalPickler, Needs, Wanted
from callq.shipping.script.variables import Checks, Variable

_MOST_RECIPES = 4096
# Code that uses one of these names may leave something in the worker that outlives its task.
_LASTING_NAMES = {"state", "session", "Thread", "Timer"}
# These libraries look up names that they find in strings.
_STRING_READERS = "pandas", "patsy", "formulaic", "duckdb", "polars", "numexpr"
_serials = itertools.count(1)


class Origin:
    """One dict of globals: a script's, a notebook's, or that of a module's lambdas."""

    def __init__(self, script: "Script", values: dict[str, Any], serial: Iterator[int]) -> None:
        self.script, self.values = script, values
        name = str(values.get("__name__"))
        is_module = getattr(sys.modules.get(name), "__dict__", None) is values
        self.key = name, 0 if is_module else next(serial)
        baseline = history.baseline(name) if is_module else None
        self.is_mirrored = bool(baseline and baseline.stores[0])
        self.written: set[str] = set()  # the names that the functions sent so far assign
        self.nodes: dict[str, Global] = {}
        # By name: a worker's value older than this version is stale.
        self.rebound: dict[str, int] = {}
        # Needs nothing, but makes a call's table list this origin's rebound names.
        self.empty_node = Mentioned(self, [])

    def node(self, name: str) -> "Global":
        return self.nodes.get(name) or self.nodes.setdefault(name, Global(self, name))

    def named_by(self, value: Any) -> Needs:
        """The globals that a query or a formula among some data would look up."""
        if not any(map(sys.modules.__contains__, _STRING_READERS)):
            return []
        texts = strings.strings_in(value)
        names = {name for name, *_ in strings.names_in(texts)} if texts else ()
        return [Mentioned(self, sorted(names))] if names else []


class Mentioned:
    """Names that a string would look up, whether or not they are globals yet."""

    kept = None
    version = "mentioned"

    def __init__(self, origin: Origin, names: list[str]) -> None:
        self.origin, self._names = origin, names

    def refresh(self) -> Needs:
        origin = self.origin
        return [Wanted(origin.node(name)) for name in self._names if name in origin.values]


class Global(Variable):
    is_lasting = False  # whether code that stays in the workers may read this global
    _unimportable: Any = None  # a lazy import that failed, and is not tried at every call

    def __init__(self, origin: Origin, name: str) -> None:
        super().__init__(origin.script, (origin.key, name), origin.key[0], f"the global {name!r}")
        self.origin, self.name = origin, name

    def value(self) -> Any:
        value = self.origin.values.get(self.name, Missing)
        if type(value) is lazy.Placeholder and value is not self._unimportable:
            try:
                value = self.origin.values[self.name] = value.resolve()
            except Exception:
                self._unimportable = value
        return value

    def retire(self) -> None:
        """Records that the value last sent is no longer the caller's, so that workers drop it."""
        if self.sent is not None:
            self.origin.rebound[self.name] = self.next_version()
            self.sent = None

    def refresh(self) -> Needs:
        self.withheld = None
        if self.is_rebound():
            self.retire()
        if self.value() is Missing:
            return []  # a built-in, or a name that only workers assign
        try:
            return super().refresh()
        except SerializationError as error:
            if not isinstance(error.__cause__, TooLarge):
                self.retire()
            if self.name not in self.origin.written and not self._script.start_method:
                raise
            self.withheld = str(error)  # each worker may have its own, such as a connection
            return []

    def is_unchanged(self) -> bool:
        return super().is_unchanged() if self.sent else self.value() is Missing

    def _named_by(self, value: Any) -> Needs:
        return self.origin.named_by(value)


class Recipe:
    """A function's code, which is analysed once however many closures are made from it."""

    kept = None

    def __init__(self, origin: Origin, function: FunctionType) -> None:
        self.origin, self.code = origin, function.__code__
        self.version = "recipe", next(_serials)
        reads, self.writes, self._names, self.assigned_first = analyse(self.code)
        origin.written |= self.writes
        blob = to_bytes(assignments.marked(self.code, origin.values))
        self.arguments = blob, origin.key, origin.values.get("__package__")
        self.plain_target = *self.arguments, None, None  # with no defaults and no cells
        self.reads = [origin.node(name) for name in reads]
        # Whether this code, or something that it makes, may outlive its task in a worker.
        is_async = iscoroutinefunction(function) or isasyncgenfunction(function)
        self.may_stay = bool(self.writes or is_async or self._names & _LASTING_NAMES)
        is_open = reads or self.writes or names_in(self.code)[1]
        self.is_bare = not (is_open or strings.strings_of(function))
        self._is_dynamic = not ANY_GLOBAL.isdisjoint(reads)
        # The modules that the code last named, and the node that was made for them.
        self._code: tuple[list[Any], Needs] = [None], []
        # The number of globals, and the texts and modules read, when the needs were last found.
        self._found: tuple[Any, list[Any], Needs] = None, [], []

    def refresh(self) -> Needs:
        values = self.origin.values
        inputs = [v for node in self.reads if type(v := node.value()) in (str, ModuleType)]
        if self._found[0] != len(values) or not identical(self._found[1], inputs):
            self._found = len(values), inputs, [*self.reads, *self._implied(inputs)]
        sent = list(self.origin.nodes.values()) if self._is_dynamic else ()
        return self._found[2] + [
            Wanted(node) for node in sent if node.sent or node.name in self.origin.rebound
        ]

    def _implied(self, inputs: list[Any]) -> Needs:
        """Nodes for the globals that the code's strings name, and for its use of users' modules."""
        origin, cells = self.origin, tuple(CellType() for _ in self.code.co_freevars)
        function = FunctionType(self.code, origin.values, closure=cells)
        names = [name for name, *_ in strings.named_globals(function)]
        if self._is_dynamic:
            names += origin.values.keys() & strings.strings_of(function)
        if "__subclasses__" in self._names:  # any class of the script may then matter
            names += [name for name, x in list(origin.values.items()) if issubclass(type(x), type)]
        needs: Needs = [Wanted(origin.node(name)) for name in names if not name.startswith("__")]
        modules = [each for each in inputs if type(each) is ModuleType]
        if origin.script.planner and not identical(self._code[0], modules):
            self._code = modules, [Code(CodeBody(self.code, origin.values))]
        return needs + self._code[1]

    def submodules(self) -> Iterator[ModuleType]:
        return submodules([node.value() for node in self.reads], self._names)


class Script:
    """The nodes of one queue. Each holds its subject, so that no id is reused while it is a key."""

    start_method: str | None = None  # "spawn" or "fork", if workers start filled: see `filled.py`
    first_classes: Container[type] = ()  # the script's classes when such a queue was made

    def __init__(
        self,
        share_frame: Callable[[Frame], tuple[SharedObject, Frame]],
        planner: Planner | None,
        is_local: bool,
    ) -> None:
        """`share_frame` gives a lasting copy of a frame, and that copy's bytes.

        Workers in the caller's own process have its modules, and need no `planner`.
        """
        self.share_frame, self.planner, self.is_local = share_frame, planner, is_local
        self.checks = Checks()
        self.generation = 0  # changes whenever any node does
        self._loose_serials = itertools.count(1)
        self.holders = Holders()
        self.with_lasting_code: dict[Origin, None] = {}  # see `Global.is_lasting`
        self._modules: dict[int, Origin] = {}
        self._loose: dict[int, Origin] = {}
        self._recipes: dict[int, Recipe] = {}
        self._classes: dict[int, Class] = {}
        self._code: dict[int, Code] = {}
        self._code_by_names: dict[tuple[str, ...], Code] = {}
        self._imports: dict[Address, Import] = {}
        self._parts: dict[Address, dict[Any, PartNode]] = {}

    def clear(self) -> None:
        """Let go of every pickle, since the large ones hold memory and descriptors."""
        variables: list[Variable] = [*self._imports.values()]
        for origin in [*self._modules.values(), *self._loose.values()]:
            variables += list(origin.nodes.values())
        for node in list(self._classes.values()):
            variables += node.attributes.values()
        for variable in variables:
            variable.sent = None
        self._parts.clear()
        if self.planner:
            self.planner.clear()

    def note_change(self) -> None:
        """Makes every `tables.Shortcut` out of date."""
        self.generation = next(_serials)

    def origin(self, values: dict[str, Any]) -> Origin:
        origin = self._modules.get(id(values)) or self._loose.get(id(values))
        if origin is None:
            origin = Origin(self, values, self._loose_serials)
            origins = self._loose if origin.key[1] else self._modules
            origin = _store(origins, values, origin, MOST_ORIGINS)
        return origin

    def recipe(self, function: FunctionType) -> Recipe:
        recipe = self._recipes.get(id(function.__code__))
        if recipe is None or recipe.origin.values is not function.__globals__:
            recipe = Recipe(self.origin(function.__globals__), function)
            self._recipes.pop(id(recipe.code), None)
            _store(self._recipes, recipe.code, recipe, _MOST_RECIPES)
        return recipe

    def class_node(self, cls: type) -> Class:
        return self._classes.get(id(cls)) or _store(
            self._classes, cls, Class(self, cls), MOST_CLASSES
        )

    def place_of(self, cls: type) -> tuple[str, str] | None:
        """The module and the name under which a worker that starts filled may have this class."""
        if not self.start_method or not is_named(cls):
            return None
        outermost = vars(sys.modules[cls.__module__]).get(cls.__qualname__.partition(".")[0])
        is_script = cls.__module__ == "__main__"
        is_there = outermost in self.first_classes if is_script else self.start_method == "fork"
        return (cls.__module__, cls.__qualname__) if is_there else None

    def can_copy(self, value: Any) -> bool:
        try:
            GlobalPickler(self, [], None, with_locks=False).pack(value, copy=False)
        except Exception:
            return False
        return True

    def needs_of_resource(self, classes: Iterable[type]) -> Needs:
        needs: Needs = [self.class_node(cls).methods for cls in list(classes)]
        return needs + [origin.empty_node for origin in self.with_lasting_code]

    def import_node(self, address: Address) -> Import:
        return self._imports.get(address) or self._imports.setdefault(
            address, Import(self, address)
        )

    def part(self, planned: PlannedChange) -> PartNode:
        parts = self._parts.setdefault(planned.address, {})
        part = parts.get(planned.slot) or parts.setdefault(planned.slot, PartNode(self, planned))
        part.follow(planned)
        return part

    def drop_parts(self, places: dict[Address, Place]) -> None:
        """Let go of the pickles of those parts that these places no longer have."""
        for address in [each for each in self._parts if each in places]:
            current, parts = {each.slot for each in places[address].current()}, self._parts[address]
            self._parts[address] = {
                k: x for k, x in parts.items() if k in current or x.planned.importer
            }

    def module_code(self, definition: Any) -> list[Code]:
        """The node of an importable function, class or module. Empty unless it is the user's."""
        is_module = type(definition) is ModuleType
        module = str(definition.__name__ if is_module else definition.__module__)
        if not self.planner or not is_own(globals_of(module).get("__file__")):
            return []
        if (node := self._code.get(id(definition))) is None:
            name = str(getattr(definition, "__qualname__", "")).partition(".")[0]
            node = Code(definition, None if is_module else (module, name))
            node = _store(self._code, definition, node, _MOST_RECIPES)
        return [node]

    def code_naming(self, methods: tuple[str, ...]) -> list[Code]:
        """A node that names these methods, for a call that uses them where no bytecode shows it."""
        if not self.planner or methods == ("",):
            return []
        return [
            self._code_by_names.get(methods)
            or self._code_by_names.setdefault(methods, Code(words=methods))
        ]

    def annotated_by(self, definition: Any) -> Needs:
        """The globals that the postponed annotations of a function or a class name."""
        try:
            found = list(strings.annotation_globals(definition))
        except (ImportError, NameError):  # from 3.14 they are evaluated here, and may fail
            return []
        return [Wanted(self.origin(values).node(name[0])) for values, name in found]

    def global_of(self, obj: Any) -> Global | None:
        """The global that a function or class was defined as, if it still is."""
        values = getattr(sys.modules.get(obj.__module__), "__dict__", {})
        name = getattr(obj, "__qualname__", "")
        return self.origin(values).node(name) if values.get(name) is obj else None

    def lender_of(self, obj: Any, borrower: Variable, in_libraries: bool) -> Variable | None:
        """The variable that has already sent this object, or that should send it. Else None."""
        if type(obj) in (FunctionType, CachedFunction):
            if (
                aliases.has_own_state(obj)
                and (name := self.global_of(obj))
                and name is not borrower
            ):
                if name.is_rebound():
                    name.retire()
                return name
        elif not has_state(obj) or borrower.is_fixed:
            return None
        elif address := imported.process_wide(obj) if in_libraries else None:
            return self.import_node(address)
        elif address := imported.address_of(obj, in_libraries):
            # A module's lambdas have a copy of its globals, so that they need not import it.
            return self.import_node(address) if address[0] != borrower.module else None
        holder: Variable | None = self.holders.find(id(obj))
        return holder

    def name_of(self, obj: Any) -> str | None:
        """A name for the first global that holds the object, or None."""
        origins = [*self._modules.values(), *self._loose.values()]
        items = ((each.key, *item) for each in origins for item in list(each.values.items()))
        return next((f"{key} {name}" for key, name, value in items if value is obj), None)


def _store(cache: dict[int, Any], subject: object, node: Any, limit: int) -> Any:
    if len(cache) >= limit:
        cache.pop(next(iter(cache)), None)
    return cache.setdefault(id(subject), node)
