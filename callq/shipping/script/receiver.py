"""Unpacking calls in a worker.

`Receiver.load_call` is the counterpart of `calls.Sender.pack_call`. The caller's pickles call the
functions at the foot of this file.
"""

import marshal
import sys
from collections.abc import Callable, Container, Hashable, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from importlib import import_module
from itertools import islice
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from callq import _compat
from callq.backend import Frame
from callq.errors import SerializationError
from callq.shipping import handles
from callq.shipping.importable import Address, Missing
from callq.shipping.modules import merging
from callq.shipping.objects import identities
from callq.shipping.objects.code import analyse
from callq.shipping.objects.pickling import load
from callq.shipping.objects.shared import SharedCopy
from callq.shipping.script import assignments
from callq.shipping.script.filled import Filled, module_global
from callq.shipping.script.ledgers import (
    MOST_CLASSES,
    MOST_ORIGINS,
    SKELETON,
    ClassCopy,
    Namespace,
    OriginKey,
)
from callq.shipping.script.updates import Contents, Loaded, ModuleChanges, OnGenerators, Update
from callq.shipping.settings import worker_surroundings

_CACHES = (dict, list, set)
_SUSPENDS = 0x20 | 0x80 | 0x200  # the flags of a generator, a coroutine and an async generator
_CALL = compile("_callq_task()", "<script>", "eval")

current: ContextVar["Receiver"] = ContextVar("receiver")


class Common:
    """What all the receivers of one worker share."""

    def __init__(self, own_process: bool, on_rebind: Callable[[], None]) -> None:
        """`on_rebind` is called before a variable that has a value is given another."""
        self.own_process, self.on_rebind = own_process, on_rebind
        self.follower = (
            worker_surroundings.here
            if own_process
            else worker_surroundings.for_in_process_worker(False)
        )
        self.merger = merging.here if own_process else merging.Merger()
        self.shared: dict[int, SharedCopy] = {}
        self.as_imported: dict[str, dict[str, Any]] = {}  # modules' globals, before any task
        self.active: Receiver | None = None


class _Mirror(dict[str, Any]):
    """The globals of a module's lambdas, which are a copy so that they need not import it.

    If the module's functions assign globals, each read first brings the copy and the module into
    step.
    """

    def __init__(self, align: Callable[[str], None]) -> None:
        self._align = align

    def __getitem__(self, name: str) -> Any:
        self._align(name)
        return super().__getitem__(name)


class Receiver:
    """Unpickles one script's calls for one worker, and owns what they leave there."""

    def __init__(
        self, common: Common, on_generators: OnGenerators, start_method: str | None = None
    ) -> None:
        self._common, self.on_generators = common, on_generators
        self.own_process, self.shared = common.own_process, common.shared
        self.merger = common.merger
        is_fork = start_method == "fork"
        self.main = sys.modules["__main__"] if is_fork else ModuleType("__main__")
        self.filled = Filled(is_fork) if start_method else None
        self._namespaces: dict[OriginKey, Namespace] = {}
        self._last: tuple[Any, Contents] | None = None  # the table that was last applied
        self._as_imported = common.as_imported
        # The globals that a module's closures assign, and the value last passed on to the module.
        self.published: dict[tuple[str, str], Any] = {}
        # The namespaces in which code may leave assignment marks.
        self.writers: dict[OriginKey, Namespace] = {}
        self.update: Update | None = None
        self.loaded: dict[Any, dict[Any, Loaded]] = {}  # by the two halves of a slot
        self.classes: dict[int, ClassCopy] = {}
        self.sentinels: dict[int, object] = {}

    def activate(self) -> None:
        """Makes this the receiver of the calls that follow."""
        current.set(self)
        if self._common.active is not self:  # another script may have given a module its values
            self._common.active, self._last = self, None
        if self.own_process:
            sys.modules["__main__"] = self.main  # where plain pickle looks for a script's names

    def namespace(
        self, key: OriginKey, package: str | None = None, is_mirrored: bool = False
    ) -> Namespace:
        if (namespace := self._namespaces.get(key)) is None:
            for kept in (self._namespaces, self.writers, self.loaded) if key[1] else ():
                kept.pop((key[0], key[1] - MOST_ORIGINS), None)
            values = vars(self.main) if key == ("__main__", 0) else {}
            if self.filled and (own := self.filled.globals_of(key, self.main)) is not None:
                values = own
            elif is_mirrored and self.own_process:
                values = _Mirror(partial(self._align, key))
            namespace = self._namespaces[key] = Namespace(key[0], values)
        if package:
            namespace.values["__package__"] = package  # for relative imports
        return namespace

    def assigned(self) -> list[tuple[str, str, Any]]:
        """The module, name and value of each global that the worker has assigned."""
        return [
            (key[0], name, value)
            for key, namespace in self._namespaces.items()
            for name, value in list(namespace.values.items())
            if not name.startswith(("__", "<")) and not namespace.is_callers(name)
        ]

    def load_call(self, call: tuple[Any, ...], frames: Sequence[Frame]) -> tuple[Any, Any, Any]:
        if len(call) == 2:
            return self._load_with_results(call[0], call[1], frames)
        surroundings, table, target, args, kwargs = call
        if surroundings != (follower := self._common.follower).applied:
            self._follow(surroundings)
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
        elif type(target[0]) is tuple:
            fn = self._namespaces[target[0]].values[target[1]]
        else:
            blob, key, package, defaults, cells = target
            fn = new_function(blob, key, package, cells and tuple(map(CellType, cells)))
            fn.__defaults__ = defaults
        if args is None:
            args, kwargs = load(kwargs, frames)
        if not follower.options.is_settled:
            follower.options.settle()
        if table is not None and "polars" in sys.modules and _returns_at_once(fn):
            return partial(_call_from_script_frame, vars(self.main), fn), args, kwargs or {}
        return fn, args, kwargs or {}

    def _load_with_results(
        self, call: Any, inputs: Any, frames: Sequence[Frame]
    ) -> tuple[Any, Any, Any]:
        """Loads the futures' results, then the call, so that its globals and settings win."""
        own, results = len(frames) - sum(count for _, count in inputs), []
        unread = iter(frames[own:])
        for packed, count in inputs:
            results += self.load_call(packed, list(islice(unread, count)))[1]
        token = handles.results.set(results)
        try:
            return self.load_call(call, frames[:own])
        finally:
            handles.results.reset(token)

    def _follow(self, surroundings: bytes | None) -> None:
        place, settings, declared, changed = (
            marshal.loads(surroundings) if surroundings else (None, {}, {}, ())
        )
        if stale := self.merger.stale(changed):
            self._common.on_rebind()
            self._last = None
        for address in stale:
            self.merger.forget(address)
            self.drop_parts(address, ())
        self._common.follower.follow(surroundings, place, settings, declared)

    def drop_parts(self, address: Address, kept: Container[Any]) -> None:
        """Free the values that a module's global was given, apart from those in these slots."""
        loaded = self.loaded.get(module := address[0], {})
        for key in [key for key in loaded if type(key) is tuple and key[0] == address[1]]:
            if (module, key) not in kept:
                del loaded[key]

    def _apply(self, message: bytes | int) -> None:
        """Bring a call's globals up to date."""
        if self._last is None or self._last[0] != message:
            self._last = None
            blob = self.shared[message]() if isinstance(message, int) else message
            self._update(table := Contents(*marshal.loads(blob)))
            self._last = message, table
        table = self._last[1]
        for (key, name), _ in table.bindings:
            if key[0] in self._as_imported and not key[1]:
                self._mirror(key, name)
        for key, name, reason in table.withheld:
            self._collect_marks()
            self.require_own_value(key, name, reason)
        for address, path, reason in table.module_changes[-1] if table.module_changes else ():
            if not self.merger.has_its_own(address, path):
                raise SerializationError(reason)

    def require_own_value(self, owner: Any, name: str, reason: str) -> None:
        """For a variable that the caller could not send: raises unless the worker has a value."""
        ledger = self.classes.get(owner) if type(owner) is int else self.namespace(owner)
        if self.filled and isinstance(ledger, Namespace) and name not in ledger.given:
            ledger.bind(name, 0, module_global(owner, name))
        if ledger is not None and (name == SKELETON or not ledger.is_callers(name)):
            return
        if self.first_value(owner, name) is Missing:
            raise SerializationError(reason)

    def first_value(self, owner: Any, name: str) -> Any:
        """What a filled worker started with, if the variable still holds that. Else Missing."""
        ledger = self.classes.get(owner) or self._namespaces.get(owner)
        return ledger.first_value(name) if self.filled and ledger else Missing

    def adopt_class(self, key: int, module: str, name: str) -> None:
        """Gives this key to the class of that name, if the worker started with one."""
        self.namespace((module, 0))
        if self.filled is None or key in self.classes:
            return
        if (cls := self.filled.take_class(module, name)) is not None:
            self.filled.keep(vars(cls))
            self.classes[key], identities.copied_classes[cls] = ClassCopy(cls, False), key

    def _update(self, table: Contents) -> None:
        self._collect_marks()
        if self._would_rebind(table):
            self._common.on_rebind()
        if len(self.classes) > MOST_CLASSES:
            local = [key for key, copy in self.classes.items() if "<" in copy.cls.__qualname__]
            for key in local[: -MOST_CLASSES // 2]:
                del self.classes[key]
                self.loaded.pop(key, None)
        try:
            self.update = Update(self, table)
            self.update.apply()
        finally:
            self.update = None

    def _would_rebind(self, table: Contents) -> bool:
        for (owner, name), entry in table.entries.items():
            if (loaded := self.loaded.get(owner, {}).get(name)) and loaded.version != entry[0]:
                return True
        changes = ModuleChanges(*table.module_changes).changes if table.module_changes else {}
        paths = {address: [slot[1][1] for slot, *_ in x] for address, x in changes.items()}
        return any(map(self.merger.lacks, paths, paths.values()))

    def _collect_marks(self) -> None:
        for namespace in self.writers.values():
            for holder, name in assignments.collect(namespace.values):
                key = identities.key_of_copy(holder) if isinstance(holder, type) else None
                if holder is None:
                    namespace.owned.add(name)
                elif key in self.classes:
                    self.classes[key].owned.add(name)

    def _note_import(self, name: Any) -> None:
        if self.own_process and name not in self._as_imported and name != "__main__":
            self._as_imported[name] = dict(getattr(sys.modules.get(name), "__dict__", {}))
            self._publish()

    def _publish(self) -> None:
        """Let a module's importable functions see what its closures have assigned."""
        for (module, name), last in list(self.published.items()):
            namespace = self._namespaces[module, 0]
            value = namespace.values.get(name, last)
            assigned = value is not last and not namespace.is_callers(name)
            if assigned and module in self._as_imported and module in sys.modules:
                vars(sys.modules[module])[name] = self.published[module, name] = value

    def _align(self, key: OriginKey, name: str) -> None:
        if (module := sys.modules.get(key[0])) and not _compat.is_half_imported(module):
            self._note_import(key[0])
            self._publish()
            self._mirror(key, name)

    def _mirror(self, key: OriginKey, name: str) -> None:
        """Let a module's lambdas see what its importable functions have loaded in this worker."""
        real = getattr(sys.modules.get(key[0]), "__dict__", {}).get(name, Missing)
        namespace = self._namespaces[key]
        version, given = namespace.given.get(name, (0, Missing))
        if real is not self._as_imported[key[0]].get(name, Missing) and real is not Missing:
            namespace.values[name] = real
            if (key[0], name) in self.published:
                # Or `_publish` would pass it back, over a newer value.
                self.published[key[0], name] = real
            self._as_imported[key[0]].pop(name, None)  # going back to that value is a change too
        elif type(given) is type(real) in _CACHES and not given and name not in namespace.owned:
            namespace.bind(name, version, real)  # a cache that is empty in the caller

    def drop(self, owner: Any, name: str) -> None:
        """Forget what the caller gave a global or a class attribute."""
        ledger = self.classes.get(owner) or self._namespaces.get(owner)
        if ledger is not None and ledger.is_callers(name):
            ledger.bind(name, 0, Missing)
        self.loaded.get(owner, {}).pop(name, None)
        self._last = None

    def unbind(self, handle: Hashable) -> None:
        """Drop whatever was loaded with the object that this handle stood for."""
        for owner, variables in self.loaded.items():
            for name in [name for name, loaded in variables.items() if handle in loaded.handles]:
                self.drop(owner, name)


def _returns_at_once(fn: Any) -> bool:
    return type(fn) is FunctionType and not fn.__code__.co_flags & _SUSPENDS


def _call_from_script_frame(script: dict[str, Any], fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls from a frame whose locals are the script's globals, where polars looks for tables."""
    return eval(_CALL, {"_callq_task": partial(fn, *args, **kwargs)}, script)


@lru_cache(4096)
def _code(blob: bytes) -> tuple[CodeType, frozenset[str]]:
    """The code object, and the globals that it assigns."""
    code = marshal.loads(blob)
    return code, analyse(code).writes


def new_function(
    blob: bytes, key: OriginKey, package: str | None, closure: tuple[CellType, ...] | None
) -> FunctionType:
    here, (code, written) = current.get(), _code(blob)
    namespace = here.namespace(key, package)
    for name in written:
        here.writers[key] = namespace
        if key[0] != "__main__" and not key[1] and name.isidentifier():
            here.published.setdefault((key[0], name), Missing)
    return FunctionType(code, namespace.values, None, None, closure)


def bind_globals(module: str, names: list[str]) -> None:
    """Binds globals ahead of their turn, for a class statement that is about to read them."""
    if (update := current.get().update) is not None:
        for name in names:
            update.bind(((module, 0), name))


def find_global(key: OriginKey, name: str) -> Any:
    return current.get().namespace(key).values[name]


def find_class(key: int) -> type:
    here = current.get()
    return here.update.find_class(key) if here.update else here.classes[key].cls


def find_sentinel(key: int, name: str) -> object:
    here = current.get()
    first = here.filled and here.filled.sentinels.pop(name, None)
    sentinel = here.sentinels.setdefault(key, first or object())
    identities.copied_sentinels[sentinel] = key
    return sentinel


def find_shared(key: int) -> Any:
    handles.note([("shared", key)])
    return current.get().shared[key]()
