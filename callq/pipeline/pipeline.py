"""The public face: define targets, build them, and ask about them."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, TypeVar, overload

import callq
from callq.pipeline import diagram
from callq.pipeline.building.build import Build
from callq.pipeline.building.explain import explain_outdated
from callq.pipeline.building.plan import Planner
from callq.pipeline.building.project import Project
from callq.pipeline.building.submitter import Submitter
from callq.pipeline.code import sources
from callq.pipeline.code.origins import Origins
from callq.pipeline.errors import BuildFailed, DefinitionError, NotBuilt, OutdatedWarning
from callq.pipeline.graph import Cue, Target, in_order
from callq.pipeline.report import Progress, Report
from callq.pipeline.store.store import Pruned, Result, ResultStore
from callq.pipeline.worker import runner

F = TypeVar("F", bound=Callable[..., Any])


class Pipeline:
    """A graph of cached steps, each of which reruns when its code or its inputs have changed.

    A relative `store` lies beside the file that creates the pipeline.
    """

    def __init__(self, store: str | os.PathLike[str] = ".callq") -> None:
        self._home = sys._getframe(1).f_globals
        file = Path(self._home.get("__file__") or "<interactive>").absolute()
        self.store = (file.parent / Path(store).expanduser()).resolve()
        self._owner = os.path.relpath(file.resolve(), self.store)
        self._targets: dict[str, Target] = {}
        self._defined_by: dict[str, tuple[object, CodeType]] = {}
        self._is_script = False
        if runner.building.get() is None:
            sources.remember(Origins(str(self._home.get("__name__"))))
            sources.pin_bytecode(file)  # A file that is loaded by path is not among the modules.

    @overload
    def target(self, function: F, /) -> F: ...

    @overload
    def target(
        self,
        /,
        *,
        name: str | None = None,
        map: str | Iterable[str] = (),
        cross: str | Iterable[str] = (),
        file: bool = False,
        cue: Cue = "changed",
        timeout: float | None = None,
        retries: "int | callq.Retry" = 0,
    ) -> Callable[[F], F]: ...

    def target(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        map: str | Iterable[str] = (),
        cross: str | Iterable[str] = (),
        file: bool = False,
        cue: Cue = "changed",
        timeout: float | None = None,
        retries: "int | callq.Retry" = 0,
    ) -> Any:
        """Add a function as a target, and return it unchanged. Its parameters name its inputs."""
        caller = sys._getframe(1)
        place = caller.f_globals.get("__name__"), caller.f_code

        def add(function: F) -> F:
            title = name or getattr(function, "__name__", "")
            if not callable(function) or not isinstance(title, str) or title in ("", "<lambda>"):
                raise DefinitionError(f"a target is a function, with a name or name=: {function!r}")
            target = Target(
                title, function, _names(map), _names(cross), file, cue, timeout, retries
            )
            self._claim(title, place)
            self._targets[title] = target
            return function

        return add if function is None else add(function)

    def make(
        self,
        *names: str,
        executor: "callq.TaskQueue | None" = None,
        max_workers: int | None = None,
        backend: str | None = None,
        keep_going: bool = False,
        progress: Callable[[Progress], object] = lambda progress: None,
    ) -> Report:
        """Bring the named targets (default: all), and what they need, up to date.

        They run on `executor`, or else on a new `TaskQueue(max_workers, backend=backend)`. If any
        fails, the rest still run, and then `BuildFailed` is raised unless `keep_going` is set.
        """
        order = in_order(self._targets, names)
        self._check_make(executor, max_workers, backend)
        # A worker could not import a module that builds as it is imported: it would build too.
        self._is_script |= getattr(self._home.get("__spec__"), "_initializing", False)
        with ResultStore.locked(self.store) as store, ExitStack() as stack:

            def open_queue() -> "callq.TaskQueue":
                if executor is not None:
                    return executor
                try:
                    return stack.enter_context(callq.TaskQueue(max_workers, backend=backend))
                except ValueError as error:
                    raise DefinitionError(str(error)) from error

            planner = Planner(Project(self._targets, self._home), store)
            submitter = Submitter(
                planner, open_queue, executor is None, self._is_script, debugging=max_workers == 0
            )
            report = Build(planner, submitter, order, self._owner, progress).run()
        if report.failed and not keep_going:
            raise BuildFailed(report) from report.failures[0].error
        return report

    def read(self, name: str) -> Any:
        """A target's value, or the list of its branches' values.

        Raises `NotBuilt` if its last build gave none. Warns if it has been outdated since.
        """
        order = in_order(self._targets, [name])
        planner = self._planner(cues=False)
        reason = explain_outdated(planner, order).get(name)
        results = self._last_results(planner.store, name) if reason else planner.results[name]
        if None in results or not (self._targets[name].axes or len(results) == 1):
            raise NotBuilt(f"target `{name}` has no value: {reason}")
        loaded = [planner.load(name, result) for result in results if result]
        if reason:
            warnings.warn(f"target `{name}` is outdated: {reason}", OutdatedWarning, stacklevel=2)
        return loaded if self._targets[name].axes else loaded[0]

    def outdated(self, *names: str) -> dict[str, str]:
        """The targets that `make` might run, each with the reason. Nothing is run."""
        order = in_order(self._targets, names)
        return explain_outdated(self._planner(), order)

    def graph(self, *names: str) -> str:
        """A Mermaid flowchart, with each target coloured as current, outdated or failed."""
        order, planner = in_order(self._targets, names), self._planner()
        states = dict.fromkeys(order, "current")
        for name in explain_outdated(planner, order):
            last = planner.store.attempt(name)
            failed = last and not last.finished and all(map(planner.is_complete, order[name]))
            states[name] = "failed" if failed else "outdated"
        return diagram.mermaid(self._targets, order, states)

    def prune(self) -> Pruned:
        """Delete superseded values, and those of targets and branches that are gone."""
        if not self.store.exists():
            return Pruned(0, 0)
        with ResultStore.locked(self.store) as store:
            return store.prune(self._targets, self._owner)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a target cannot use its pipeline; name other targets as its parameters")

    def _planner(self, cues: bool = True) -> Planner:
        store = ResultStore(self.store)
        return Planner(Project(self._targets, self._home), store, cues)

    def _last_results(self, store: ResultStore, name: str) -> list[Result | None]:
        last = store.attempt(name)
        if last is None or not last.finished or last.pipeline != self._owner:
            return [None]
        return [store.result(name, branch) for branch in last.branches]

    def _claim(self, name: str, place: tuple[object, CodeType]) -> None:
        """A notebook cell that is run again replaces its target. Any other repeat is a mistake."""
        module, code = self._defined_by.get(name, (place[0], None))
        if module != place[0] or code is place[1]:
            raise DefinitionError(f"there is already a target `{name}`")
        self._defined_by[name] = place

    def _check_make(self, executor: object, max_workers: int | None, backend: str | None) -> None:
        if runner.building.get() == str(self.store):
            raise DefinitionError(
                "`make` was called from within its own build: "
                'move the call under `if __name__ == "__main__":`'
            )
        if executor is not None and not isinstance(executor, callq.TaskQueue):
            raise DefinitionError(f"executor must be a callq.TaskQueue, not {executor!r}")
        if executor is not None and (max_workers, backend) != (None, None):
            raise DefinitionError(
                "give either an executor, or max_workers and backend for a new one"
            )


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
