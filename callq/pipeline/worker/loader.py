"""Loads a target's code in a worker process, and makes it match the caller's fingerprint."""

import importlib
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

from callq.errors import SerializationError
from callq.pipeline import values
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.values import Names
from callq.pipeline.worker import script
from callq.pipeline.worker.bundle import CodeBundle
from callq.pipeline.worker.immutable import ImmutableCode
from callq.pipeline.worker.isolation import (
    Loaded,
    Mismatch,
    check_age,
    check_packages,
    isolated,
    recompile,
)
from callq.shipping.settings import worker_surroundings


class _Checked(NamedTuple):
    code: Loaded
    script: ModuleType
    immutable: ImmutableCode | None


# The bundle of the last task, with its code if the next task can use that as it is.
_last: dict[str, _Checked | None] = {}


@contextmanager
def loaded(bundle: CodeBundle, build: str, is_reused: bool) -> Iterator[Loaded]:
    """`is_reused` says that this worker may have run other tasks before the build."""
    if bundle.problem:
        raise SerializationError(bundle.problem)
    with ExitStack() as stack:
        stack.enter_context(search_path(bundle.path))
        origins = _origins(build, bundle.home, frozenset(bundle.copied), bundle.roots)
        # pickle and `get_type_hints` look there for the names in a script.
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        checked = _last.get(bundle.id)
        if not (checked and checked.immutable and checked.immutable.is_untouched()):
            with nullcontext() if bundle.id in _last else keeping_random_state():
                checked = _check(bundle, origins, is_reused, stack)
            _last.clear()
            _last[bundle.id] = checked if checked.immutable else None
        check_packages(checked.code.reach)
        if is_reused and bundle.packages:
            check_age(origins)
        sys.modules["__main__"] = checked.script
        with isolated(checked.code.reach):
            yield checked.code


def _check(bundle: CodeBundle, origins: Origins, is_reused: bool, undo: ExitStack) -> _Checked:
    try:
        roots, names, main = _load(bundle, origins)
        reach, was_replaced = _reconcile(bundle, roots, names, undo)
    except Mismatch:
        raise
    except Exception as error:
        raise Mismatch(f"it cannot load the code ({error!r})") from error
    recompile(reach, is_suspect=is_reused or was_replaced)
    return _Checked(Loaded(roots[0], names, reach), main, ImmutableCode.of(reach))


def _load(bundle: CodeBundle, origins: Origins) -> tuple[list[Any], Names, ModuleType]:
    with worker_surroundings.here.undoing_changes():
        own = bundle.script and script.imported(bundle.script)
        for name in bundle.imported:
            importlib.import_module(name)
    is_imported = own and bundle.home == "__main__" and bundle.home not in bundle.copied
    main = sys.modules["__main__"] = own if own and is_imported else ModuleType("__main__")
    roots, table, unlisted, script_globals = values.load(bundle.code, None)
    for function, extra in unlisted:
        function.__globals__.update(extra)
    home = {} if bundle.home in bundle.copied else vars(sys.modules[bundle.home])
    vars(main).update({} if is_imported else script_globals)
    return roots, Names(origins, home, lambda: table), main


def _reconcile(
    bundle: CodeBundle, roots: list[Any], names: Names, undo: ExitStack
) -> tuple[Fingerprint, bool]:
    """Put the caller's values where the worker has others. Different code is a `Mismatch`.

    Returns the final fingerprint, and whether any value was replaced.
    """
    state: dict[str, Any] | None = None
    replaced: set[str] = set()
    while True:
        reach = fingerprint(names.origins, roots, bundle.packages, bundle.passed)
        absent = bundle.indirect - reach.parts.keys()
        wrong = [
            label
            for label, part in bundle.expected.items()
            if reach.parts.get(label) != part and label not in absent
        ]
        if not wrong:
            return reach, bool(replaced)
        state = values.load(bundle.state, names) if state is None else state
        # Values that share an object are exchanged together, so that they go on sharing it.
        linked = set(wrong).union(*(bundle.sharing.get(label, ()) for label in wrong))
        slots = {x: slot for x, slot in reach.slots.items() if x in linked and x in state}
        fresh = {label: slot for label, slot in slots.items() if slot.get() is not state[label]}
        if not fresh or fresh.keys() <= replaced:
            # A value just copied from the caller is right, even if pickling altered its digest.
            wrong = [x for x in wrong if x not in replaced or x not in slots or x in fresh]
            if wrong:
                raise Mismatch(f"its {wrong[0]} is different")
            return reach, True
        for label, slot in fresh.items():
            undo.callback(slot.set, slot.get())
            slot.set(state[label])
        replaced.update(fresh)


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
def keeping_random_state() -> Iterator[None]:
    """Undo what an import seeds or draws, which would affect only a worker's first task."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if generator := sys.modules.get("numpy.random"):
            stack.callback(generator.set_state, generator.get_state())
        yield
