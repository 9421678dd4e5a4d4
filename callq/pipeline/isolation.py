"""Keeps what one task leaves behind in a process away from the next."""

import copy
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from callq.pipeline.errors import StaleCode
from callq.pipeline.reach import Reach, fingerprint
from callq.pipeline.recipe import holds_data
from callq.pipeline.slots import ABSENT, Slot
from callq.pipeline.values import Names

_first_seen: WeakKeyDictionary[ModuleType, object] = WeakKeyDictionary()
_loans: set["_Loan"] = set()
_loans_lock = threading.Lock()


class Mismatch(Exception):
    """How a worker differs from the fingerprint, so that it will not run the task."""


def check_packages(reach: Reach, wary: bool) -> None:
    """Refuse a package that was upgraded on disk after this process had imported it."""
    for name, module, versions in _loaded_packages(reach):
        own = vars(module).get("__version__")
        # Some packages misstate their version, so that is only reason enough for one restart.
        suspect = wary and isinstance(own, str) and own not in versions.values()
        if _first_seen.setdefault(module, versions) != versions or suspect:
            raise Mismatch(f"it imported package `{name}` before that was upgraded")


def _loaded_packages(reach: Reach) -> Iterator[tuple[str, ModuleType, dict[str, str]]]:
    for name in reach.packages & sys.modules.keys():
        yield name, sys.modules[name], reach.origins.versions(name) or {}


@contextmanager
def tidy(reach: Reach) -> Iterator[None]:
    """Empty `functools` caches, and afterwards drop the names that were added to classes."""
    for cache in reach.caches:
        cache.cache_clear()
    holders = [
        (each if isinstance(each, type) else vars(each), set(vars(each)))
        for each in reach.definitions.values()
        if not isinstance(each, FunctionType)
    ]
    try:
        yield
    finally:
        for holder, before in holders:
            now = vars(holder) if isinstance(holder, type) else holder
            for name in now.keys() - before:
                if not name.startswith("__") and not isinstance(now[name], ModuleType):
                    Slot(holder, name).set(ABSENT)
        for _, module, versions in _loaded_packages(reach):
            _first_seen.setdefault(module, versions)


class Borrowed:
    """The caller's own objects, lent to an inline or thread worker and put back as they were."""

    def __init__(self, roots: list[Any], reach: Reach, names: Names) -> None:
        self._roots, self._reach, self._names = roots, reach, names
        self._originals = {label: slot.get() for label, slot in reach.slots.items()}
        self._backup: dict[str, Any] | None = None

    @contextmanager
    def lend(self) -> Iterator[tuple[Callable[..., Any], Names]]:
        with _loans_lock:
            check_packages(self._reach, wary=False)
            if changed := self._changed():
                raise Mismatch(f"{changed[0]} was changed while the pipeline ran")
            if self._backup is None:
                self._backup = self._copy(self._originals)
            loan = _Loan(self._reach, shared=bool(_loans))
            for other in _loans:
                other.shared = True
            _loans.add(loan)
        try:
            with tidy(self._reach):
                yield self._roots[0], self._names
        finally:
            self._give_back(loan)
        if loan.shared and loan.disturbed:
            raise StaleCode(
                f"{loan.disturbed[0]} was changed while targets ran side by side in one process; "
                "run them on worker processes, which have a copy each"
            )

    def _give_back(self, loan: "_Loan") -> None:
        with _loans_lock:
            changed = self._changed()
            for each in _loans:
                each.disturbed += [label for label in changed if label in each.reach.parts]
            _loans.remove(loan)
            backup = self._backup or {}
            for label, clean in self._copy({x: backup[x] for x in changed if x in backup}).items():
                self._reach.slots[label].set(_refill(self._originals[label], clean))

    def _changed(self) -> list[str]:
        now = fingerprint(self._reach.origins, self._roots, self._reach.packages).parts
        return [label for label, part in self._reach.parts.items() if now.get(label) != part]

    def _copy(self, originals: dict[str, Any]) -> dict[str, Any]:
        memo = {id(each): each for each in self._reach.fixtures}
        copies = {}
        for label, value in originals.items():
            if holds_data(self._reach.slots[label]):
                with suppress(Exception):  # If it then changes, the next task to use it is refused.
                    copies[label] = copy.deepcopy(value, memo)
        return copies


class _Loan:
    def __init__(self, reach: Reach, shared: bool) -> None:
        self.reach = reach
        self.shared = shared
        self.disturbed: list[str] = []


def _refill(original: Any, clean: Any) -> Any:
    """Mend in place where that can be done, because other names may share the object."""
    numpy = sys.modules.get("numpy")
    if original is clean:
        return original
    if isinstance(original, dict | set):
        original.clear()
        original.update(clean)
    elif isinstance(original, list | deque | bytearray):
        original.clear()
        original.extend(clean)
    elif numpy and type(original) is numpy.ndarray and original.shape == clean.shape:
        with suppress(ValueError):  # Read-only, so it was rebound and not altered.
            original[...] = clean
    elif _is_plain_instance(original):
        _refill(vars(original), vars(clean))
    else:
        return clean
    return original


def _is_plain_instance(value: Any) -> bool:
    kind: Any = type(value)
    ordinary = kind.__reduce__ is object.__reduce__ and not hasattr(kind, "__slots__")
    return ordinary and hasattr(value, "__dict__")
