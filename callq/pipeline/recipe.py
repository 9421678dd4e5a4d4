"""A target's code, packed with all that a worker needs to prove that it runs that very code."""

import enum
import functools
import importlib
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import cloudpickle

from callq.pipeline import kinds
from callq.pipeline.digest import is_atom
from callq.pipeline.origins import travels_by_name
from callq.pipeline.reach import Reach
from callq.pipeline.slots import Slot
from callq.pipeline.values import Names, NamingPickler

_Addresses = dict[int, tuple[str, str]]
_registry_lock = threading.Lock()


@dataclass
class Recipe:
    home: str
    copied: set[str]
    """The user's modules that a worker cannot import. Their code comes anew with every task."""
    imported: list[str]
    packages: set[str]
    expected: dict[str, str] = field(default_factory=dict)
    """The parts that the worker supplies itself, and so has to check."""
    code: bytes = b""
    state: bytes = b""
    """The caller's values, for the slots where the worker finds others."""
    problem: str = ""
    path: list[str] = field(default_factory=lambda: list(sys.path))
    folder: str = field(default_factory=os.getcwd)


def pack(roots: list[Any], reach: Reach, names: Names, home_is_script: bool) -> Recipe:
    origins = reach.origins
    own = {
        name for name in (*reach.modules.values(), origins.home) if name and origins.is_own(name)
    }
    copied = {name for name in own if not travels_by_name(name)}
    if home_is_script:
        copied.add(origins.home)
    recipe = Recipe(origins.home, copied, sorted(own - copied), reach.packages)
    links = _links(reach, copied)
    slots = {label: slot for label, slot in reach.slots.items() if holds_data(slot)}
    recipe.expected = {
        label: digest
        for label, digest in reach.parts.items()
        if reach.modules.get(label) not in (*copied, "") or (links and label in slots)
    }
    table = {name: each for each in (*reach.definitions.values(), *reach.caches)
             if (name := names.name_of(each))}  # fmt: skip
    with _by_value(copied):
        unlisted = [
            (function, _picklable({name: function.__globals__[name] for name in wanted}, None))
            for function, wanted in reach.unlisted
            if function.__globals__.get("__name__") in copied
        ]
        try:
            recipe.code = _dump((roots, table, unlisted), None, links)
        except Exception as error:
            recipe.problem = f"{_culprit(reach, copied)} cannot be sent to a worker: {error}"
        state = {label: slot.get() for label, slot in slots.items() if label in recipe.expected}
        try:
            recipe.state = _dump(state, names)
        except Exception:
            recipe.state = _dump(_picklable(state, names), names)
    return recipe


def holds_data(slot: Slot) -> bool:
    """Whether the slot's value may be exchanged for a copy: methods and the like may not."""
    value = slot.get()
    if isinstance(slot.holder, type):
        special = slot.key.startswith("__") or isinstance(slot.holder, enum.EnumType)
        return not special and not hasattr(type(value), "__get__")
    return not isinstance(value, ModuleType)


def _links(reach: Reach, copied: set[str]) -> _Addresses:
    """Objects that a script imported from a module, and that must still be that module's own."""
    held = {id(s.get()) for label, s in reach.slots.items() if reach.modules[label] in copied}
    return {
        id(value): (reach.modules[label], slot.key)
        for label, slot in reach.slots.items()
        if slot.is_global and reach.modules[label] not in copied and id(value := slot.get()) in held
        if not (
            is_atom(value) or callable(value) or isinstance(value, tuple | enum.Enum | ModuleType)
        )
    }


def _picklable(values: dict[str, Any], names: Names | None) -> dict[str, Any]:
    return {key: value for key, value in values.items() if _can_dump(value, names)}


def _can_dump(value: Any, names: Names | None) -> bool:
    try:
        _dump(value, names)
    except Exception:
        return False
    return True


def _culprit(reach: Reach, copied: set[str]) -> str:
    """The last that fails to pickle, since a helper fails along with any value that it uses."""
    suspects = (label for label in reversed(reach.slots) if reach.modules[label] in copied)
    failing = (label for label in suspects if not _can_dump(reach.slots[label].get(), None))
    return next(failing, "its code")


@contextmanager
def _by_value(names: set[str]) -> Iterator[None]:
    with _registry_lock:
        added = (names & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value()
        for name in added:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            yield
        finally:
            for name in added:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


def _dump(value: Any, names: Names | None, links: _Addresses | None = None) -> bytes:
    buffer = io.BytesIO()
    (_LinkingPickler(buffer, links) if links else _CodePickler(buffer, names)).dump(value)
    return buffer.getvalue()


class _CodePickler(NamingPickler):
    """Adds the things that scripts hold and that cloudpickle refuses, or copies wrongly."""

    def reducer_override(self, value: Any) -> Any:
        if self._names and self._names.name_of(value):
            return super().reducer_override(value)
        if address := kinds.process_wide(value):
            return _fetch, address
        if type(value) in kinds.LOCKS:
            return kinds.LOCKS[type(value)], ()
        if type(value) is functools.cached_property:
            return _cached_property, (value.func, value.attrname)
        if kinds.is_cache(value) and _is_copied(value):
            return _cache, (value.__wrapped__, value.cache_parameters())
        if kinds.is_dispatcher(value) and _is_copied(value):
            return _dispatcher, (dict(value.registry),)
        return super().reducer_override(value)


class _LinkingPickler(_CodePickler):
    """Apart from its base because being asked about every object makes large values slow."""

    def __init__(self, file: io.BytesIO, links: _Addresses) -> None:
        super().__init__(file, None)
        self._links = links

    def persistent_id(self, value: Any) -> tuple[str, str] | None:
        return self._links.get(id(value))


def _is_copied(wrapper: Any) -> bool:
    by_value = cloudpickle.list_registry_pickle_by_value()
    return wrapper.__module__ in ("__main__", *by_value) or not kinds.is_importable(wrapper)


def _fetch(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _cached_property(function: Callable[[Any], Any], name: str) -> Any:
    made = functools.cached_property(function)
    made.attrname = name
    return made


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dispatcher(registry: dict[type, Callable[..., Any]]) -> Any:
    made = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        made.register(kind, function)
    return made
