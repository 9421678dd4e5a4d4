"""One run of `make`: start each target once its upstream has ended, and store what comes back."""

import logging
import os
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from graphlib import TopologicalSorter

from callq.pipeline.building.explain import parts_of
from callq.pipeline.building.plan import Branch, Planner, TargetPlan
from callq.pipeline.building.submitter import Ended, Submitter
from callq.pipeline.code import sources
from callq.pipeline.errors import PipelineError
from callq.pipeline.report import Failure, Progress, Report, State, users_traceback
from callq.pipeline.store.store import Attempt, Result
from callq.pipeline.worker.runner import Made, unpack

# The workers that these start import the user's files for themselves, unchecked.
_POOLS = {"TaskQueue", "Controller", "Pool", "ProcessPoolExecutor", "Parallel"}

log = logging.getLogger("callq.pipeline")


class Build:
    def __init__(
        self,
        planner: Planner,
        submitter: Submitter,
        order: Mapping[str, list[str]],
        owner: str,
        progress: Callable[[Progress], object],
    ) -> None:
        self._planner = planner
        self._store = planner.store
        self._submitter = submitter
        self._order = order
        self._owner = owner
        self._progress = progress
        self._graph = TopologicalSorter(order)
        self._done: Counter[str] = Counter()
        self._states: dict[str, State] = {}
        self._failures: dict[str, list[Failure]] = {}

    def run(self) -> Report:
        self._planner.project.examine(self._order)
        self._graph.prepare()
        try:
            while self._graph.is_active():
                if ready := self._graph.get_ready():
                    for name in ready:
                        self._start(name)
                else:
                    self._receive(self._submitter.next())
        finally:
            for ended in self._submitter.abandon():
                self._settle(ended)
        return self._report()

    def _start(self, name: str) -> None:
        target, upstream = self._planner.project.targets[name], self._order[name]
        if self._planner.lacking(target, upstream):
            self._give_up(name, "blocked")
            return
        try:
            plan = self._planner.plan(target, upstream)
        except Exception as error:
            self._fail(name, "", error)
            self._give_up(name, "failed")
        else:
            (self._dispatch if plan.todo else self._finish)(plan)

    def _dispatch(self, plan: TargetPlan) -> None:
        name, unknown = plan.target.name, plan.todo[0].code.reach.unknown
        if unknown and plan.target.cue == "changed":
            log.warning("`%s` reruns every time, because %s", name, unknown[0])
        self._note(plan, finished=False)
        self._submitter.add(plan)
        self._progress(Progress(name, "running", 0, len(plan.todo)))

    def _receive(self, ended: Ended) -> None:
        self._settle(ended)
        name, total = ended.plan.target.name, len(ended.plan.todo)
        self._done[name] += 1
        if self._done[name] < total:
            self._progress(Progress(name, "running", self._done[name], total))
        else:
            self._submitter.release(name)
            self._finish(ended.plan)

    def _settle(self, ended: Ended) -> None:
        plan, branch, outcome = ended
        name = plan.target.name
        if isinstance(outcome, Made):
            try:
                branch.result = self._accept(plan, branch, outcome)
                self._store.set_result(name, branch.id, branch.result)
                return
            except (PipelineError, OSError) as error:
                branch.result, outcome = None, error
        if (earlier := self._store.result(name, branch.id)) and earlier.key == branch.key:
            self._store.set_result(name, branch.id, None)  # Or it would pass for this run's value.
        self._fail(name, self._describe(branch), outcome)

    def _accept(self, plan: TargetPlan, branch: Branch, made: Made) -> Result:
        if trouble := self._planner.changed_file(plan.input_files(branch)):
            raise PipelineError(f"its input {trouble} while the pipeline ran")
        if branch.code.reach.names & _POOLS:
            sources.check(branch.code.reach)
        files = {path: self._store.contents.of_path(path) or "" for path in made.paths}
        if missing := [path for path, digest in files.items() if not digest]:
            raise PipelineError(
                f"it returned `{missing[0]}`, which cannot be read from {os.getcwd()}"
            )
        digest, needs = made.stamp
        return Result(branch.key, self._store.save(made.data), digest, list(needs), files)

    def _describe(self, branch: Branch) -> str:
        planner, described = self._planner, []
        for name, each in branch.elements.items():
            with suppress(Exception):  # It may be the very reason for the failure.
                value = unpack(planner.pack(name, each), planner.project.names)
                described.append(f"{name}={reprlib.repr(value)}")
        return ", ".join(described)

    def _fail(self, name: str, branch: str, error: BaseException) -> None:
        failure = Failure(name, branch, error, users_traceback(error))
        self._failures.setdefault(name, []).append(failure)

    def _finish(self, plan: TargetPlan) -> None:
        name = plan.target.name
        self._planner.results[name] = plan.results
        is_complete = self._planner.is_complete(name)
        if plan.todo or plan.target.cue != "never" or plan.target.axes:
            self._note(plan, finished=is_complete)
        success: State = "built" if plan.todo else "skipped"
        state = "failed" if name in self._failures else success if is_complete else "blocked"
        self._end(name, state, len(plan.todo))

    def _give_up(self, name: str, state: State) -> None:
        last = self._store.attempt(name) or Attempt(self._owner, False, [], {}, {})
        self._store.set_attempt(name, last._replace(finished=False))
        self._end(name, state, 0)

    def _end(self, name: str, state: State, tasks: int) -> None:
        self._states[name] = state
        self._graph.done(name)
        self._progress(Progress(name, state, tasks, tasks))

    def _note(self, plan: TargetPlan, finished: bool) -> None:
        name = plan.target.name
        branches = [branch.id for branch in plan.branches if branch]
        inputs = self._planner.input_keys(self._order[name])
        self._store.set_attempt(
            name, Attempt(self._owner, finished, branches, parts_of(plan), inputs)
        )

    def _report(self) -> Report:
        def those(*states: State) -> list[str]:
            return [name for name in self._order if self._states[name] in states]

        failures = [failure for name in those("failed") for failure in self._failures[name]]
        skipped = those("skipped", "blocked")
        return Report(those("built"), skipped, those("failed"), those("blocked"), failures)
