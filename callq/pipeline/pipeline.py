"""The public face: define targets, build them, and ask about them."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, TypeVar, overload
from weakref import WeakSet

import callq
from callq.pipeline import diagram
from callq.pipeline.building.build import Build
from callq.pipeline.building.explain import explain_outdated
from callq.pipeline.building.history import History
from callq.pipeline.building.plan import Planner, Purpose
from callq.pipeline.building.project import Project
from callq.pipeline.building.submitter import Submitter
from callq.pipeline.code import sources
from callq.pipeline.code.home import Home
from callq.pipeline.code.origins import Origins
from callq.pipeline.debugging import call_here
from callq.pipeline.errors import (
    BuildFailed,
    DefinitionError,
    NotBuilt,
    OutdatedWarning,
    PipelineError,
)
from callq.pipeline.graph import (
    Axes,
    Cue,
    Ignore,
    OnError,
    Target,
    ignored_entries,
    in_order,
    split_axes,
)
from callq.pipeline.observed.access import relative
from callq.pipeline.observed.watch import reap_tracers
from callq.pipeline.report import Branch, Progress, Report
from callq.pipeline.store.records import Attempt
from callq.pipeline.store.store import Fate, Pruned, ResultStore
from callq.pipeline.worker import runner
from callq.pipeline.worker.seeding import derive_seed
from callq.shipping.objects import generators

F = TypeVar("F", bound=Callable[..., Any])

_pipelines: "WeakSet[Pipeline]" = WeakSet()  # One file may make several that share a store.


class Pipeline:
    """A graph of cached steps, each of which reruns when its code or its inputs have changed.

    A relative `store` lies beside the file that creates the pipeline. `setup` runs once in each
    worker, before any target, and counts as code of them all.
    """

    def __init__(
        self, store: str | os.PathLike[str] = ".callq", *, setup: Callable[[], object] | None = None
    ) -> None:
        if setup is not None and not callable(setup):
            raise DefinitionError(f"setup must be a function with no arguments, not {setup!r}")
        self._home, self._setup = Home(sys._getframe(1).f_globals), setup
        file = Path(self._home.values.get("__file__") or "<interactive>").absolute()
        self.store = (file.parent / Path(store).expanduser()).resolve()
        self._owner = relative(str(file.resolve()), str(self.store))
        self._roots = tuple(dict.fromkeys([str(file.parent), str(file.parent.resolve())]))
        self._targets: dict[str, Target] = {}
        self._defined_by: dict[str, tuple[object, CodeType]] = {}
        self._modules_seen = 0
        _pipelines.add(self)
        self._note_imports()

    @overload
    def target(self, function: F, /) -> F: ...

    @overload
    def target(
        self,
        /,
        *,
        name: str | None = None,
        map: Axes = (),
        cross: Axes = (),
        file: bool = False,
        cue: Cue = "changed",
        timeout: float | None = None,
        retries: "int | callq.Retry" = 0,
        on_error: OnError = "block",
        ignore: Ignore = (),
        trace: bool = True,
    ) -> Callable[[F], F]: ...

    def target(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        map: Axes = (),
        cross: Axes = (),
        file: bool = False,
        cue: Cue = "changed",
        timeout: float | None = None,
        retries: "int | callq.Retry" = 0,
        on_error: OnError = "block",
        ignore: Ignore = (),
        trace: bool = True,
    ) -> Any:
        """Add a function as a target, and return it unchanged. Its parameters name its inputs.

        `map` zips, and `cross` combines, the parameters to branch over. Each names a target, or
        comes with its values: `cross={"rate": [0.1, 0.2]}`. With `on_error="skip"`, those below go
        on without the branches that fail. `file` says that it returns paths. `cue` is "changed",
        "always" or "never". `timeout` and `retries` are for each task.

        The files and environment variables that it reads are tracked, and it reruns every time if
        it uses the network. `ignore` lists paths, patterns, variables or "network" to leave out.
        `trace=False` gives it an untraced worker, as a setuid command or a debugger needs.
        """
        caller = sys._getframe(1)
        place = caller.f_globals.get("__name__"), caller.f_code

        def add(function: F) -> F:
            title = name or getattr(function, "__name__", "")
            if not callable(function) or not isinstance(title, str) or title in ("", "<lambda>"):
                raise DefinitionError(f"a target is a function, with a name or name=: {function!r}")
            literals: dict[str, Sequence[Any]] = {}
            axes = split_axes(title, map, literals), split_axes(title, cross, literals)
            watching = ignored_entries(title, ignore), trace
            target = Target(
                title, function, *axes, file, cue, timeout, retries, on_error, *watching, literals
            )
            self._claim(title, place)
            self._targets[title] = target
            self._note_imports()
            return function

        return add if function is None else add(function)

    def make(
        self,
        *names: str,
        executor: "callq.TaskQueue | None" = None,
        max_workers: int | None = None,
        backend: str | None = None,
        keep_going: bool = False,
        force: bool = False,
        progress: Callable[[Progress], object] = lambda progress: None,
    ) -> Report:
        """Bring the named targets (default: all), and what they need, up to date.

        They run on `executor`, or else on a new `TaskQueue(max_workers, backend=backend)`. If any
        fails, the rest still run, and then `BuildFailed` is raised unless `keep_going` is set.
        With `force`, the named targets run even if they are up to date.
        """
        order = in_order(self._targets, names)
        self._check_make(executor, max_workers, backend)
        with ResultStore.locked(self.store) as store, ExitStack() as stack:
            stack.enter_context(generators.left_alone())  # a target seeds those that it reaches

            def open_queue() -> "callq.TaskQueue":
                if executor is not None:
                    return executor
                stack.callback(reap_tracers)
                try:
                    return stack.enter_context(callq.TaskQueue(max_workers, backend=backend))
                except ValueError as error:
                    raise DefinitionError(str(error)) from error

            forced = (names or order) if force else ()
            planner = Planner(self._project(is_building=True), store, Purpose.BUILD, forced)
            submitter = Submitter(planner, open_queue, executor is None, debugging=max_workers == 0)
            report = Build(planner, submitter, order, self._owner, progress).run()
        sources.outlast_timestamps()
        if report.failed and not keep_going:
            raise BuildFailed(report) from report.failures[0].error
        return report

    def read(self, name: str) -> Any:
        """A target's value, or the list of its branches' values.

        If the target is outdated or has failed since, this is its last good value, with an
        `OutdatedWarning`. Raises `NotBuilt` if it has never had one.
        """
        order, planner = in_order(self._targets, [name]), self._planner(Purpose.READ)
        reason = explain_outdated(planner, order).get(name)
        last = planner.store.attempt(name)
        objects = planner.store.last_value(name, bool(self._targets[name].axes))
        if not reason and planner.is_complete(name):
            objects = planner.whole(name).objects
        elif not reason:
            reason = "all of its branches failed"
        if objects is None:
            hint = "; `branches` has those that succeeded" * bool(last and self._targets[name].axes)
            raise NotBuilt(f"target `{name}` has no value: {reason}{hint}")
        value = planner.load(name, objects)
        if reason:
            if last and last.pipeline != self._owner:
                reason += f", and its value is from {os.path.basename(last.pipeline)}"
            warnings.warn(f"target `{name}` is outdated: {reason}", OutdatedWarning, stacklevel=2)
        return value

    def branches(self, name: str) -> list[Branch]:
        """How each of a target's branches last ended, in order, whether or not others failed.

        Warns if any of that is outdated. Raises `NotBuilt` if there is nothing to branch over yet.
        """
        history = self._history(name)
        branches = history.branches(name)
        if history.is_outdated():
            message = f"target `{name}` is outdated: {self.outdated(name).get(name, 'see its log')}"
            warnings.warn(message, OutdatedWarning, stacklevel=2)
        return branches

    def log(self, *names: str) -> str:
        """For each branch's last run: when, how long, why, its warnings or error, what it read."""
        history = self._history(*names)
        wanted = names or in_order(self._targets)
        return "\n".join(line for name in wanted for line in history.log(name))

    def debug(self, name: str, /, **inputs: Any) -> Any:
        """Call a target's function in this process, on its stored inputs, and store nothing.

        `inputs` pick a branch, by default the first that failed, or replace any argument. The call
        has the branch's seed, and an exception keeps its frames for `pdb.pm()` or `%debug`.
        """
        planner = self._planner(Purpose.INSPECT)
        history = History(planner, in_order(self._targets, [name]))
        branch, arguments = history.arguments(name, inputs)
        code = planner.project.code(name, frozenset())
        seed = derive_seed(name, branch, *code.seeds)
        return call_here(planner.project, str(self.store), code, arguments, seed)

    def outdated(self, *names: str) -> dict[str, str]:
        """The targets that `make` might run, each with the reason. Nothing is run."""
        order = in_order(self._targets, names)
        return explain_outdated(self._planner(Purpose.BUILD), order)

    def graph(self, *names: str) -> str:
        """A Mermaid flowchart, with each target coloured as current, outdated or failed."""
        return diagram.mermaid(self._nodes(names))

    def prune(self, *, dry_run: bool = False) -> Pruned:
        """Delete this pipeline's superseded values, and those of targets and branches now gone.

        What other pipelines keep in the store stays. `dry_run` only counts.
        """
        if not (self.store / "objects").exists():
            return Pruned(0, 0)
        if dry_run:
            return ResultStore(self.store).prune(self._fate, dry_run)
        with ResultStore.locked(self.store) as store:
            return store.prune(self._fate, dry_run)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a target cannot use its pipeline; name other targets as its parameters")

    def __repr__(self) -> str:
        return f"<Pipeline of {', '.join(self._targets) or 'no targets'} in {self.store}>"

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        try:
            return diagram.html(self._nodes(()))
        except PipelineError as error:  # As while a cell that it needs has not been run yet.
            return diagram.notice(str(error))

    def _fate(self, name: str, last: Attempt) -> Fate:
        """A target that is gone is known to be ours only by our file, and a notebook has none."""
        if last.pipeline != self._owner:
            return "keep"
        if name in self._targets:
            return "trim"
        is_a_neighbours = any(
            each._home.values is self._home.values
            and each.store == self.store
            and name in each._targets
            for each in _pipelines
        )
        return "drop" if (self.store / self._owner).is_file() and not is_a_neighbours else "keep"

    def _note_imports(self) -> None:
        """As early as can be, since only an edit that comes after this is noticed."""
        if runner.building.get() is None and len(sys.modules) != self._modules_seen:
            sources.remember(Origins(self._home.name))
            self._modules_seen = len(sys.modules)

    def _project(self, is_building: bool = False) -> Project:
        self._home.look(is_building)
        return Project(self._targets, self._home, self._roots, self._setup)

    def _planner(self, purpose: Purpose) -> Planner:
        store = ResultStore(self.store)
        return Planner(self._project(), store, purpose)

    def _history(self, *names: str) -> History:
        return History(self._planner(Purpose.INSPECT), in_order(self._targets, names))

    def _nodes(self, names: Iterable[str]) -> list[diagram.DiagramNode]:
        order, planner = in_order(self._targets, names), self._planner(Purpose.BUILD)
        reasons, nodes = explain_outdated(planner, order), []
        for name, upstream in order.items():
            last = planner.store.attempt(name)
            failed = last and not last.finished and all(map(planner.is_complete, upstream))
            state = "current" if name not in reasons else "failed" if failed else "outdated"
            nodes.append(
                diagram.DiagramNode(self._targets[name], upstream, state, reasons.get(name, ""))
            )
        return nodes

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
