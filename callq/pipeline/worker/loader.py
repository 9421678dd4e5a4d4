"""Loads a target's code in a worker process, and makes it match the caller's fingerprint."""

import importlib
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache
from types import ModuleType
from typing import Any

from callq.errors import SerializationError
from callq.pipeline import values
from callq.pipeline.code import jit
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.values import Names
from callq.pipeline.worker.bundle import CodeBundle
from callq.pipeline.worker.isolation import Loaded, Mismatch, check_age, check_packages, tidy

_imported: deque[str] = deque(maxlen=8)  # The bundles whose modules this process has imported.


@contextmanager
def loaded(bundle: CodeBundle, build: str, wary: bool) -> Iterator[Loaded]:
    """`wary` says that this worker may have run anything at all before the build."""
    if bundle.problem:
        raise SerializationError(bundle.problem)
    with ExitStack() as stack:
        stack.enter_context(search_path(bundle.path))
        origins = _origins(build, bundle.home, frozenset(bundle.copied), bundle.roots)
        with nullcontext() if bundle.id in _imported else _keeping_random_state():
            try:
                roots, names, script = _load(bundle, origins)
                reach = _reconcile(bundle, roots, names, stack)
            except Mismatch:
                raise
            except Exception as error:
                raise Mismatch(f"it cannot load the code ({error!r})") from error
        _imported.append(bundle.id)
        check_packages(reach)
        if wary and bundle.packages:
            check_age(origins)
        # pickle and `get_type_hints` look there for the names in a script.
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = script
        with tidy(reach):
            yield Loaded(roots[0], names, reach)


def _load(bundle: CodeBundle, origins: Origins) -> tuple[list[Any], Names, ModuleType]:
    for name in bundle.imported:
        importlib.import_module(name)
    roots, table, unlisted, script_globals = values.load(bundle.code, None)
    for function, extra in unlisted:
        function.__globals__.update(extra)
    home = {} if bundle.home in bundle.copied else vars(sys.modules[bundle.home])
    script = ModuleType("__main__")
    vars(script).update(script_globals)
    return roots, Names(origins, home, lambda: table), script


def _reconcile(bundle: CodeBundle, roots: list[Any], names: Names, undo: ExitStack) -> Fingerprint:
    """Put the caller's values where the worker has others. Different code cannot be mended."""
    state: dict[str, Any] | None = None
    mended: set[str] = set()
    while True:
        reach = fingerprint(names.origins, roots, bundle.packages, bundle.passed)
        absent = bundle.indirect - reach.parts.keys()
        wrong = [
            label
            for label, part in bundle.expected.items()
            if reach.parts.get(label) != part and label not in absent
        ]
        if not wrong:
            return _recompiled(reach, bool(mended))
        state = values.load(bundle.state, names) if state is None else state
        # Values that share an object are exchanged together, so that they go on sharing it.
        linked = set(wrong).union(*(bundle.sharing.get(label, ()) for label in wrong))
        slots = {x: slot for x, slot in reach.slots.items() if x in linked and x in state}
        fresh = {label: slot for label, slot in slots.items() if slot.get() is not state[label]}
        if not fresh or fresh.keys() <= mended:
            # A value just copied from the caller is right, even if pickling altered its digest.
            wrong = [x for x in wrong if x not in mended or x not in slots or x in fresh]
            if wrong:
                raise Mismatch(f"its {wrong[0]} is different")
            return _recompiled(reach, True)
        for label, slot in fresh.items():
            undo.callback(slot.set, slot.get())
            slot.set(state[label])
        mended.update(fresh)


def _recompiled(reach: Fingerprint, was_mended: bool) -> Fingerprint:
    """Helpers come before those who call them, whose machine code takes theirs in."""
    for each in filter(jit.is_jitted, reversed(reach.fixtures)):
        jit.refresh(each, checksum(fingerprint(reach.origins, [each]).parts), was_mended)
    return reach


@lru_cache(maxsize=4)
def _origins(_build: str, home: str, copied: frozenset[str], roots: tuple[str, ...]) -> Origins:
    importlib.invalidate_caches()
    return Origins(home, copied, roots)


@contextmanager
def search_path(entries: list[str]) -> Iterator[None]:
    own = list(sys.path)
    sys.path[:] = dict.fromkeys(entries + own)
    try:
        yield
    finally:
        sys.path[:] = own


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """A module that seeds or draws as it is imported would upset only a worker's first task."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if generator := sys.modules.get("numpy.random"):
            stack.callback(generator.set_state, generator.get_state())
        yield
