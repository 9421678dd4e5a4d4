"""A worker whose script starts filled: it has imported the script, or is a fork of the caller.

Calls travel as they do to any worker, and the caller's changes follow. Three things differ:

1. A class of the same name is the same class, and so is a sentinel.
2. A global or a class attribute that cannot be pickled keeps what is there.
3. So does one whose first copy is equal to what is there, since a library may hold that object.
"""

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

from callq.shipping.importable import Missing, goes_by_name, is_importable
from callq.shipping.objects import arrays, functions, identities, stdlib
from callq.shipping.objects.code import to_bytes
from callq.shipping.objects.fingerprints import Fingerprint, is_noise
from callq.shipping.objects.pickling import Pickler
from callq.shipping.script.ledgers import OriginKey
from callq.wire.messages import LARGE, TEXTS


class Filled:
    """The classes, sentinels and values that a worker had as it started."""

    def __init__(self, is_fork: bool) -> None:
        self._is_fork = is_fork
        self._classes: dict[tuple[str, str], type] = {}  # by module and name
        self.sentinels: dict[str, object] = {}  # by the name that the caller gives them
        self._kept: list[object] = []

    def globals_of(self, key: OriginKey, main: ModuleType) -> dict[str, Any] | None:
        """The globals that the worker already has for an origin, or None.

        It has the script's, and a fork also has those of a module that no worker could import.
        """
        module = main if key == ("__main__", 0) else sys.modules.get(key[0])
        if module is not main and (key[1] or not self._is_fork):
            return None
        if module is None or (module is not main and is_importable(module)):
            return None
        values = vars(module)
        self.keep(values)
        for cls in list(_classes_in(values, values["__name__"], "")):
            if cls.__module__ != key[0]:  # the script was imported as `__mp_main__`
                type.__setattr__(cls, "__module__", key[0])
            self._classes[key[0], cls.__qualname__] = cls
            identities.named_classes.add(cls)
        self.sentinels |= {f"{key} {name}": x for name, x in values.items() if type(x) is object}
        return values

    def keep(self, values: Any) -> None:
        """Keeps the first values alive, since freeing one might remove a file of the caller's."""
        self._kept.append(dict(values))

    def take_class(self, module: str, name: str) -> type | None:
        return self._classes.pop((module, name), None)


def module_global(key: OriginKey, name: str) -> Any:
    """A global of the worker's own module, for that module's lambdas. Missing if there is none."""
    is_module = key[0] != "__main__" and not key[1]
    try:
        return vars(import_module(key[0])).get(name, Missing) if is_module else Missing
    except ImportError:
        return Missing


def _classes_in(values: Any, module: str, prefix: str) -> Iterator[type]:
    for name, value in list(values.items()):
        is_class = issubclass(type(value), type)
        if is_class and (value.__module__, value.__qualname__) == (module, f"{prefix}{name}"):
            yield value
            yield from _classes_in(vars(value), module, f"{prefix}{name}.")


def counterparts(copy: Any, own: Any, known: Sequence[Any]) -> dict[int, Any] | None:
    """Maps the id of each object in `copy` to its twin in `own`. None if the two values differ.

    `known` are the objects that the copy has borrowed from other variables.
    """
    if type(copy) is not type(own):
        return None
    try:
        (ours, our_parts), (theirs, their_parts) = (_describe(each, known) for each in (own, copy))
    except Exception:
        return None
    if ours != theirs and not (len(ours.pickle) < LARGE and is_noise(ours, [theirs])):
        return None
    return dict(zip(map(id, their_parts), our_parts, strict=False)) | {id(copy): own}


def _describe(value: Any, known: Sequence[Any]) -> tuple[Fingerprint, list[Any]]:
    pickler = _Describer()
    pickler.memo = {id(each): (position, each) for position, each in enumerate(known)}
    fingerprint = Fingerprint.of(*pickler.pack(value, copy=False), len(known))
    parts = sorted(pickler.memo.copy().values(), key=lambda entry: entry[0])
    return fingerprint, [each for _, each in parts if type(each) not in TEXTS]


class _Describer(Pickler):
    """Makes pickles that are equal for equal values in one process. They are never loaded."""

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        is_function = kind in (FunctionType, stdlib.CachedFunction)
        if issubclass(kind, type | ModuleType) or (is_function and goes_by_name(obj)):
            return id, (id(obj),)
        if kind is CodeType:
            return id, (to_bytes(obj),)
        if is_function and (decorated := stdlib.reduce_decorated(obj)):
            return decorated[:3]
        if is_function:
            held = obj.__defaults__, obj.__kwdefaults__, dict(vars(obj))
            state = *held, functions.cell_values(obj.__closure__)
            return id, (obj.__code__, id(obj.__globals__)), state
        reduced = stdlib.reduce_thread_state(obj) or arrays.reduce_without_caches(obj)
        return reduced or super().reducer_override(obj)
