"""Objects that belong to an importable module, which a worker must take from its own copy of it.

An object does not say which module holds it, so there is an index of the modules' globals. A
library's globals are read once. The user's own are read again on request, since a program goes on
assigning them.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from callq.shipping.importable import Address, applications, globals_of, is_importable, is_own
from callq.shipping.objects import generators
from callq.wire.messages import SCALARS, TEXTS

# For these types a copy is as good as the original, or pickle finds the original by itself.
_ANONYMOUS = {*SCALARS, *TEXTS, tuple, frozenset, range}
_ANONYMOUS |= {type, ModuleType, FunctionType, BuiltinFunctionType, MethodType}
_HEAP_TYPE, _NO_INSTANCES = 1 << 9, 1 << 7  # flags of a class
_PROCESS_WIDE = [
    *(("sys", name) for name in ("stdin", "stdout", "stderr", "modules")),
    *[("os", "environ"), ("dataclasses", "MISSING"), *generators.DEFAULTS],
]
# The types of the process-wide objects that a pickler would otherwise copy.
PROCESS_WIDE_KINDS = [
    *[("os", "_Environ"), ("dataclasses", "_MISSING_TYPE"), ("random", "Random")],
    *[("numpy.random.mtrand", "RandomState"), ("torch._C", "Generator")],
]


class _Empty:
    pass


def process_wide(value: object) -> Address | None:
    """The address of an object of which each process has its own, such as `sys.stdout`.

    Else None.
    """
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
    """Whether the value is a bare object, or an empty instance with only its identity."""
    return may_be_sentinel(type(value)) and object.__getstate__(value) is None


def may_be_sentinel(kind: Any) -> bool:
    if kind is object:
        return True
    if kind.__flags__ & (_HEAP_TYPE | _NO_INSTANCES) != _HEAP_TYPE or issubclass(kind, type):
        return False
    # An instance has state in C, as a connection does.
    if kind.__basicsize__ > _Empty.__basicsize__:
        return False
    if kind.__eq__ is not object.__eq__ or kind.__new__ is not object.__new__:
        return False
    if kind.__getstate__ is not object.__getstate__:
        return False
    return kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__


class _Index:
    """The modules' globals, by id. It holds no objects, so each hit is checked against its module.

    Two threads that update the index at once only repeat each other's work.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seen: set[str] = set()
        self._applications = len(applications)
        self._count = 0
        self.own_modules: list[str] = []  # in the order that their imports ended
        self.own: dict[int, Address] = {}
        self.libraries: dict[int, Address] = {}

    def expire(self) -> None:
        self._count = 0

    def update(self, reread: bool = False) -> None:
        if self._applications != len(applications):
            self.reset()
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


def address_of(value: object, in_libraries: bool) -> Address | None:
    """The first global that held the value.

    The user's modules win, since they may have set it up.
    """
    for known in (index.own, index.libraries) if in_libraries else (index.own,):
        if (address := known.get(id(value))) and value_at(address) is value:
            return address if is_importable(sys.modules[address[0]]) else None
    return None


def is_a_librarys(value: object) -> bool:
    address = index.libraries.get(id(value))
    return address is not None and value_at(address) is value


def value_at(address: Address) -> Any:
    return globals_of(address[0]).get(address[1])


def reduce_sentinel(value: object) -> Any:
    """Reduces a module's sentinel to its address. None for any other value."""
    if not is_sentinel(value):
        return None
    index.update()
    address = address_of(value, in_libraries=True)
    return (_sentinel, (address, type(value))) if address else None


def _sentinel(address: Address, kind: Any) -> Any:
    """This process's own sentinel, or a new one if importing its module does not make it."""
    with suppress(ImportError, AttributeError):
        if type(found := resolve(*address)) is kind:
            return found
    return kind.__new__(kind)
