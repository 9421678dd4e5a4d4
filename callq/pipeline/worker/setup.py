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

from callq.pipeline.code import settings
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.observed import variables
from callq.pipeline.observed.watch import TaskWatcher, WatchSettings
from callq.pipeline.worker.bundle import CodeBundle
from callq.pipeline.worker.isolation import Loaded, Mismatch
from callq.pipeline.worker.loader import keeping_random_state
from callq.pipeline.worker.state import Source, is_stale

if TYPE_CHECKING:
    from callq.pipeline.building.project import Code


class Setup(NamedTuple):
    digest: str
    bundle: CodeBundle
    scope: WatchSettings
    settings: settings.Settings


class Done(NamedTuple):
    digest: str
    source: Source
    values: dict[str, Any]  # the new value of each slot that `setup` changed, by label
    edited: set[str]  # the labels whose object `setup` changed in place
    settings: settings.Settings
    variables: dict[str, str | None]


_done: list[Done] = []
_lock = Lock()  # Thread workers share one process, in which `setup` runs only once.


def run_once(
    setup: Setup | None,
    load: Callable[[CodeBundle], AbstractContextManager[Loaded]],
    is_alone: bool,
) -> Done | None:
    """Raises `Mismatch` in a worker that has run another `setup`, since nothing can undo one."""
    with _lock:
        last = _done[-1] if _done else None
        if last and setup and last.digest == setup.digest and not is_stale(last.source):
            return last
        if last and is_alone:
            raise Mismatch("it has run another `setup`, or one whose inputs have changed")
        if setup is None:
            return None
        with (
            keeping_random_state(),
            load(setup.bundle) as code,
            settings.applied(setup.settings),
            chdir(os.curdir),  # Targets have the caller's folder.
        ):
            _done[:] = [_run(setup, code, is_alone)]
        return _done[-1]


def _run(setup: Setup, code: Loaded, is_alone: bool) -> Done:
    reach, before = code.reach, settings.read()
    originals = {label: slot.get() for label, slot in reach.slots.items()}
    watcher = TaskWatcher(setup.scope, reach, is_alone)
    _, seen = watcher.call(code.function, {}, set())
    after = fingerprint(reach.origins, [code.function], reach.packages)
    changed = (x for x in after.slots if after.parts[x] != reach.parts.get(x))
    values = {label: after.slots[label].get() for label in changed if label in originals}
    edited = {label for label, value in values.items() if value is originals[label]}
    # The caller's own objects are about to be put back as they were.
    values |= {label: copy.copy(values[label]) for label in edited if not is_alone}
    source = Source(seen, dict(os.environ))
    return Done(setup.digest, source, values, edited, settings.since(before), watcher.assigned)


def aliases(target: "Code", setup: "Code | None") -> dict[str, str]:
    """In the caller: maps a target's slots to the slots of `setup` that hold the same object."""
    labels = {id(x.get()): label for label, x in setup.reach.slots.items()} if setup else {}
    slots = target.reach.slots.items()
    return {label: labels[id(x.get())] for label, x in slots if id(x.get()) in labels}


@contextmanager
def in_force(done: Done | None, reach: Fingerprint, aliases: dict[str, str]) -> Iterator[None]:
    """Apply `setup`'s changes for one task. The target's own settings must be in place first."""
    with ExitStack() as undo:
        if done is not None:
            undo.enter_context(settings.laid_over(done.settings))
            undo.callback(variables.assign, {x: os.environ.get(x) for x in done.variables})
            variables.assign(done.variables)
            values = {k: done.values[x] for k, x in aliases.items() if x in done.edited}
            for label, value in (values | done.values).items():
                if slot := reach.slots.get(label):
                    undo.callback(slot.set, slot.get())
                    slot.set(value)
        yield
