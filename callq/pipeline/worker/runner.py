"""One task: get the target's code, call it under watch, and pack what it returns."""

import importlib
import os
import pickle
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import callq
from callq.errors import SerializationError
from callq.pipeline import values
from callq.pipeline.code import library_settings, sources
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import fingerprint
from callq.pipeline.observed import imports
from callq.pipeline.observed.watch import Observation, TaskWatcher, WatchSettings, tracer
from callq.pipeline.store.files import paths_in
from callq.pipeline.store.objects import Blob
from callq.pipeline.values import Dumped, Names, Needs, Stamp
from callq.pipeline.worker import setup
from callq.pipeline.worker.bundle import CodeBundle
from callq.pipeline.worker.isolation import Borrowed, Loaded, Mismatch
from callq.pipeline.worker.loader import loaded, search_path
from callq.pipeline.worker.seeding import seeded
from callq.pipeline.worker.state import tracked_state
from callq.shipping.settings import worker_surroundings

WORTH_SHARING = 1 << 18

Packed = Blob | list[Blob]
"""A value, or the values of a target's branches."""

borrowed: dict[str, Borrowed] = {}
"""The caller's live code by bundle, which only inline and thread workers can see."""

building: ContextVar[str | None] = ContextVar("building", default=None)
"""The store that the running task belongs to."""


@dataclass
class TargetPayload:
    """What the branches of one target have in common."""

    inbox: str
    """The build's folder in the store."""
    file: bool
    scope: WatchSettings
    settings: library_settings.Settings
    bundle: CodeBundle
    inputs: dict[str, Packed]
    setup: setup.Setup | None
    aliases: dict[str, str]
    caller_only_statement: str
    """A statement that only the caller's process has run, and that may matter to the target."""


class TaskOutput(NamedTuple):
    """What a successful task sends back: its value, and what it was seen to read."""

    dumped: Dumped
    stamp: Stamp
    paths: list[str]
    seen: Observation
    shares_files: bool
    unpickled: list[str]
    unpickled_digests: dict[str, str]
    """In a reused worker, the digests of its versions of the classes that the task unpickled."""


class StoreUnreachable(Exception):
    """The worker is on another machine, so it needs its inputs as bytes."""


def run(payload: bytes, inputs: bytes, is_reused: bool) -> bytes:
    """Run one branch. Returns a `TaskOutput`, a `Mismatch` or a `StoreUnreachable`.

    The user's objects are bytes inside these, so the payload and the reply are plain pickles.
    A refusal is returned, not raised, so that it uses up none of the target's retries.
    """
    load = _small_payload if len(payload) < WORTH_SHARING else pickle.loads
    return pickle.dumps(_run(load(payload), pickle.loads(inputs), is_reused), 5)


_small_payload = lru_cache(maxsize=4)(pickle.loads)


def _run(
    payload: TargetPayload, inputs: dict[str, Packed], is_reused: bool
) -> TaskOutput | Mismatch | StoreUnreachable:
    is_in_caller = payload.bundle.id in borrowed
    inputs, shares_files = payload.inputs | inputs, _can_write(payload.inbox)
    if not shares_files and not all(isinstance(each, bytes) for each in _blobs(inputs)):
        return StoreUnreachable()
    with ExitStack() as stack:
        try:
            code, setup_result = _enter(payload, is_reused, stack)
        except Mismatch as mismatch:
            return mismatch
        stack.enter_context(library_settings.applied(payload.settings))
        stack.enter_context(setup.reapplied(setup_result, code.reach, payload.aliases))
        if (
            not is_in_caller
        ):  # The next target must not inherit this one's `follow_setting` changes.
            stack.enter_context(worker_surroundings.here.declared.undoing_changes())
        value, seen = _call(payload.scope, code, inputs, is_alone=not is_in_caller)
        if setup_result:
            seen.variables = {
                k: x for k, x in seen.variables.items() if k not in setup_result.variables
            }
            seen.add(setup_result.source.seen)
        if is_in_caller and payload.caller_only_statement:
            seen.unknown = (
                seen.unknown or f"it runs in the process that ran `{payload.caller_only_statement}`"
            )
        paths = paths_in(value) if payload.file else []
        try:
            dumped = values.dump(value, code.names, payload.inbox if shares_files else None)
        except Exception as error:
            raise SerializationError(f"the target's value cannot be stored: {error}") from error
        unpickled = _needs_of(seen.unpickled, code.names)
        digests = (
            definition_digests(unpickled, code.names) if is_reused and not is_in_caller else {}
        )
        return TaskOutput(
            dumped, values.stamp(value, code.names), paths, seen, shares_files, unpickled, digests
        )


def _enter(
    payload: TargetPayload, is_reused: bool, stack: ExitStack
) -> tuple[Loaded, setup.SetupResult | None]:
    """Get this process ready for the target, until `stack` closes. Raises Mismatch."""
    is_alone = payload.bundle.id not in borrowed
    stack.callback(building.reset, building.set(payload.scope.store))
    stack.callback(_move_to, _current_folder())
    _move_to(payload.bundle.folder)
    if is_alone and _can_write(payload.inbox):
        stack.enter_context(imports.noted())

    def load(bundle: CodeBundle) -> AbstractContextManager[Loaded]:
        return loaded(bundle, payload.inbox, is_reused) if is_alone else borrowed[bundle.id].lend()

    setup_result = setup.run_once(payload.setup, load, is_alone)
    code = stack.enter_context(load(payload.bundle))
    if is_reused and (changed := imports.change(code.reach.libraries, payload.scope.configured)):
        raise Mismatch(f"`{changed}` has changed since one of its imports read that")
    return code, setup_result


def _call(
    scope: WatchSettings, code: Loaded, inputs: dict[str, Packed], is_alone: bool
) -> tuple[Any, Observation]:
    types: set[str] = set()
    arguments = {name: unpack(each, code.names, types) for name, each in inputs.items()}
    with ExitStack() as stack:
        stack.enter_context(seeded(code.reach, callq.current().seed or 0, is_alone))
        stack.enter_context(sources.importing(code.names.origins))
        carried = (
            stack.enter_context(tracked_state(scope, code.reach.names))
            if _uses_state(code)
            else None
        )
        value, seen = TaskWatcher(scope, code.reach, is_alone).call(code.function, arguments, types)
        if "datetime" in types or ("datetime", "datetime") in seen.unpickled:
            seen.variables.setdefault("TZ", None)  # C code reads it, and the target names no module
        if carried:
            carried.add(seen)
            seen.add(carried)
        return value, seen


def _uses_state(code: Loaded) -> bool:
    return {"current", "state"} <= code.reach.names


def warm_up(path: list[str], modules: list[str], trace: bool, payload: bytes | None) -> None:
    """Prepare ahead of a target, so that its time limit is spent on its own work."""
    if trace and not borrowed:  # Never trace the caller's own process.
        tracer()
    if payload is not None:  # If this fails, the target fails too, and reports the error.
        with suppress(Exception), ExitStack() as stack:
            _enter(pickle.loads(payload), False, stack)
    with search_path(path), imports.noted():
        for name in modules:
            with suppress(ImportError):
                importlib.import_module(name)


def unpack(packed: Packed, names: Names, types: set[str] | None = None) -> Any:
    if isinstance(packed, list):
        return [values.load(blob, names, types) for blob in packed]
    return values.load(packed, names, types)


def _needs_of(unpickled: set[tuple[str, str]], names: Names) -> list[str]:
    origins = names.origins
    own = {
        f"{origins.short(module)}:{name}" for module, name in unpickled if origins.is_own(module)
    }
    packages = {module.partition(".")[0] for module, _ in unpickled if not origins.is_own(module)}
    return sorted(own | set(filter(origins.versions, packages)))


def definition_digests(unpickled: list[str], names: Names) -> dict[str, str]:
    """A script's classes are sent with each task, so only those of modules can be outdated."""
    wanted = [each for each in Needs.of(unpickled).definitions if not each.startswith(":")]
    return {
        name: checksum(fingerprint(names.origins, [names.resolve(name)]).parts) for name in wanted
    }


def _blobs(inputs: dict[str, Packed]) -> list[Blob]:
    return [x for each in inputs.values() for x in (each if isinstance(each, list) else [each])]


@lru_cache(maxsize=4)
def _can_write(folder: str) -> bool:
    return os.access(folder, os.W_OK)


def _current_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _move_to(folder: str | None) -> None:
    if folder and _current_folder() != folder and os.path.isdir(folder):
        os.chdir(folder)
