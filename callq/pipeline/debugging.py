"""Calls a target in this process as a task would be called, but with nothing in between.

The call goes through an inline queue, so that it has its seed and `callq.current()`. A queue would
pickle the arguments, the value and the traceback, so the task gets only a key into `_calls`.
"""

from collections.abc import Callable
from typing import Any

import callq
from callq.pipeline.building.project import Code, Project
from callq.pipeline.code import library_settings
from callq.pipeline.observed.watch import WatchSettings
from callq.pipeline.worker import setup
from callq.pipeline.worker.bundle import pack
from callq.pipeline.worker.isolation import Borrowed
from callq.pipeline.worker.seeding import seeded

_calls: dict[int, Callable[[], None]] = {}


def call_here(
    project: Project, store: str, code: Code, arguments: dict[str, Any], seed: int
) -> Any:
    values: list[Any] = []
    errors: list[BaseException] = []

    def call() -> None:
        try:
            setup_result = _run_setup(project, store)
            with (
                Borrowed(code.roots, code.reach, project.names).lend() as loaded,
                seeded(loaded.reach, seed, is_alone=False),
                library_settings.applied(library_settings.changed()),
                setup.reapplied(setup_result, loaded.reach, setup.aliases(code, project.setup)),
            ):
                values.append(loaded.function(**arguments))
        except BaseException as error:
            errors.append(error)

    _calls[id(call)] = call
    try:
        with callq.TaskQueue(0) as queue:
            queue.options(seed=seed).submit(_make, id(call)).result()
    finally:
        del _calls[id(call)]
    if errors:
        raise errors.pop()
    return values[0]


def _make(key: int) -> None:
    _calls[key]()


def _run_setup(project: Project, store: str) -> setup.SetupResult | None:
    if (code := project.setup) is None:
        return None
    bundle = pack(code.roots, code.reach, project.names, project.home, code.effects)
    scope = WatchSettings(store, (), False, frozenset(), [])
    lent = Borrowed(code.roots, code.reach, project.names)
    prepared = setup.Setup(code.digest, bundle, scope, code.settings)
    return setup.run_once(prepared, lambda _: lent.lend(), is_alone=False)
