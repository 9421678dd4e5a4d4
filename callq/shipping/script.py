"""The caller's record of the code and globals that travel by value, and their pickler."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, Protocol

from callq.errors import SerializationError
from callq.shipping import arrays, classes, generators, identities, namespaces
from callq.shipping.changes import Fingerprint, Watch, cell_values, identical, outline
from callq.shipping.code import analyse, submodules
from callq.shipping.modules import goes_by_name
from callq.shipping.namespaces import MOST_CLASSES, MOST_ORIGINS, Missing
from callq.shipping.pickling import Pickler
from callq.shipping.replies import unsendable
from callq.shipping.resources import Handle, find_resource, target_of
from callq.shipping.shared import Shared
from callq.shipping.stdlib import CachedFunction, reduce_decorated
from callq.wire.messages import LARGE

_MOST_RECIPES = 4096
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)
_serials = itertools.count(1)


class Node(Protocol):
    """Something that a call depends on."""

    @property
    def version(self) -> Any: ...

    @property
    def kept(self) -> Any:
        """What must stay alive until the call has ended."""

    def refresh(self) -> Sequence["Node"]:
        """Bring the version up to date, and return what this node needs in turn."""


class Origin:
    """One dict of globals: a script's, a notebook's, or that of a module's lambdas."""

    def __init__(self, script: "Script", values: dict[str, Any], serial: Iterator[int]) -> None:
        self.script, self.values = script, values
        name = str(values.get("__name__"))
        is_module = getattr(sys.modules.get(name), "__dict__", None) is values
        self.key = name, 0 if is_module else next(serial)
        self.written: set[str] = set()  # by the functions that have been sent
        self._nodes: dict[str, Global] = {}

    def node(self, name: str) -> "Global":
        return self._nodes.get(name) or self._nodes.setdefault(name, Global(self, name))


class Variable(Watch):
    """A global or a class attribute, with what its value needed when it was last pickled."""

    random = False  # whether it holds a random generator

    def __init__(self, script: "Script", module: str, title: str) -> None:
        self._script, self._module, self.title = script, module, title
        self.needs: list[Node] = []

    def fingerprint(self, value: Any) -> Fingerprint:
        needs: list[Node] = []
        pickler = CallPickler(self._script, needs, subject=value)
        fingerprint = pickler.fingerprint(value, self.title)
        held = generators.generators_in(value, self._module) if pickler.random else ()
        self.random = any(True for _ in held)
        self.needs = needs
        return fingerprint


class Global(Variable):
    kept = None
    withheld: str | None = None  # why the value is not being sent

    def __init__(self, origin: Origin, name: str) -> None:
        super().__init__(origin.script, origin.key[0], f"the global {name!r}")
        self.origin, self.name = origin, name

    def refresh(self) -> Sequence[Node]:
        value = self.origin.values.get(self.name, Missing)
        if value is Missing and not self.version:
            return ()  # a built-in, or a name that only workers assign
        was_withheld, self.withheld = self.withheld, None
        try:
            self.observe(value)
        except SerializationError as error:
            if self.name not in self.origin.written:
                raise
            # Each worker may have a value of its own, such as a connection. The reason stands in.
            self.withheld = was_withheld or str(error)
            self.observe(self.withheld)
        if self.immutable:
            return self.needs
        needs, self.needs = self.needs, []  # found afresh each time, so hold on to nothing
        return needs

    def is_unchanged(self) -> bool:
        value = self.origin.values.get(self.name, Missing)
        return self.is_same_immutable(value) if self.version else value is Missing

    def __reduce__(self) -> Any:
        value = Missing if self.withheld else self.origin.values.get(self.name, Missing)
        arguments = self.origin.key, self.name, self.version, value, self.random
        return namespaces.bind_global, arguments


class Recipe:
    """A function's code, which is analysed once however many closures are made from it."""

    kept = None

    def __init__(self, origin: Origin, function: FunctionType) -> None:
        self.origin, self.code = origin, function.__code__
        self.version = "recipe", next(_serials)
        blob, reads, writes, self._names = analyse(self.code)
        origin.written |= writes
        self.arguments = blob, origin.key, origin.values.get("__package__")
        self.needs = [origin.node(name) for name in reads]

    def refresh(self) -> Sequence[Node]:
        return self.needs

    def submodules(self) -> Iterator[str]:
        for node in self.needs:
            yield from submodules(self.origin.values.get(node.name), self._names)


class Class:
    """A class that travels by value. Its attributes follow the same rules as globals."""

    version = 0

    def __init__(self, script: "Script", cls: type) -> None:
        self.kept, self.key = cls, identities.key_of_original(cls)
        self._script = script
        self._skeleton = Variable(script, cls.__module__, f"the class {cls.__qualname__}")
        self.variables: dict[str, Variable] = {}
        self._outline: list[Any] | None = None
        self._versions: list[int] = []

    def refresh(self) -> Sequence[Node]:
        parts: list[Any] = [*classes.virtual_subclasses(self.kept)]
        immutable = all(
            outline(value, parts) or name.startswith(("__", "_abc_"))
            for name, value in list(vars(self.kept).items())
            if name != "__slotnames__"  # pickle adds it on meeting the first instance
        )
        if not (immutable and identical(self._outline, parts)):
            self._observe()
            self._outline = parts if immutable else None
        return [node for part in (self._skeleton, *self.variables.values()) for node in part.needs]

    def _observe(self) -> None:
        if not self._skeleton.version:
            self._skeleton.observe(classes.skeleton(self.kept))
        attributes = classes.attributes(self.kept)
        self.variables = {name: self._variable(name) for name in attributes}
        for name, value in attributes.items():
            self.variables[name].observe(value)
        versions = [variable.version for variable in self.variables.values()]
        if versions != self._versions or not self.version:
            self._versions, self.version = versions, -next(_serials)

    def _variable(self, name: str) -> Variable:
        return self.variables.get(name) or Variable(
            self._script,
            self.kept.__module__,
            f"the class attribute {self.kept.__qualname__}.{name}",
        )

    def definition(self) -> Any:
        attributes = classes.attributes(self.kept)
        steps = []
        for name, value in attributes.items():
            variable = self._variable(name)
            arguments = self.key, name, variable.version, value, variable.random
            steps.append(classes.Step(namespaces.bind_attribute, *arguments))
        new = self.key, identities.worker_classes.get(self.kept), classes.skeleton(self.kept)
        state = self.key, self.version, tuple(attributes), steps
        return namespaces.new_class, new, state, None, None, namespaces.finish_class


class Kept:
    """A manager's proxy, whose object would be freed if the caller let go of it too soon."""

    version = "kept"

    def __init__(self, kept: Any) -> None:
        self.kept = kept

    def refresh(self) -> Sequence[Node]:
        return ()


class Script:
    """The nodes of one queue. Each holds its subject, so that no id is reused while it is a key."""

    def __init__(self) -> None:
        self._modules: dict[int, Origin] = {}
        self._loose: dict[int, Origin] = {}
        self._loose_serials = itertools.count(1)
        self._recipes: dict[int, Recipe] = {}
        self._classes: dict[int, Class] = {}

    def origin(self, values: dict[str, Any]) -> Origin:
        origin = self._modules.get(id(values)) or self._loose.get(id(values))
        if origin is None:
            origin = Origin(self, values, self._loose_serials)
            _store(self._loose if origin.key[1] else self._modules, values, origin, MOST_ORIGINS)
        return origin

    def recipe(self, function: FunctionType) -> Recipe:
        recipe = self._recipes.get(id(function.__code__))
        if recipe is None or recipe.origin.values is not function.__globals__:
            recipe = Recipe(self.origin(function.__globals__), function)
            _store(self._recipes, recipe.code, recipe, _MOST_RECIPES)
        return recipe

    def class_node(self, cls: type) -> Class:
        if (node := self._classes.get(id(cls))) is None:
            _store(self._classes, cls, node := Class(self, cls), MOST_CLASSES)
        return node

    def named(self, obj: Any) -> Global | None:
        """The global that a function or class was defined as, if it still is."""
        values = getattr(sys.modules.get(obj.__module__), "__dict__", {})
        name = obj.__qualname__
        return self.origin(values).node(name) if values.get(name) is obj else None

    def holds(self, obj: Any) -> bool:
        origins = [*self._modules.values(), *self._loose.values()]
        return any(obj is value for origin in origins for value in list(origin.values.values()))


def _store(cache: dict[int, Any], subject: object, node: object, limit: int) -> None:
    if len(cache) >= limit:
        cache.pop(next(iter(cache)), None)
    cache[id(subject)] = node


class CallPickler(Pickler):
    """Refers to a script's functions and classes, and lists them in `needs`.

    With `defining`, or for `subject` itself, it writes out their definitions instead.
    """

    random = False  # whether it met a random generator

    def __init__(
        self,
        script: Script,
        needs: list[Node],
        *,
        defining: bool = False,
        subject: Any = Missing,
        threshold: int = LARGE,
    ) -> None:
        super().__init__(threshold)
        self._script, self._needs = script, needs
        self._defining, self._subject = defining, subject

    def fingerprint(self, value: Any, what: str) -> Fingerprint:
        try:
            self.dump(value)
        except Exception as error:
            raise unsendable(what, "pickled", error) from error
        digests = []
        if self.buffers:
            import hashlib

            digests = [hashlib.sha256(buffer).digest() for buffer in self.buffers]
        return Fingerprint(b"".join(self.pieces), digests)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is FunctionType or kind is CachedFunction:
            return NotImplemented if goes_by_name(obj) else self._reduce_function(obj)
        if issubclass(kind, type):
            by_value = classes.goes_by_value(obj)
            return self._reduce_class(obj) if by_value else super().reducer_override(obj)
        if kind is CellType:  # an object of its own, so that closures that share one still do
            return namespaces.new_cell, (), cell_values((obj,)), None, None, namespaces.fill_cell
        if kind is Shared:
            self._needs.append(shared := obj._object_for(self._script))
            return namespaces.find_shared, (shared.id,)
        if kind is Handle:
            resource, path = target_of(obj, self._script)
            self._needs.append(resource)
            return find_resource, (resource.key, path)
        if kind is object and self._script.holds(obj):
            return namespaces.find_sentinel, (identities.key_of_original(obj),)
        if self._subject is not Missing:
            self.random = self.random or generators.is_generator(obj)
            if contents := arrays.reduce_for_comparison(obj):
                return contents
        if isinstance(obj, getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ())):
            self._needs.append(Kept(obj))
        return super().reducer_override(obj)

    def _reduce_class(self, cls: type) -> Any:
        node = self._script.class_node(cls)
        if self._defining:
            return node.definition()
        self._needs.append(node)
        if name := self._script.named(cls):
            self._needs.append(name)  # so that plain pickle can find it in the worker
        return namespaces.find_class, (node.key,)

    def _reduce_function(self, function: Any) -> Any:
        by_value = self._defining or function is self._subject
        if not by_value and (name := self._script.named(function)):
            self._needs.append(name)
            return namespaces.find_global, (name.origin.key, name.name)
        if decorated := reduce_decorated(function):
            return decorated
        recipe = self._script.recipe(function)
        self._needs.append(recipe)
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        with suppress(NameError):  # from 3.14 they are evaluated here, and may name nothing
            attributes["__annotations__"] = function.__annotations__
        arguments = *recipe.arguments, function.__closure__
        return namespaces.new_function, arguments, attributes, None, None, namespaces.fill_function
