"""Keeps what one task leaves behind in a process away from the next."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from callq.pipeline.code import jit, kinds, sources
from callq.pipeline.code.digest import checksum, is_atom
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.code.slots import ABSENT, Slot
from callq.pipeline.errors import StaleCode
from callq.pipeline.values import Names
from callq.pipeline.worker.snapshot import Snapshot
from callq.shipping.objects.generators import is_generator

_FORKED_WITHOUT_EXEC = 0x40  # Among the flags of a process, as for a worker with `preload`.
_IMPORTED = time.time()
_first_seen: WeakKeyDictionary[ModuleType, object] = WeakKeyDictionary()
_loans: set["_Loan"] = set()
_loans_lock = threading.Lock()
_generators_lock = threading.RLock()


class Mismatch(Exception):
    """How a worker differs from the fingerprint, so that it will not run the task."""


class Loaded(NamedTuple):
    """A target's function, ready to be called in this process."""

    function: Callable[..., Any]
    names: Names
    reach: Fingerprint


def check_packages(reach: Fingerprint) -> None:
    """Refuse a package whose version on disk has changed since an earlier task used it."""
    for name, module, versions in _loaded_packages(reach):
        if _first_seen.setdefault(module, versions) != versions:
            raise Mismatch(f"it imported package `{name}` before that was upgraded")


@lru_cache(maxsize=4)
def check_age(origins: Origins) -> None:
    """Refuse a worker that may have imported a package, for whatever task, before an upgrade."""
    started = _process_start()
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        with suppress(FileNotFoundError):
            if (
                "." not in name
                and file
                and os.stat(file).st_ctime > started
                and origins.versions(name)
            ):
                raise Mismatch(f"it is older than the installed package `{name}`")


def _process_start() -> float:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        if int(fields[6]) & _FORKED_WITHOUT_EXEC:  # A fork has its parent's imports.
            fields = Path(f"/proc/{os.getppid()}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:  # Not Linux. The best estimate is when this module was imported.
        return _IMPORTED
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def _loaded_packages(reach: Fingerprint) -> Iterator[tuple[str, ModuleType, dict[str, str]]]:
    for name in reach.packages & sys.modules.keys():
        yield name, sys.modules[name], reach.origins.versions(name) or {}


def recompile(reach: Fingerprint, is_suspect: bool) -> None:
    """Bring jitted functions up to date, helpers before the callers that take their code in."""
    for each in filter(jit.is_jitted, reversed(reach.uncopyable)):
        jit.refresh(each, checksum(fingerprint(reach.origins, [each]).parts), is_suspect)


@contextmanager
def isolated(reach: Fingerprint) -> Iterator[None]:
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
                is_kept = isinstance(now[name], ModuleType) or kinds.is_of_an_orm(now[name])
                if not name.startswith("__") and not is_kept:
                    Slot(holder, name).set(ABSENT)
        for _, module, versions in _loaded_packages(reach):
            _first_seen.setdefault(module, versions)


class Borrowed:
    """The caller's own objects, lent to an inline or thread worker and put back as they were."""

    def __init__(self, roots: list[Any], reach: Fingerprint, names: Names) -> None:
        self._roots, self._reach, self._names = roots, reach, names
        self._originals = {label: slot.get() for label, slot in reach.slots.items()}
        self._snapshot: Snapshot | None = None

    @contextmanager
    def lend(self) -> Iterator[Loaded]:
        """Tasks that share a generator take turns, since each task seeds it."""
        has_generators = any(map(is_generator, self._reach.objects))
        with _generators_lock if has_generators else nullcontext(), self._lend() as loaded:
            yield loaded

    @contextmanager
    def _lend(self) -> Iterator[Loaded]:
        with _loans_lock:
            check_packages(self._reach)
            if self._reach.unknown:
                sources.check_all(self._reach.origins)
            now, changed = self._examine()
            if changed:
                raise Mismatch(f"{changed[0]} was changed while the pipeline ran")
            recompile(now, is_suspect=True)
            self._snapshot = self._snapshot or Snapshot(now)
            loan = _Loan(set().union(*map(self._handles, self._reach.parts)))
            for other in _loans:
                other.contested |= other.handles & loan.handles
                loan.contested |= other.handles & loan.handles
            _loans.add(loan)
        try:
            with isolated(self._reach):
                yield Loaded(self._roots[0], self._names, now)
        finally:
            self._give_back(loan)
        if loan.disturbed:
            raise StaleCode(
                f"{loan.disturbed[0]} was changed while targets ran side by side in one process; "
                "run them on worker processes, which have a copy each"
            )

    def _give_back(self, loan: "_Loan") -> None:
        with _loans_lock:
            now, changed = self._examine()
            for each in _loans:
                each.disturbed += [x for x in changed if self._handles(x) & each.contested]
            _loans.remove(loan)
            if changed and self._snapshot:
                self._snapshot.restore(changed, now)

    def _handles(self, label: str) -> set[object]:
        """How another task may reach this part: by the same label, or as the same object."""
        value = self._originals.get(label)
        return {label} if is_atom(value) else {label, id(value)}

    def _examine(self) -> tuple[Fingerprint, list[str]]:
        """The objects as they are now, and the parts that differ from the fingerprint."""
        now = fingerprint(
            self._reach.origins, self._roots, self._reach.packages, self._reach.passed
        )
        return now, [x for x, part in self._reach.parts.items() if now.parts.get(x) != part]


@dataclass(eq=False)
class _Loan:
    handles: set[object]
    contested: set[object] = field(default_factory=set)
    """The handles that a task running at the same time also had."""
    disturbed: list[str] = field(default_factory=list)
