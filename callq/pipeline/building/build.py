"""One run of `make`: start each target once its upstream has ended, and store what comes back."""

import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from graphlib import TopologicalSorter

from callq.loading import users_traceback
from callq.pipeline.building.explain import refine_reasons
from callq.pipeline.building.plan import Gap, Input, Planner, TargetPlan
from callq.pipeline.building.recorder import Recorder
from callq.pipeline.building.submitter import EndedTask, Submitters
from callq.pipeline.errors import PipelineError
from callq.pipeline.report import Failure, Progress, Report, State
from callq.pipeline.store.entries import Attempt, Result, timing_of
from callq.pipeline.worker.runner import TaskOutput


class Build:
    """`owner` is the pipeline's file, which tells apart the pipelines that share a store."""

    def __init__(
        self,
        planner: Planner,
        submitters: Submitters,
        order: Mapping[str, list[str]],
        owner: str,
        progress: Callable[[Progress], object],
    ) -> None:
        self._planner = planner
        self._store = planner.store
        self._submitters = submitters
        self._recorder = Recorder(planner)
        self._order = order
        self._owner = owner
        self._progress = progress
        self._graph = TopologicalSorter(order)
        self._may_run = {name: planner.project.targets[name] for name in order}
        # By queue: the targets that may still run on it.
        self._users = Counter(target.on for target in self._may_run.values())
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
                    self._receive(self._submitters.next())
        finally:
            for ended in self._submitters.abandon():
                self._store_outcome(ended)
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
            return
        for branch in plan.planned if target.cue != "never" else ():
            if not isinstance(branch.result, Result):
                continue
            result = self._recorder.confirmed(plan, branch, branch.result)
            # An earlier result that holds again becomes the latest, and ends any failure since.
            if result != self._store.result(name, branch.id) or self._store.failure(
                name, branch.id
            ):
                self._store.set_result(name, branch.id, result, keep_earlier=True)
        (self._dispatch if plan.todo else self._finish)(plan)

    def _dispatch(self, plan: TargetPlan) -> None:
        name = plan.target.name
        if unknown := plan.todo[0].code.reach.unknown:
            self._recorder.warn_of_reruns(plan, unknown[0])
        refine_reasons(self._planner, plan, self._order[name])
        self._store_attempt(plan, finished=False)
        self._submitters.add(plan)
        self._progress(Progress(name, "running", 0, len(plan.todo)))

    def _receive(self, ended: EndedTask) -> None:
        self._store_outcome(ended)
        name, total = ended.plan.target.name, len(ended.plan.todo)
        self._done[name] += 1
        if self._done[name] < total:
            self._progress(Progress(name, "running", self._done[name], total))
        else:
            self._submitters.release(name)
            self._finish(ended.plan)

    def _store_outcome(self, ended: EndedTask) -> None:
        target, branch, outcome = ended.plan.target, ended.branch, ended.outcome
        if isinstance(outcome, TaskOutput):
            try:
                branch.result = self._recorder.succeed(ended, outcome)
                return
            except (PipelineError, OSError) as error:
                outcome = error
        branch.result = Gap.SKIPPED if target.on_error == "skip" else Gap.MISSING
        self._recorder.fail(ended, outcome)
        self._fail(target.name, describe_branch(self._planner, branch.elements), outcome)

    def _fail(self, name: str, branch: str, error: BaseException) -> None:
        failure = Failure(name, branch, error, users_traceback(error))
        self._failures.setdefault(name, []).append(failure)

    def _finish(self, plan: TargetPlan) -> None:
        name = plan.target.name
        self._planner.results[name] = plan.results
        is_complete, has_failed = self._planner.is_complete(name), name in self._failures
        if plan.todo or plan.target.cue != "never" or plan.target.axes:
            self._store_attempt(plan, finished=is_complete and not has_failed)
        success: State = "built" if plan.todo else "skipped"
        self._end(name, "failed" if has_failed else success if is_complete else "blocked", plan)

    def _give_up(self, name: str, state: State) -> None:
        last = self._store.attempt(name) or Attempt(
            self._owner, False, [], {}, {}, None, timing_of(())
        )
        self._store.set_attempt(name, last._replace(finished=False))
        self._end(name, state, None)

    def _end(self, name: str, state: State, plan: TargetPlan | None) -> None:
        self._states[name] = state
        self._graph.done(name)
        tasks = len(plan.todo) if plan else 0
        self._progress(Progress(name, state, tasks, tasks))
        self._release_queue(name)
        if state in ("failed", "blocked"):
            self._release_blocked()

    def _release_queue(self, name: str) -> None:
        """A queue is closed as soon as none of its targets can run."""
        if target := self._may_run.pop(name, None):
            self._users[target.on] -= 1
            if not self._users[target.on]:
                self._planner.queues[target.on].close()

    def _release_blocked(self) -> None:
        for name, target in list(self._may_run.items()):
            ended = [each for each in self._order[name] if each not in self._may_run]
            if self._planner.lacking(target, ended):
                self._release_queue(name)

    def _store_attempt(self, plan: TargetPlan, finished: bool) -> None:
        """Store the target's `Attempt`. It keeps the last whole value until there is a new one."""
        planner, name = self._planner, plan.target.name
        last = self._store.attempt(name)
        value, timing = (last.value, last.timing) if last else (None, timing_of(()))
        if planner.is_complete(name) and (whole := planner.stored_value(name)):
            value, timing = whole.objects, [whole.seconds, whole.ended]
        branches = [branch.id for branch in plan.planned]
        inputs = planner.input_keys(self._order[name])
        attempt = Attempt(self._owner, finished, branches, plan.parts, inputs, value, timing)
        self._store.set_attempt(name, attempt)

    def _report(self) -> Report:
        def in_state(*states: State) -> list[str]:
            return [name for name in self._order if self._states[name] in states]

        failures = [failure for name in in_state("failed") for failure in self._failures[name]]
        skipped = in_state("skipped", "blocked")
        return Report(in_state("built"), skipped, in_state("failed"), in_state("blocked"), failures)


def describe_branch(planner: Planner, elements: Mapping[str, Input]) -> str:
    described = []
    for name, each in elements.items():
        with suppress(Exception):  # Loading the element may be what failed.
            described.append(f"{name}={reprlib.repr(planner.value(name, each))}")
    return ", ".join(described)
