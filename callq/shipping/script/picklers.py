"""The picklers of a queue's calls, which note the nodes that each pickle needs.

A script's classes are only referred to, and so are the script's functions among the arguments.
Their definitions travel apart, as nodes of the graph that `tables.py` walks.
"""

import sys
from collections.abc import Sequence
from concurrent.futures import Future
from types import CellType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from callq.shipping import handles
from callq.shipping.importable import goes_by_name
from callq.shipping.modules import marks
from callq.shipping.objects import (
    arrays,
    classes,
    functions,
    generators,
    identities,
    imported,
    orm,
    refusals,
    stdlib,
)
from callq.shipping.objects.fingerprints import function_parts
from callq.shipping.objects.pickling import QuickPickler
from callq.shipping.objects.shared import Shared
from callq.shipping.resources import Handle, find_resource, target_of
from callq.shipping.script import loggers, receiver
from callq.wire.messages import LARGE

if TYPE_CHECKING:
    from callq.shipping.script.graph import Script

_SIGNALS = {("threading", "Event"), ("threading", "Barrier"), ("queue", "Queue")}
_HOOKS = "__getstate__", "__reduce__", "__reduce_ex__"


class Node(Protocol):
    """Something that a call depends on."""

    @property
    def version(self) -> Any: ...

    @property
    def kept(self) -> Any:
        """What must stay alive until the call has ended, or None."""

    def refresh(self) -> Sequence["Node | Wanted"]:
        """Bring the version up to date, and return what this node needs in turn."""


class Wanted(NamedTuple):
    """A node that the call may not use at all. The node is left out if it cannot travel."""

    node: Node
    only_if_small: bool = False


Needs = list[Node | Wanted]


class KeptProxy:
    """A manager's proxy, whose object would be freed if the caller let go of it too soon."""

    version = "kept"

    def __init__(self, kept: Any) -> None:
        self.kept = kept

    def refresh(self) -> Needs:
        return []


class CallPickler(QuickPickler):
    """For arguments and shared objects."""

    # The value being pickled; if it is a module, its users say what they need of it.
    root: Any = None
    inputs: handles.Inputs | None = None  # collects the futures in the value; None refuses them

    def __init__(
        self, script: "Script", needs: Needs, threshold: int = LARGE, limit: int | None = None
    ) -> None:
        super().__init__(threshold, limit)
        self._script, self.needs = script, needs

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is FunctionType or kind is stdlib.CachedFunction:
            by_name = NotImplemented if goes_by_name(obj) else stdlib.reduce_classmethod(obj)
            if by_name is None:
                return self._reduce_function(obj)
            self.needs += self._script.module_code(obj)
            return by_name
        if issubclass(kind, type):
            if classes.goes_by_value(obj):
                return self._reduce_class(obj)
            self.needs += self._script.module_code(obj)
        elif kind is ModuleType and obj is not self.root:
            self.needs += self._script.module_code(obj)
        elif kind is CellType:
            return self._reduce_cell(obj)
        elif self.inputs is not None and issubclass(kind, Future):
            self.inputs.append(obj)
            return handles.find_result, (len(self.inputs) - 1,)
        elif kind is Shared:
            self.needs.append(shared := obj._object_for(self._script))
            return receiver.find_shared, (shared.id,)
        elif kind is Handle:
            resource, path = target_of(obj, self._script)
            self.needs += resource, *self._script.code_naming(path)
            return find_resource, (resource.key, path)
        elif (
            kind is object
            and not imported.reduce_sentinel(obj)
            and (name := self._script.name_of(obj))
        ):
            return receiver.find_sentinel, (identities.key_of_sentinel(obj, name), name)
        elif issubclass(kind, _proxy_class()):
            self.needs.append(KeptProxy(obj))
        elif reduced := orm.reduce_schema(obj) or loggers.reduce_core(obj):
            return reduced
        return super().reduce(obj)

    def _depends_on_instance(self, kind: type) -> bool:
        is_watched = str(kind.__module__).startswith(("sqlalchemy.", "loguru."))
        return is_watched or issubclass(kind, _proxy_class()) or super()._depends_on_instance(kind)

    def _reduce_class(self, cls: type) -> Any:
        self.needs.append(node := self._script.class_node(cls))
        if name := self._script.global_of(cls):
            self.needs.append(name)  # so that plain pickle can find it in the worker
        return receiver.find_class, (node.key,)

    def _reduce_cell(self, cell: CellType) -> Any:
        for value in (contents := functions.cell_values((cell,))):
            refusals.check_not_future(value)  # the function's code would still expect a future
        return functions.reduce_cell(contents)

    def _reduce_function(self, function: Any) -> Any:
        self.needs += self._script.code_naming((marks.method_name(function.__qualname__),))
        if name := self._script.global_of(function):
            self.needs.append(name)
            return receiver.find_global, name.slot
        return self._define(function)

    def _define(self, function: Any) -> Any:
        if decorated := stdlib.reduce_decorated(function):
            return decorated
        recipe, attributes = self._script.recipe(function), functions.attributes(function)
        self._note(function, recipe.code, attributes)
        given = attributes["__defaults__"], attributes["__kwdefaults__"]
        self.needs += recipe, *self._script.annotated_by(function)
        self.needs += recipe.origin.named_by([*given, functions.cell_values(function.__closure__)])
        arguments = *recipe.arguments, function.__closure__
        return receiver.new_function, arguments, attributes, None, None, functions.fill

    def _note(self, function: FunctionType, code: Any, attributes: dict[str, Any]) -> None:
        pass


class GlobalPickler(CallPickler):
    """For a global or a class attribute. `known` are objects that the worker already has.

    Attributes:
        read: Each function and cell, with the very objects that were pickled from it.
        last: The last object that the pickler met, which is the cause if pickling fails.
        may_vary: Whether pickling ran code that may give another state each time.
        random: Whether the value holds a random generator.
    """

    is_global = True
    last: Any = None
    may_vary = random = has_registry = False

    def __init__(
        self, script: "Script", known: Sequence[Any], limit: int | None, with_locks: bool
    ) -> None:
        super().__init__(script, [], LARGE, limit)
        self.memo = {id(each): (position, each) for position, each in enumerate(known)}
        self.read: list[tuple[Any, list[Any]]] = []
        self._with_locks = with_locks

    def reducer_override(self, obj: Any) -> Any:
        self.last = obj
        kind = type(obj)
        if kind is FunctionType or kind is CellType or issubclass(kind, type):
            return self.reduce(obj)
        if (kind.__module__, kind.__name__) in _SIGNALS:
            raise TypeError(
                f"a copy of a {kind.__module__}.{kind.__name__} would never hear from the "
                "caller; use one from multiprocessing.Manager()"
            )
        if self._script.start_method and arrays.is_shared(obj):
            raise TypeError("it is in shared memory, which a copy would not be; put it in initargs")
        self.random = self.random or generators.is_generator(obj)
        self.may_vary = self.may_vary or any(type(getattr(kind, h)) is FunctionType for h in _HOOKS)
        reduced = (self._with_locks and stdlib.reduce_thread_state(obj)) or None
        return reduced or arrays.reduce_without_caches(obj) or self.reduce(obj)

    def _reduce_cell(self, cell: CellType) -> Any:
        self.read.append((cell, contents := functions.cell_values((cell,))))
        return functions.reduce_cell(contents)

    def _reduce_function(self, function: Any) -> Any:
        self.has_registry = self.has_registry or stdlib.is_dispatcher(function)
        return self._define(function)

    def _note(self, function: FunctionType, code: Any, attributes: dict[str, Any]) -> None:
        held = (attributes[name] for name in ("__defaults__", "__kwdefaults__", "__dict__"))
        self.read.append((function, function_parts(code, *held)))


def _proxy_class() -> Any:
    return getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ())
