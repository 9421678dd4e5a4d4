"""Objects that belong to an importable module, which a worker must take from its own copy of it.

An object does not say which module holds it, so an index of the modules' globals does. A library's
are read once. The user's own are read again on request, since a program goes on assigning them.
"""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from callq.shipping.importable import applications, is_importable, is_own
from callq.shipping.objects import generators, lazy, paths
from callq.shipping.objects.code import names_of
from callq.shipping.objects.functions import cell_values
from callq.shipping.objects.stdlib import CachedFunction
from callq.wire.messages import SCALARS, TEXTS

Address: TypeAlias = tuple[str, str]  # a module, and a name in it

# A copy of one of these is as good as the original, or pickle finds the original by itself.
_ANONYMOUS = {*SCALARS, *TEXTS, tuple, frozenset, range}
_ANONYMOUS |= {FunctionType, BuiltinFunctionType, MethodType}
_HEAP_TYPE, _NO_INSTANCES = 1 << 9, 1 << 7  # flags of a class
_PROCESS_WIDE = [
    *(("sys", name) for name in ("stdin", "stdout", "stderr", "modules")),
    *[("os", "environ"), ("dataclasses", "MISSING"), *generators.DEFAULTS],
]
# The kinds of those that a pickler would otherwise copy.
PROCESS_WIDE_KINDS = [
    *[("os", "_Environ"), ("dataclasses", "_MISSING_TYPE"), ("random", "Random")],
    *[("numpy.random.mtrand", "RandomState"), ("torch._C", "Generator")],
]


class _Empty:
    pass


def process_wide(value: object) -> Address | None:
    """The address of an object whose state is each process's own affair."""
    for module, name in _PROCESS_WIDE:
        if value is globals_of(module).get(name, _PROCESS_WIDE):
            return module, name
    return None


def resolve(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def has_identity(value: object) -> bool:
    kind = type(value)
    is_handle = str(kind.__module__).startswith("callq.")
    return kind not in _ANONYMOUS and not is_handle and not issubclass(kind, type | ModuleType)


def is_sentinel(value: object) -> bool:
    """Whether it is a bare object, or an empty instance that only its identity tells apart."""
    return may_be_sentinel(type(value)) and object.__getstate__(value) is None


def may_be_sentinel(kind: Any) -> bool:
    if kind is object:
        return True
    if kind.__flags__ & (_HEAP_TYPE | _NO_INSTANCES) != _HEAP_TYPE or issubclass(kind, type):
        return False
    if kind.__basicsize__ > _Empty.__basicsize__:  # it has state in C, as a connection does
        return False
    if kind.__eq__ is not object.__eq__ or kind.__new__ is not object.__new__:
        return False
    if kind.__getstate__ is not object.__getstate__:
        return False
    return kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__


def globals_of(module: str) -> dict[str, Any]:
    """Past any `__getattribute__`, with which a lazy module would load itself."""
    found = sys.modules.get(module)
    is_module = issubclass(type(found), ModuleType)
    return object.__getattribute__(found, "__dict__") if is_module else {}


class _Index:
    """Holds ids, not objects, so each hit is checked against its module.

    Two threads that update it at once only repeat each other's work.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seen: set[str] = set()
        self._count = 0
        self.own_modules: list[str] = []  # in the order that their imports ended
        self.own: dict[int, Address] = {}
        self.libraries: dict[int, Address] = {}

    def expire(self) -> None:
        self._count = 0

    def update(self, reread: bool = False) -> None:
        if len(sys.modules) == self._count and not reread:
            return
        names = list(sys.modules)
        for name in names if len(names) != self._count else ():
            if name not in self._seen:
                self._add(name)
                self._seen.add(name)
        self.own = {
            id(value): (module, name)
            for module in reversed(self.own_modules)
            for name, value in objects_of(module)
        }
        self._count = len(names)

    def _add(self, module: str) -> None:
        if module in ("builtins", "__main__") or not globals_of(module).get("__spec__"):
            return
        if not is_own(globals_of(module).get("__file__")):
            for name, value in objects_of(module):
                if not name.startswith("_") or type(value) is object:
                    self.libraries.setdefault(id(value), (module, name))
        elif module not in self.own_modules and is_importable(sys.modules[module]):
            self.own_modules.append(module)


def objects_of(module: str) -> Iterator[tuple[str, Any]]:
    for name, value in list(globals_of(module).items()):
        if type(value) not in _ANONYMOUS and has_identity(value) and str(name)[:2] != "__":
            yield name, value


index = _Index()


def claim(packages: Iterable[str]) -> None:
    """Count these installed packages as the user's own."""
    if not applications.issuperset(packages):
        applications.update(packages)
        is_own.cache_clear()
        index.reset()


def address_of(value: object, in_libraries: bool) -> Address | None:
    """The first module to have held it. The user's come first, since they may have set it up."""
    for known in (index.own, index.libraries) if in_libraries else (index.own,):
        if (address := known.get(id(value))) and value_at(address) is value:
            return address if is_importable(sys.modules[address[0]]) else None
    return None


def is_a_librarys(value: object) -> bool:
    address = index.libraries.get(id(value))
    return address is not None and value_at(address) is value


def value_at(address: Address) -> Any:
    return paths.get(globals_of(address[0]), address[1], None)


def reduce_sentinel(value: object) -> Any:
    """None unless it is a module's sentinel."""
    if not is_sentinel(value):
        return None
    index.update()
    address = address_of(value, in_libraries=True)
    return (_sentinel, (address, type(value))) if address else None


def _sentinel(address: Address, kind: Any) -> Any:
    """A new one, if the sender's was not made by importing its module."""
    with suppress(ImportError, AttributeError):
        if type(found := resolve(*address)) is kind:
            return found
    return kind.__new__(kind)


def named_modules(names: Iterable[str]) -> list[ModuleType]:
    """The user's modules that code with these names may import as it runs."""
    return [sys.modules[name] for name in names if is_own(globals_of(name).get("__file__"))]


class Reach:
    """What the user's importable code names, itself or through more code.

    `words` are the attributes that may be taken from a module among the roots.

    Attributes:
        objects: The mutable ones.
        modules: The globals of each of the user's modules on the way, by its name.
        words: Every global and attribute that the code names.
        functions: The module and the name of each.
    """

    def __init__(self, roots: Iterable[Any], words: frozenset[str]) -> None:
        self.objects: list[Any] = []
        self.modules: dict[str, dict[str, Any]] = {}
        self.words = set(words)
        self.functions: set[Address] = set()
        pending, seen = [(root, words) for root in roots], set()
        for value, attributes in pending:
            key = id(value), attributes if type(value) is ModuleType else None
            if key not in seen:
                seen.add(key)
                pending += self._visit(value, attributes, words)

    def _visit(
        self, value: Any, attributes: frozenset[str], words: frozenset[str]
    ) -> Iterator[tuple[Any, frozenset[str]]]:
        kind = type(value)
        if kind is ModuleType and self._enter(own := vars(value)):
            yield from ((lazy.peek(own[name]), attributes) for name in attributes & own.keys())
        elif kind is FunctionType:
            values, used = value.__globals__, names_of(value.__code__)
            if self._enter(values):
                self.words |= {*used, value.__name__}
                self.functions.add((values.get("__name__"), value.__code__.co_name))
                inner = [*cell_values(value.__closure__), *(value.__defaults__ or ())]
                inner += [lazy.peek(values[name]) for name in used & values.keys()]
                yield from ((each, used) for each in (*inner, *named_modules(used)))
            yield vars(value).get("__wrapped__"), used
        elif issubclass(kind, type):
            if self._enter(globals_of(value.__module__)):
                self.words.add(value.__name__)
                yield from ((each, words) for each in (*vars(value).values(), *value.__bases__))
        elif kind in (classmethod, staticmethod, CachedFunction, property):
            yield value.fget if kind is property else value.__wrapped__, words
        elif has_identity(value) and not issubclass(kind, logging.Logger):
            self.objects.append(value)
            yield kind, words

    def _enter(self, values: dict[str, Any]) -> bool:
        if found := is_own(values.get("__file__")):
            self.modules[str(values.get("__name__"))] = values
        return found
