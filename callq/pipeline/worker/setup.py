"""Runs a pipeline's `setup` once in a worker, and gives each later task what that did.

Its changes to a library simply last. But each task gets the caller's globals, settings and
variables, so `setup`'s changes to those are applied again for each. What it read counts too.
"""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

from callq.pipeline.code import library_settings
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.observed import variables
from callq.pipeline.observed.watch import TaskWatcher, WatchSettings
from callq.pipeline.worker.bundle import CodeBundle
from callq.pipeline.worker.isolation import Loaded, Mismatch
from callq.pipeline.worker.loader import keeping_random_state
from callq.pipeline.worker.state import Provenance, is_stale

if TYPE_CHECKING:
    from callq.pipeline.building.project import Code


class Setup(NamedTuple):
    digest: str
    bundle: CodeBundle
    scope: WatchSettings
    settings: library_settings.Settings


class SetupResult(NamedTuple):
    digest: str
    source: Provenance
    values: dict[str, Any]  # the new value of each slot that `setup` changed, by label
    edited: set[str]  # the labels whose object `setup` changed in place
    settings: library_settings.Settings
    variables: dict[str, str | None]


_results: list[SetupResult] = []
_lock = Lock()  # Thread workers share one process, in which `setup` runs only once.


def run_once(
    setup: Setup | None,
    load: Callable[[CodeBundle], AbstractContextManager[Loaded]],
    is_alone: bool,
) -> SetupResult | None:
    """Raises `Mismatch` in a worker that has run another `setup`, since nothing can undo one."""
    with _lock:
        last = _results[-1] if _results else None
        if last and setup and last.digest == setup.digest and not is_stale(last.source):
            return last
        if last and is_alone:
            raise Mismatch("it has run another `setup`, or one whose inputs have changed")
        if setup is None:
            return None
        with (
            keeping_random_state(),
            load(setup.bundle) as code,
            library_settings.applied(setup.settings),
            chdir(os.curdir),  # Targets have the caller's folder.
        ):
            _results[:] = [_run(setup, code, is_alone)]
        return _results[-1]


def _run(setup: Setup, code: Loaded, is_alone: bool) -> SetupResult:
    reach, before = code.reach, library_settings.read()
    originals = {label: slot.get() for label, slot in reach.slots.items()}
    watcher = TaskWatcher(setup.scope, reach, is_alone)
    _, seen = watcher.call(code.function, {}, set())
    after = fingerprint(reach.origins, [code.function], reach.packages)
    changed = (x for x in after.slots if after.parts[x] != reach.parts.get(x))
    values = {label: after.slots[label].get() for label in changed if label in originals}
    edited = {label for label, value in values.items() if value is originals[label]}
    # The caller's own objects are about to be put back as they were.
    values |= {label: copy.copy(values[label]) for label in edited if not is_alone}
    source = Provenance(seen, dict(os.environ))
    return SetupResult(
        setup.digest, source, values, edited, library_settings.since(before), watcher.assigned
    )


def aliases(target: "Code", setup: "Code | None") -> dict[str, str]:
    """In the caller: maps a target's slots to the slots of `setup` that hold the same object."""
    labels = {id(x.get()): label for label, x in setup.reach.slots.items()} if setup else {}
    slots = target.reach.slots.items()
    return {label: labels[id(x.get())] for label, x in slots if id(x.get()) in labels}


@contextmanager
def reapplied(
    result: SetupResult | None, reach: Fingerprint, aliases: dict[str, str]
) -> Iterator[None]:
    """Apply `setup`'s changes for one task. The target's own settings must be in place first."""
    with ExitStack() as undo:
        if result is not None:
            undo.enter_context(library_settings.overridden(result.settings))
            undo.callback(variables.assign, {x: os.environ.get(x) for x in result.variables})
            variables.assign(result.variables)
            values = {k: result.values[x] for k, x in aliases.items() if x in result.edited}
            for label, value in (values | result.values).items():
                if slot := reach.slots.get(label):
                    undo.callback(slot.set, slot.get())
                    slot.set(value)
        yield
