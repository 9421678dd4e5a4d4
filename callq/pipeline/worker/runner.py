"""The worker's side: check the code against its fingerprint, then run one target or branch."""

import importlib
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

from callq.errors import SerializationError
from callq.pipeline import values
from callq.pipeline.code import sources
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.store.files import passed_on, paths_in
from callq.pipeline.values import Names, Stamp
from callq.pipeline.worker.bundle import CodeBundle
from callq.pipeline.worker.isolation import Borrowed, Mismatch, check_age, check_packages, tidy

Packed = bytes | list[bytes]
"""A value, or the values of a target's branches."""

borrowed: dict[str, Borrowed] = {}
"""The caller's live code by payload, which only inline and thread workers can see."""

building: ContextVar[str | None] = ContextVar("building", default=None)
"""The store that the running task belongs to."""


@dataclass
class TargetPayload:
    """What the branches of one target have in common."""

    id: str
    build: str
    store: str
    file: bool
    bundle: CodeBundle
    inputs: dict[str, Packed]

    @property
    def size(self) -> int:
        lists = (each if isinstance(each, list) else [each] for each in self.inputs.values())
        return sum(map(len, chain([self.bundle.code, self.bundle.state], *lists)))


class Made(NamedTuple):
    data: bytes
    stamp: Stamp
    paths: list[str]


def run(
    payload: TargetPayload, inputs: dict[str, Packed], files: list[str], wary: bool
) -> Made | Mismatch:
    """A mismatch is returned, not raised, so that it uses up none of the target's retries."""
    with ExitStack() as stack:
        stack.callback(building.reset, building.set(payload.store))
        if os.path.isdir(payload.bundle.folder):
            stack.enter_context(chdir(payload.bundle.folder))
        try:
            local = borrowed.get(payload.id)
            function, names = stack.enter_context(
                local.lend() if local else _checked(payload, wary)
            )
        except Mismatch as mismatch:
            return mismatch
        arguments = {name: unpack(each, names) for name, each in (payload.inputs | inputs).items()}
        with sources.importing(names.origins):
            value = function(**arguments)
        paths = paths_in(value) if payload.file else passed_on(value, files)
        try:
            data = values.dump(value, names)
        except Exception as error:
            raise SerializationError(f"the target's value cannot be stored: {error}") from error
        return Made(data, values.stamp(value, names), paths)


def warm_up(path: list[str], modules: list[str]) -> None:
    """Import ahead of a target, so that its time limit is spent on its own work."""
    with _search_path(path):
        for name in modules:
            with suppress(ImportError):
                importlib.import_module(name)


def unpack(packed: Packed, names: Names) -> Any:
    if isinstance(packed, list):
        return [values.load(data, names) for data in packed]
    return values.load(packed, names)


@contextmanager
def _checked(payload: TargetPayload, wary: bool) -> Iterator[tuple[Callable[..., Any], Names]]:
    bundle = payload.bundle
    if bundle.problem:
        raise SerializationError(bundle.problem)
    with ExitStack() as stack:
        stack.enter_context(_search_path(bundle.path))
        origins = _origins(payload.build, bundle.home, frozenset(bundle.copied))
        with _keeping_random_state():
            try:
                roots, names, script = _load(bundle, origins)
                reach = _reconcile(bundle, roots, names, stack)
            except Mismatch:
                raise
            except Exception as error:
                raise Mismatch(f"it cannot load the code ({error!r})") from error
        check_packages(reach)
        if wary and bundle.packages:
            check_age(origins)
        # pickle and `get_type_hints` look there for the names in a script.
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = script
        with tidy(reach):
            yield roots[0], names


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
        reach = fingerprint(names.origins, roots, bundle.packages)
        absent = bundle.indirect - reach.parts.keys()
        wrong = [
            label
            for label, part in bundle.expected.items()
            if reach.parts.get(label) != part and label not in absent
        ]
        if not wrong:
            return reach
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
            return reach
        for label, slot in fresh.items():
            undo.callback(slot.set, slot.get())
            slot.set(state[label])
        mended.update(fresh)


@lru_cache(maxsize=4)
def _origins(_build: str, home: str, copied: frozenset[str]) -> Origins:
    importlib.invalidate_caches()
    return Origins(home, copied)


@contextmanager
def _search_path(entries: list[str]) -> Iterator[None]:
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
