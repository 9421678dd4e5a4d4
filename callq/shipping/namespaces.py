"""A worker's lasting copies of a script's globals and classes.

1. Functions from one script share one namespace in each worker.
2. A name that the worker has assigned is the worker's.
3. Any other name takes the caller's value when its version differs from the last applied.

Pickles from the caller call the functions at the foot of this file.
"""

import builtins
import marshal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeAlias

from callq import _compat
from callq.backend import Frame
from callq.errors import SerializationError
from callq.shipping import classes, generators, identities
from callq.shipping.code import always_assigned, analyse
from callq.shipping.pickling import load
from callq.wire.buffers import snapshot

# A module's name, and 0 or, for globals that are no module's own (as under `exec`), a serial.
OriginKey: TypeAlias = tuple[str, int]

# Code that is made afresh for each task must not pile up, so only this much is remembered.
MOST_ORIGINS = 1024
MOST_CLASSES = 1024

_CACHES = (dict, list, set)

receiver: ContextVar["Receiver"] = ContextVar("receiver")


class Missing:
    """The value of a name that is not bound."""


class Ledger:
    """What the caller last gave each name, which shows the names that the worker has taken."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.given = {name: (0, value) for name, value in values.items()}
        self.owned: set[str] = set()

    def wants(self, name: str, version: int, values: Mapping[str, Any]) -> bool:
        applied, given = self.given.get(name, (0, Missing))
        if values.get(name, Missing) is not given:
            self.owned.add(name)
        return applied != version and name not in self.owned


class Namespace(Ledger):
    def __init__(self, name: str, values: dict[str, Any]) -> None:
        values.update(__name__=name, __builtins__=builtins)
        super().__init__(values)
        self.values = values

    def bind(self, name: str, version: int, value: Any) -> None:
        self.given[name] = version, value
        if value is Missing:
            self.values.pop(name, None)
        else:
            self.values[name] = value


class ClassCopy(Ledger):
    version = 0

    def __init__(self, cls: type, is_original: bool) -> None:
        super().__init__(vars(cls))
        self.cls, self._is_original = cls, is_original

    def bind(self, name: str, version: int, value: Any) -> bool:
        if self._is_original or not self.wants(name, version, vars(self.cls)):
            return False
        if value is Missing:
            classes.remove(self.cls, name)
        else:
            classes.assign(self.cls, name, value)
        self.given[name] = version, vars(self.cls).get(name, Missing)
        return True


class Receiver:
    """Unpickles calls for one worker, from one client."""

    def __init__(self, own_process: bool) -> None:
        self._own_process = own_process
        self._main = ModuleType("__main__")
        self._namespaces: dict[OriginKey, Namespace] = {}
        self._as_imported: dict[str, dict[str, Any]] = {}
        # The globals that a module's closures assign, and the value last passed on to the module.
        self.published: dict[tuple[str, str], Any] = {}
        self.classes: dict[int, ClassCopy] = {}
        self.sentinels: dict[int, object] = {}
        self.shared: dict[int, Callable[[], Any]] = {}

    def activate(self) -> None:
        """The calls that follow are this client's."""
        receiver.set(self)
        if self._own_process:
            sys.modules["__main__"] = self._main  # where plain pickle looks for a script's names

    def namespace(self, key: OriginKey, package: str | None = None) -> Namespace:
        if (namespace := self._namespaces.get(key)) is None:
            if key[1]:
                self._namespaces.pop((key[0], key[1] - MOST_ORIGINS), None)
            values = vars(self._main) if key == ("__main__", 0) else {}
            namespace = self._namespaces[key] = Namespace(key[0], values)
        if package:
            namespace.values["__package__"] = package  # for relative imports
        return namespace

    def load_call(self, call: tuple[Any, ...], frames: Sequence[Frame]) -> tuple[Any, Any, Any]:
        table, target, args, kwargs = call
        if self.published:
            self._publish()
        if table is not None:
            self._apply(table)
        if target is None:
            fn, args, kwargs = load(args, frames)
            self._note_import(getattr(fn, "__module__", None))
        elif type(target[0]) is str:
            fn = getattr(sys.modules.get(target[0]) or import_module(target[0]), target[1])
            if target[0] not in self._as_imported:
                self._note_import(target[0])
            return fn, args, kwargs or {}
        elif type(target[0]) is tuple:
            fn = self._namespaces[target[0]].values[target[1]]
        else:
            blob, key, package, defaults, cells = target
            fn = new_function(blob, key, package, cells and tuple(map(CellType, cells)))
            fn.__defaults__ = defaults
        if type(fn) is FunctionType and (assigned := _assigned_by(fn.__code__)):
            self._claim(fn.__globals__, assigned)
        if table is not None and table[-1]:
            self._require_own(table[-1])
        return fn, args, kwargs or {}

    def _require_own(self, withheld: tuple[tuple[OriginKey, str, str], ...]) -> None:
        """A value that the caller could not pickle is not missed by a worker that has its own."""
        for key, name, reason in withheld:
            if name not in self.namespace(key).owned:
                raise SerializationError(reason)

    def _claim(self, values: dict[str, Any], names: tuple[str, ...]) -> None:
        """Assigning the very object that a name already holds, such as 0, leaves no trace."""
        for namespace in self._namespaces.values():
            if namespace.values is values:
                namespace.owned.update(names)

    def _apply(self, table: tuple[Any, ...]) -> None:
        """Bring a call's globals up to date."""
        names, class_versions, imports, body, large, _ = table
        for module in imports:
            if module not in sys.modules:
                import_module(module)
        stale = False
        for key, version in class_versions:
            stale |= key not in self.classes or self.classes[key].version != version
        for key, name, version in names:
            namespace = self.namespace(key)
            stale |= namespace.wants(name, version, namespace.values)
        if stale:
            self._forget_old_classes()
            load(body, [snapshot(self.shared[key]()) for key in large])
        for key, name, _ in names:
            if key[0] in self._as_imported and not key[1]:
                self._mirror(key, name)

    def _forget_old_classes(self) -> None:
        if len(self.classes) > MOST_CLASSES:
            local = [key for key, copy in self.classes.items() if "<" in copy.cls.__qualname__]
            for key in local[: -MOST_CLASSES // 2]:
                del self.classes[key]

    def _note_import(self, name: Any) -> None:
        if self._own_process and name not in self._as_imported and name != "__main__":
            self._as_imported[name] = dict(getattr(sys.modules.get(name), "__dict__", {}))
            self._publish()

    def _publish(self) -> None:
        """Let a module's importable functions see what its closures have assigned."""
        for (module, name), last in list(self.published.items()):
            namespace = self._namespaces[module, 0]
            value = namespace.values.get(name, last)
            assigned = value is not last and not namespace.wants(name, -1, namespace.values)
            if assigned and module in self._as_imported and module in sys.modules:
                vars(sys.modules[module])[name] = self.published[module, name] = value

    def _mirror(self, key: OriginKey, name: str) -> None:
        """Let a module's lambdas see what its importable functions have loaded in this worker."""
        real = getattr(sys.modules.get(key[0]), "__dict__", {}).get(name, Missing)
        namespace = self._namespaces[key]
        version, given = namespace.given.get(name, (0, Missing))
        if real is not self._as_imported[key[0]].get(name, Missing) and real is not Missing:
            namespace.values[name] = real
            self._as_imported[key[0]].pop(name, None)  # going back to that value is a change too
        elif type(given) is type(real) in _CACHES and not given and name not in namespace.owned:
            namespace.bind(name, version, real)  # filled here, and empty in the caller

    def forget(self, id: int) -> None:
        """Free a shared object, also from the globals that it was applied to."""
        self.unbind(getattr(self.shared.pop(id, None), "value", Missing))

    def unbind(self, value: Any) -> None:
        for namespace in self._namespaces.values():
            for name, (_, given) in list(namespace.given.items()):
                if given is value and namespace.wants(name, -1, namespace.values):
                    namespace.bind(name, 0, Missing)


_code = lru_cache(4096)(marshal.loads)
_assigned_by = lru_cache(4096)(always_assigned)


@lru_cache(4096)
def _written_by(blob: bytes) -> frozenset[str]:
    return analyse(_code(blob)).writes


def new_function(
    blob: bytes, key: OriginKey, package: str | None, closure: tuple[CellType, ...] | None
) -> FunctionType:
    here = receiver.get()
    values = here.namespace(key, package).values
    if key[0] != "__main__" and not key[1]:
        for name in _written_by(blob):
            here.published.setdefault((key[0], name), Missing)
    return FunctionType(_code(blob), values, None, None, closure)


def fill_function(function: FunctionType, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(function, name, value)


def new_cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, contents: dict[int, Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]


def new_class(key: int, workers_name: str | None, skeleton: tuple[Any, ...]) -> type:
    copies = receiver.get().classes
    if key not in copies:
        original = _compat.tracked_class(workers_name)  # this worker made it
        cls = classes.build(*skeleton) if original is None else original
        if original is None:
            identities.copied_classes[cls] = key
        copies[key] = ClassCopy(cls, original is not None)
    return copies[key].cls


def bind_attribute(key: int, name: str, version: int, value: Any, random: bool) -> None:
    copy = receiver.get().classes[key]
    if copy.bind(name, version, value) and random:
        generators.reseed_all(value, copy.cls.__module__)


def finish_class(_: type, state: tuple[int, int, tuple[str, ...], object]) -> None:
    key, version, names, _steps = state
    copy = receiver.get().classes[key]
    for name, (applied, _value) in list(copy.given.items()):
        if applied and name not in names:  # the caller has deleted it
            copy.bind(name, 0, Missing)
    copy.version = version


def bind_global(key: OriginKey, name: str, version: int, value: Any, random: bool) -> None:
    namespace = receiver.get().namespace(key)
    if namespace.wants(name, version, namespace.values):
        if random:
            generators.reseed_all(value, key[0])
        namespace.bind(name, version, value)


def find_global(key: OriginKey, name: str) -> Any:
    return receiver.get().namespace(key).values[name]


def find_class(key: int) -> type:
    return receiver.get().classes[key].cls


def find_sentinel(key: int) -> object:
    sentinel = receiver.get().sentinels.setdefault(key, object())
    identities.copied_sentinels[sentinel] = key
    return sentinel


def find_shared(key: int) -> Any:
    return receiver.get().shared[key]()
