"""`Pipeline`: define targets, build them, and ask about their state."""

import logging
import numbers
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, TypeVar, overload
from weakref import WeakSet

import callq
from callq.pipeline import diagram
from callq.pipeline.building import accepting
from callq.pipeline.building.build import Build
from callq.pipeline.building.explain import Survey, explain_outdated
from callq.pipeline.building.history import History
from callq.pipeline.building.plan import Planner, Purpose
from callq.pipeline.building.project import Project
from callq.pipeline.building.queues import LentQueue, OwnQueue, Queue, QueueFunction
from callq.pipeline.building.submitter import Submitters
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
    DEFAULT_QUEUE,
    Axes,
    Cue,
    Ignore,
    OnError,
    Target,
    check_known,
    ignored_entries,
    in_order,
    split_axes,
)
from callq.pipeline.observed.access import relative
from callq.pipeline.report import Branch, Progress, Report
from callq.pipeline.store.entries import Attempt
from callq.pipeline.store.store import PruneAction, Pruned, ResultStore
from callq.pipeline.worker import runner
from callq.pipeline.worker.seeding import derive_seed
from callq.shipping.objects import generators

F = TypeVar("F", bound=Callable[..., Any])

_pipelines: "WeakSet[Pipeline]" = WeakSet()  # One file's pipelines may share a store.

log = logging.getLogger("callq.pipeline")


class Pipeline:
    """A graph of cached steps, each of which reruns when its code or its inputs have changed.

    A relative `store` lies beside the file that creates the pipeline. `setup` runs once in each
    worker, before any target, and counts as code of them all. `seed` goes into every task's seed.
    `queues` has a function that makes a `TaskQueue` for each name that a target is `on`.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] = ".callq",
        *,
        setup: Callable[[], object] | None = None,
        seed: int | None = None,
        queues: Mapping[str, QueueFunction] | None = None,
    ) -> None:
        if setup is not None and not callable(setup):
            raise DefinitionError(f"setup must be a function with no arguments, not {setup!r}")
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise DefinitionError(f"seed must be a whole number, not {seed!r}")
        self._seed = None if seed is None else int(seed)
        self._queue_functions = _by_name(
            queues, callable, "queues must map names to functions that make queues"
        )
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
        on: str = DEFAULT_QUEUE,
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
        on: str = DEFAULT_QUEUE,
    ) -> Any:
        """Add a function as a target, and return it unchanged. Its parameters name its inputs.

        `map` zips, and `cross` combines, the parameters to branch over. Each names a target, or
        comes with its values: `cross={"rate": [0.1, 0.2]}`. With `on_error="skip"`, those below go
        on without the branches that fail. `file` says that it returns paths. `cue` is "changed",
        "always" or "never". `timeout` and `retries` are for each task. `on` names its queue.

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
            zipped, crossed = split_axes(title, map, literals), split_axes(title, cross, literals)
            options = file, cue, timeout, retries, on_error, ignored_entries(title, ignore), trace
            target = Target(title, function, zipped, crossed, *options, on, literals)
            self._claim(title, place)
            self._targets[title] = target
            self._note_imports()
            return function

        return add if function is None else add(function)

    def remove(self, name: str) -> None:
        """Drop a target, as one may need to in a notebook. Its stored values stay."""
        check_known([name], self._targets, "there is no target")
        del self._targets[name], self._defined_by[name]

    def make(
        self,
        *names: str,
        executor: "callq.TaskQueue | Mapping[str, callq.TaskQueue] | None" = None,
        max_workers: int | None = None,
        backend: str | None = None,
        keep_going: bool = False,
        force: bool = False,
        progress: Callable[[Progress], object] = lambda progress: None,
    ) -> Report:
        """Bring the named targets (default: all), and what they need, up to date.

        Those that name no queue run on `executor`, or else on a new `TaskQueue(max_workers,
        backend=backend)`. A dict as `executor` lends queues by name. If any target fails, the rest
        still run, and then `BuildFailed` is raised unless `keep_going` is set. With `force`, the
        named targets run even if they are up to date.
        """
        order = in_order(self._targets, names, is_strict=not keep_going)
        has_options = (max_workers, backend) != (None, None)
        lent = self._check_make(order, executor, has_options)
        with self._locked("make") as store, ExitStack() as stack:
            stack.enter_context(generators.left_alone())  # each task seeds its own generators
            project = self._project(is_building=True)
            queues = self._queues(project, store, stack)
            stand_ins: dict[str, Queue] = {name: LentQueue(name, x) for name, x in lent.items()}
            if has_options:
                function = partial(callq.TaskQueue, max_workers, backend=backend)
                stand_ins[DEFAULT_QUEUE] = Queue(DEFAULT_QUEUE, function, stack)
            for name in stand_ins.keys() & queues:
                queues[name].note_stand_in()
            for name in lent:
                store.set_lent(name)
            forced = (names or order) if force else ()
            planner = Planner(project, store, queues | stand_ins, Purpose.BUILD, forced)
            submitters = Submitters(planner, debugging=max_workers == 0)
            report = Build(planner, submitters, order, self._owner, progress).run()
        sources.wait_for_next_second()
        if report.failed and not keep_going:
            raise BuildFailed(report) from report.failures[0].error
        return report

    def accept(self, *names: str) -> list[str]:
        """Keep the named targets' (default: all) stored values for today's code, and run nothing.

        It covers code alone, so a changed input still reruns. Returns the targets that had values
        to accept. Raises `NotBuilt` if a named one has no value at all.
        """
        order, before = in_order(self._targets, names), ResultStore(self.store)
        if unbuilt := [name for name in names if not before.has_results(name)]:
            raise NotBuilt(f"target `{unbuilt[0]}` has no value to accept")
        if not self.store.exists():
            return []
        with self._locked("accept") as store, ExitStack() as stack:
            project = self._project()
            planner = Planner(project, store, self._queues(project, store, stack), Purpose.INSPECT)
            return accepting.accept(planner, order, names or order)

    def read(self, name: str) -> Any:
        """A target's value, or the list of its branches' values.

        If the target is outdated or has failed since, this is its last good value, with an
        `OutdatedWarning`. Raises `NotBuilt` if it has never had one.
        """
        order, planner = in_order(self._targets, [name]), self._planner(Purpose.READ)
        reason = explain_outdated(planner, order).get(name)
        last = planner.store.attempt(name)
        objects = stored.objects if (stored := planner.store.last_value(name)) else None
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

    def log(self, *names: str, all_branches: bool = False) -> str:
        """For each branch's last run: when, how long, why, its warnings or error, what it read.

        A target with more than a few branches is summarised, unless `all_branches` is set.
        """
        history = self._history(*names)
        wanted = names or in_order(self._targets)
        return "\n".join(line for name in wanted for line in history.log(name, all_branches))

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
        return self._survey(names).reasons

    def status(self, *names: str) -> dict[str, str]:
        """Each target's state: "current", "outdated", "failed" or "unfinished"."""
        survey = self._survey(names, is_strict=False)
        return {name: survey.state_of(name) for name in survey.order}

    def graph(self, *names: str) -> str:
        """A Mermaid flowchart, with each target coloured as current, outdated or failed."""
        return diagram.mermaid(self._nodes(names))

    def prune(self, *, dry_run: bool = False) -> Pruned:
        """Delete this pipeline's superseded values, and those of targets and branches now gone.

        What is up to date stays, and so does what other pipelines keep. `dry_run` only counts.
        """
        if not (self.store / "objects").exists():
            return Pruned(0, 0)
        with nullcontext(ResultStore(self.store)) if dry_run else self._locked("prune") as store:
            project = self._project()
            queues = self._queues(project, store, None, is_reading=True)
            planner = Planner(project, store, queues, Purpose.INSPECT)
            history = History(planner, in_order(self._targets, is_strict=False))
            valid = {(name, each.key, each.inputs) for name, each in history.results()}
            return store.prune(self._prune_action, valid, dry_run)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a target cannot use its pipeline; name other targets as its parameters")

    def __repr__(self) -> str:
        return f"<Pipeline of {', '.join(self._targets) or 'no targets'} in {self.store}>"

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        try:
            return diagram.html(self._nodes(()))
        except PipelineError as error:  # A cell that defines an upstream target may not have run.
            return diagram.notice(str(error))

    def _prune_action(self, name: str, last: Attempt) -> PruneAction:
        """A removed target is known to be this pipeline's only by its file. A notebook has none."""
        if last.pipeline != self._owner:
            return "keep"
        if name in self._targets:
            return "trim"
        is_in_another_pipeline = any(
            each._home.values is self._home.values
            and each.store == self.store
            and name in each._targets
            for each in _pipelines
        )
        has_file = (self.store / self._owner).is_file()
        return "drop" if has_file and not is_in_another_pipeline else "keep"

    def _note_imports(self) -> None:
        """Record modules' sources early, since only an edit after that can be noticed."""
        if runner.building.get() is None and len(sys.modules) != self._modules_seen:
            sources.remember(Origins(self._home.name))
            self._modules_seen = len(sys.modules)

    def _locked(self, method: str) -> AbstractContextManager[ResultStore]:
        if runner.building.get() == str(self.store):  # The build holds the lock already.
            raise DefinitionError(
                f"`{method}` was called from within its own build: "
                'move the call under `if __name__ == "__main__":`'
            )
        return ResultStore.locked(self.store)

    def _project(self, is_building: bool = False) -> Project:
        self._home.update(is_building)
        return Project(self._targets, self._home, self._roots, self._setup, self._seed)

    def _planner(self, purpose: Purpose) -> Planner:
        project, store = self._project(), ResultStore(self.store)
        queues = self._queues(project, store, None, is_reading=purpose is Purpose.READ)
        return Planner(project, store, queues, purpose)

    def _queues(
        self,
        project: Project,
        store: ResultStore,
        stack: ExitStack | None,
        is_reading: bool = False,
    ) -> dict[str, Queue]:
        """A queue with no function, which only `make` can be lent, is like the plain default."""
        plain = {x.on: Queue(x.on, callq.TaskQueue, stack) for x in project.targets.values()}
        return plain | {
            name: OwnQueue(name, function, stack, project, store, is_reading)
            for name, function in self._queue_functions.items()
        }

    def _history(self, *names: str) -> History:
        return History(self._planner(Purpose.INSPECT), in_order(self._targets, names))

    def _survey(self, names: Iterable[str], is_strict: bool = True) -> Survey:
        order, planner = in_order(self._targets, names, is_strict), self._planner(Purpose.BUILD)
        try:
            self._check_on(order, filter(planner.store.was_lent, planner.queues))
        except DefinitionError as error:  # The caller may be about to lend it.
            log.warning("%s; `make` fails unless it is lent that queue", error)
        return Survey(planner, order, explain_outdated(planner, order))

    def _nodes(self, names: Iterable[str]) -> list[diagram.DiagramNode]:
        survey, nodes = self._survey(names), []
        for name, upstream in survey.order.items():
            state = survey.state_of(name).replace("unfinished", "failed")
            reason = survey.reasons.get(name, "")
            nodes.append(diagram.DiagramNode(self._targets[name], upstream, state, reason))
        return nodes

    def _claim(self, name: str, place: tuple[object, CodeType]) -> None:
        """A notebook cell that is run again replaces its target. Any other repeat is a mistake."""
        module, code = self._defined_by.get(name, (place[0], None))
        if module != place[0] or code is place[1]:
            raise DefinitionError(f"there is already a target `{name}`")
        self._defined_by[name] = place

    def _check_make(
        self, order: Iterable[str], executor: Any, has_options: bool
    ) -> dict[str, "callq.TaskQueue"]:
        """Check the queues that `make` is given, and return the lent ones by name."""
        lent = _by_name(
            {DEFAULT_QUEUE: executor} if isinstance(executor, callq.TaskQueue) else executor,
            lambda each: isinstance(each, callq.TaskQueue),
            "executor must be a callq.TaskQueue, or map names to them",
        )
        if DEFAULT_QUEUE in lent and has_options:
            raise DefinitionError(
                "give either an executor, or max_workers and backend for a new one"
            )
        own, used = {DEFAULT_QUEUE, *self._queue_functions}, {x.on for x in self._targets.values()}
        check_known(list(lent), own | used, "no target is on the executor's queue")
        self._check_on(order, lent)
        return lent

    def _check_on(self, order: Iterable[str], lent: Iterable[str]) -> None:
        known = {DEFAULT_QUEUE, *self._queue_functions, *lent}
        for name in order:
            message = f"target `{name}` is on a queue that the pipeline does not have:"
            check_known([self._targets[name].on], known, message)


def _by_name(given: Any, is_right: Callable[[Any], bool], message: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise DefinitionError(f"{message}, not {given!r}")
    for name, each in (given or {}).items():
        if not isinstance(name, str) or not is_right(each):
            raise DefinitionError(f"{message}, not {name!r} to {each!r}")
    return dict(given or {})
