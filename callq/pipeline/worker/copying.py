"""Pickles a target's code, so that a worker's copy behaves, and fingerprints, as the original does.

`callq.shipping` takes functions and classes apart. Unlike a queue's pickles, these make fresh
globals and fresh classes at each load, so nothing that one task does reaches the next.
"""

import builtins
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType
from typing import Any

import cloudpickle

from callq.pipeline.code import bytecode, jit, kinds
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.values import Names, definition
from callq.shipping.importable import goes_by_name, is_named
from callq.shipping.objects import classes, functions, imported, stdlib
from callq.shipping.objects.code import submodules
from callq.shipping.objects.pickling import Pickler
from callq.shipping.script import statements

Links = dict[int, tuple[str, str]]
"""Objects, by id, that the worker is to take from a module's global instead of from a copy."""

_NAMESPACE_IDENTITY = ("__name__", "__package__", "__path__", "__file__")
_registry_lock = threading.Lock()
_imported_script: ContextVar[str | None] = ContextVar("imported_script", default=None)
_kept_jitted: dict[str, Any] = {}


@contextmanager
def by_value(modules: set[str], imported_script: str | None) -> Iterator[None]:
    """The definitions of `imported_script` go by name, though cloudpickle would copy them."""
    with _registry_lock:
        token = _imported_script.set(imported_script)
        added = (modules & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value()
        for name in added:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            yield
        finally:
            _imported_script.reset(token)
            for name in added:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


def dump(value: Any, names: Names | None = None, links: Links | None = None) -> bytes:
    return (_LinkingPickler(links) if links else _CodePickler(names)).in_one_piece(value)


class _CodePickler(Pickler):
    def __init__(self, names: Names | None) -> None:
        super().__init__(threshold=float("inf"))
        self._names = names
        self._script = _imported_script.get()
        self._copied = {"__main__", *cloudpickle.list_registry_pickle_by_value()} - {self._script}
        self._namespaces: dict[int, dict[str, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if self._names and (name := self._names.name_of(value)):
            return definition, (name,)
        if self._script and (name := self._name_in_script(value)) is not None:
            return _of_script, (self._script, name)
        if address := kinds.process_wide(value):
            return imported.resolve, address
        if self._names and (reduced := imported.reduce_sentinel(value)):
            return _empty_instance, reduced
        if kind is CellType:
            return functions.reduce_cell(functions.cell_values((value,)))
        if kind in (FunctionType, stdlib.CachedFunction) and self._is_copied(value):
            return stdlib.reduce_decorated(value) or self._reduce_function(value)
        if recipe := kinds.c_recipe(value):
            return recipe
        if issubclass(kind, type) and classes.goes_by_value(value):
            if statements.is_needed(value):
                raise TypeError(
                    f"the class {value.__qualname__} is built by a library, so it cannot be "
                    "copied; move it to a module that workers can import"
                )
            return classes.reduce_afresh(value)
        if jit.is_jitted(value):
            return self._reduce_jitted(value)
        return stdlib.reduce_thread_state(value) or super().reducer_override(value)

    def _name_in_script(self, value: Any) -> str | None:
        """The value's name in the imported script, or None. Empty for the module itself."""
        if isinstance(value, type | FunctionType | stdlib.CachedFunction) or jit.is_jitted(value):
            return (
                value.__qualname__ if value.__module__ == self._script and is_named(value) else None
            )
        return "" if value is sys.modules.get(self._script or "") else None

    def _is_copied(self, value: Any) -> bool:
        return value.__module__ in self._copied or not is_named(value)

    def _reduce_jitted(self, jitted: Any) -> Any:
        if goes_by_name(jitted):
            return imported.resolve, (jitted.__module__, jitted.__qualname__)
        parts = fingerprint(Origins("__main__", self._copied), [jitted]).parts
        return _jitted, (checksum(parts), *jit.definition(jitted))

    def _reduce_function(self, function: FunctionType) -> Any:
        """A closure from an importable module gets that module's globals, and no copy of them."""
        namespace, reading = function.__globals__, bytecode.read(function.__code__)
        home: Any = sys.modules.get(str(namespace.get("__name__")))
        used = {}
        if getattr(home, "__dict__", None) is not namespace or home.__name__ in self._copied:
            blank = {name: namespace[name] for name in _NAMESPACE_IDENTITY if name in namespace}
            home = self._namespaces.setdefault(id(namespace), blank)
            used = {name: namespace[name] for name in reading.globals if name in namespace}
        held = [*used.values(), *functions.cell_values(function.__closure__)]
        state = used, functions.attributes(function), list(submodules(held, reading.names))
        skeleton = function.__code__, home, function.__closure__
        return _function, skeleton, state, None, None, _fill_function


class _LinkingPickler(_CodePickler):
    """A class of its own, because calling `persistent_id` on every object is slow."""

    def __init__(self, links: Links) -> None:
        super().__init__(None)
        self._links = links

    def persistent_id(self, value: Any) -> tuple[str, str] | None:
        return self._links.get(id(value))


def _of_script(module: str, name: str) -> Any:
    return kinds.find(vars(sys.modules[module]), name) if name else sys.modules[module]


def _function(code: CodeType, home: Any, closure: tuple[CellType, ...] | None) -> FunctionType:
    namespace = home if isinstance(home, dict) else vars(home)
    namespace.setdefault("__builtins__", builtins)
    return FunctionType(code, namespace, closure=closure)


def _fill_function(function: FunctionType, state: tuple[Any, Any, Any]) -> None:
    used, attributes, _ = state
    function.__globals__.update(used)
    functions.fill(function, attributes)


def _empty_instance(find: Any, arguments: Any) -> Any:
    """A module's empty instance, or a new one if a task has put something in it."""
    found = find(*arguments)
    return found if imported.is_sentinel(found) else object.__new__(type(found))


def _jitted(digest: str, *definition: Any) -> Any:
    """A jitted function is kept between tasks, since compiling takes longer than many tasks do."""
    if digest not in _kept_jitted:
        _kept_jitted[digest] = jit.rebuild(*definition)
    return _kept_jitted[digest]
