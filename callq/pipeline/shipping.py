"""Pickles code so that a worker's copy behaves, and fingerprints, as the original does."""

import builtins
import enum
import functools
import io
import marshal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pkgutil import resolve_name
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from callq.pipeline.code import bytecode, jit, kinds
from callq.pipeline.code.digest import checksum, type_name
from callq.pipeline.code.fingerprint import fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.code.slots import ABSENT, Slot
from callq.pipeline.values import Names, NamingPickler

Links = dict[int, tuple[str, str]]
"""Objects, by id, that the worker is to take from a module's global instead of from a copy."""

_NAMESPACE_IDENTITY = ("__name__", "__package__", "__path__", "__file__")
_FUNCTION_STATE = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__annotations__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)
_registry_lock = threading.Lock()
_kept_jitted: dict[str, Any] = {}


@contextmanager
def by_value(modules: set[str]) -> Iterator[None]:
    with _registry_lock:
        added = (modules & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value()
        for name in added:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            yield
        finally:
            for name in added:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


def dump(value: Any, names: Names | None = None, links: Links | None = None) -> bytes:
    buffer = io.BytesIO()
    (_LinkingPickler(buffer, links) if links else _CodePickler(buffer, names)).dump(value)
    return buffer.getvalue()


class _CodePickler(NamingPickler):
    """Takes over what cloudpickle refuses, or copies in a way that changes its meaning."""

    def __init__(self, file: io.BytesIO, names: Names | None) -> None:
        super().__init__(file, names)
        self._copied = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._origins = Origins("__main__", self._copied)
        self._namespaces: dict[int, dict[str, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        if self._names and self._names.name_of(value):
            return super().reducer_override(value)
        if address := kinds.process_wide(value):
            return resolve_name, (":".join(address),)
        match value:
            case CodeType():  # cloudpickle drops the file name, which tracebacks need.
                return marshal.loads, (marshal.dumps(value),)
            case CellType():  # Closures that share a variable must go on sharing it.
                return CellType, (), [Slot(value, "cell_contents").get()], None, None, _fill_cell
            case FunctionType() if self._is_copied(value):
                return self._reduce_function(value)
            case type():
                return self._reduce_class(value, super().reducer_override(value))
        if type(value) is not TypeVar and type_name(value) and self._is_copied(value):
            return type(value), type_name(value)
        if type(value) in kinds.LOCKS:
            return kinds.LOCKS[type(value)], ()
        if isinstance(value, threading.local):  # As a rich console has.
            return type(value).__new__, (type(value),), dict(vars(value))
        if jit.is_jitted(value):
            return self._reduce_jitted(value)
        if type(value) is functools.cached_property:
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if kinds.is_cache(value) and self._is_copied(value):
            return _cache, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _is_copied(self, value: Any) -> bool:
        return value.__module__ in self._copied or not kinds.is_importable(value)

    def _reduce_jitted(self, jitted: Any) -> Any:
        if not self._is_copied(jitted):
            return resolve_name, (f"{jitted.__module__}:{jitted.__qualname__}",)
        parts = fingerprint(self._origins, [jitted]).parts
        return _jitted, (checksum(parts), *jit.definition(jitted))

    def _reduce_class(self, cls: Any, reduced: Any) -> Any:
        """cloudpickle drops slots and enum members' attributes, and runs creation hooks again."""
        if reduced is NotImplemented or len(reduced) <= 2:
            return reduced
        make, arguments, state, _, _, fill = reduced
        members = {}
        if issubclass(cls, enum.Enum):
            for name, member in cls.__members__.items():  # Aliases too.
                arguments[3][name], members[name] = member.value, dict(vars(member))
                state[0].pop(name, None)
        else:
            arguments[3]["__qualname__"] = cls.__qualname__
            if "__slots__" in vars(cls) and not issubclass(cls, tuple):  # NamedTuple sets its own.
                arguments[3]["__slots__"] = vars(cls)["__slots__"]
        hooks = [Slot(base, "__init_subclass__") for base in cls.__mro__[1:]]
        hooks += [Slot(meta, x) for meta in type(cls).__mro__ for x in ("__new__", "__init__")]
        own = [hook for hook in hooks if self._origins.is_own(hook.holder.__module__)]
        return _class, (make, arguments, own), (fill, state, members), None, None, _fill_class

    def _reduce_function(self, function: FunctionType) -> Any:
        """A closure from an importable module gets that module's globals, and no copy of them."""
        if kinds.is_dispatcher(function):
            return _dispatcher, (dict(vars(function)["registry"]),)
        namespace, reading = function.__globals__, bytecode.read(function.__code__)
        home: Any = sys.modules.get(str(namespace.get("__name__")))
        used = {}
        if getattr(home, "__dict__", None) is not namespace or home.__name__ in self._copied:
            blank = {name: namespace[name] for name in _NAMESPACE_IDENTITY if name in namespace}
            home = self._namespaces.setdefault(id(namespace), blank)
            used = {name: namespace[name] for name in reading.globals if name in namespace}
        attributes = {}
        for name in _FUNCTION_STATE:
            with suppress(NameError):  # From 3.14 an annotation is evaluated only now.
                attributes[name] = getattr(function, name)
        cells = [Slot(cell, "cell_contents").get() for cell in function.__closure__ or ()]
        submodules = list(_submodules([*used.values(), *cells], reading.names))
        skeleton = function.__code__, home, function.__closure__
        return _function, skeleton, (used, attributes, submodules), None, None, _fill_function


class _LinkingPickler(_CodePickler):
    """Apart from its base because being asked about every object makes large values slow."""

    def __init__(self, file: io.BytesIO, links: Links) -> None:
        super().__init__(file, None)
        self._links = links

    def persistent_id(self, value: Any) -> tuple[str, str] | None:
        return self._links.get(id(value))


def _submodules(values: list[Any], attributes: set[str]) -> Iterator[ModuleType]:
    """Having `scipy` as a global is not enough for `scipy.special`, which must be imported too."""
    modules = [value for value in values if isinstance(value, ModuleType)]
    for parent in modules:
        for name in attributes:
            module = sys.modules.get(f"{parent.__name__}.{name}")
            if isinstance(module, ModuleType) and module not in modules:
                modules.append(module)
                yield module


def _class(make: Callable[..., type], arguments: tuple[Any, ...], hooks: list[Slot]) -> type:
    with ExitStack() as stack:
        for hook in hooks:
            stack.callback(hook.set, hook.get())
            hook.set(ABSENT)
        return make(*arguments)


def _fill_class(cls: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    fill, attributes, members = state
    fill(cls, attributes)
    for name, values in members.items():
        cls[name].__dict__ = values


def _function(code: CodeType, home: Any, closure: tuple[CellType, ...] | None) -> FunctionType:
    namespace = home if isinstance(home, dict) else vars(home)
    namespace.setdefault("__builtins__", builtins)
    return FunctionType(code, namespace, closure=closure)


def _fill_function(function: FunctionType, state: tuple[Any, Any, Any]) -> None:
    used, attributes, _ = state
    function.__globals__.update(used)
    for name, value in attributes.items():
        setattr(function, name, value)


def _fill_cell(cell: CellType, state: list[Any]) -> None:
    Slot(cell, "cell_contents").set(state[0])


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _jitted(digest: str, *definition: Any) -> Any:
    """Kept from one task to the next, since compiling takes longer than many a task."""
    if digest not in _kept_jitted:
        _kept_jitted[digest] = jit.rebuild(*definition)
    return _kept_jitted[digest]


def _dispatcher(registry: dict[type, Callable[..., Any]]) -> Any:
    made = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        made.register(kind, function)
    return made
