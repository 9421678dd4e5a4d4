"""Runs a pipeline's `setup` once in a worker, and gives each later task what that did.

Most of what it does, to a library, simply lasts. But a task has the caller's globals and settings,
so those that `setup` changed are put in place again for each. What it read counts for each too.
"""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Lock
from typing import Any, NamedTuple

from callq.pipeline.code import settings
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.observed.watch import TaskWatcher, WatchSettings
from callq.pipeline.worker.bundle import CodeBundle
from callq.pipeline.worker.isolation import Loaded, Mismatch
from callq.pipeline.worker.loader import keeping_random_state
from callq.pipeline.worker.state import Source, is_stale


class Setup(NamedTuple):
    digest: str
    bundle: CodeBundle
    scope: WatchSettings
    settings: settings.Settings


class Done(NamedTuple):
    digest: str
    source: Source
    values: dict[str, Any]  # by the label of each slot that it changed
    settings: settings.Settings


_done: list[Done] = []
_lock = Lock()  # Thread workers share the caller's process, which needs it only once.


def run_once(
    setup: Setup | None,
    load: Callable[[CodeBundle], AbstractContextManager[Loaded]],
    is_alone: bool,
) -> Done | None:
    """Raises Mismatch in a worker that has run another, since nothing can undo that."""
    with _lock:
        last = _done[-1] if _done else None
        if last and setup and last.digest == setup.digest and not is_stale(last.source):
            return last
        if last and is_alone:
            raise Mismatch("it has run another `setup`, or one whose inputs have changed")
        if setup is None:
            return None
        with keeping_random_state(), load(setup.bundle) as code, settings.applied(setup.settings):
            _done[:] = [_run(setup, code, is_alone)]
        return _done[-1]


def _run(setup: Setup, code: Loaded, is_alone: bool) -> Done:
    reach, before = code.reach, settings.read()
    originals = {label: slot.get() for label, slot in reach.slots.items()}
    _, seen = TaskWatcher(setup.scope, reach, is_alone).call(code.function, {}, set())
    after = fingerprint(reach.origins, [code.function], reach.packages)
    changed = (x for x in after.slots if after.parts[x] != reach.parts.get(x))
    values = {label: after.slots[label].get() for label in changed if label in originals}
    # The caller's own objects are about to be put back as they were.
    values |= {k: copy.copy(x) for k, x in values.items() if x is originals[k] and not is_alone}
    return Done(setup.digest, Source(seen, dict(os.environ)), values, settings.since(before))


@contextmanager
def in_force(done: Done | None, reach: Fingerprint) -> Iterator[None]:
    """Enter this inside `settings.applied`."""
    with ExitStack() as undo:
        if done is not None:
            undo.enter_context(settings.laid_over(done.settings))
            for label in done.values.keys() & reach.slots.keys():
                undo.callback((slot := reach.slots[label]).set, slot.get())
                slot.set(done.values[label])
        yield
