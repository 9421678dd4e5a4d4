"""What the store says of each branch's last run: for `branches`, `log` and `debug`."""

import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from callq.pipeline.building.build import describe_branch
from callq.pipeline.building.freshness import inputs_of
from callq.pipeline.building.plan import (
    BranchPlan,
    Input,
    Planner,
    TargetPlan,
    Unplanned,
    branch_id,
)
from callq.pipeline.errors import DefinitionError, NotBuilt, PipelineError
from callq.pipeline.report import Branch
from callq.pipeline.store.entries import FailedRun, Result, Run

_FEW, _MOST_DETAILS = 5, 10  # The most branches shown one by one, and the most lines of a summary.


class LastRun(NamedTuple):
    elements: dict[str, Input]
    entry: Result | FailedRun | None
    is_outdated: bool
    id: str = ""

    @property
    def run(self) -> Run | None:
        return Run._make(self.entry.run) if self.entry and self.entry.run else None


class History:
    """Needs a planner with `Purpose.INSPECT`, so that outdated values stand in for current ones."""

    def __init__(self, planner: Planner, order: Mapping[str, list[str]]) -> None:
        self._planner, self._order = planner, order
        self._plans: dict[str, TargetPlan | PipelineError] = {}
        planner.project.examine(order)
        for name, upstream in order.items():
            target = planner.project.targets[name]
            try:
                if lacking := planner.lacking(target, upstream):
                    raise NotBuilt(f"`{name}` needs `{lacking[0]}`, which has no value")
                self._plans[name] = plan = planner.plan(target, upstream)
                planner.results[name] = plan.results
            except PipelineError as error:
                self._plans[name] = error

    def runs(self, name: str) -> list[LastRun]:
        if isinstance(plan := self._plans[name], PipelineError):
            raise plan
        return [self._last_run(name, branch) for branch in plan.branches]

    def results(self) -> Iterator[tuple[str, Result]]:
        """With its target, each branch's valid result, or else its latest."""
        for name, results in self._planner.results.items():
            yield from ((name, each) for each in results if isinstance(each, Result))

    def is_outdated(self) -> bool:
        planned = (name for name, plan in self._plans.items() if isinstance(plan, TargetPlan))
        return any(each.is_outdated for name in planned for each in self.runs(name))

    def branches(self, name: str) -> list[Branch]:
        return [self._record(name, each) for each in self.runs(name)]

    def log(self, name: str, all_branches: bool) -> Iterator[str]:
        """The lines of a target's log, or the reason why its branches cannot be worked out."""
        try:
            runs = self.runs(name)
        except PipelineError as error:
            yield f"{name}: {error}"
            return
        if len(runs) > _FEW and not all_branches:
            yield from self._summary(name, runs)
            runs = [each for each in runs if isinstance(each.entry, FailedRun)][:_FEW]
        for each in runs:
            branch = describe_branch(self._planner, each.elements)
            yield f"{name}{f' ({branch})' * bool(branch)}: {_headline(each)}"
            yield from (textwrap.indent(detail, "  ") for detail in self._details(each))

    def arguments(self, name: str, given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The id of the branch that `given` picks out, and the call's arguments."""
        planner = self._planner
        target = planner.project.targets[name]
        if unknown := given.keys() - target.parameters().keys():
            raise DefinitionError(f"target `{name}` has no parameter `{min(unknown)}`")
        elements = {axis: planner.element(given[axis]) for axis in target.axes if axis in given}
        identity = branch_id(dict(sorted(elements.items())))
        try:
            chosen = self._choose(name, given)
            identity, elements = chosen.id, chosen.elements
        except PipelineError:  # With every element given, it need not be a branch that exists.
            if len(elements) < len(target.axes):
                raise
        arguments = {x: planner.value(x, each) for x, each in elements.items() if x not in given}
        for each in self._order[name]:
            if each not in given and each not in target.axes:
                if not planner.is_complete(each):
                    raise NotBuilt(f"`{name}` needs `{each}`, which has no value: make or give it")
                arguments[each] = planner.value(each, planner.whole(each))
        return identity, arguments | given

    def _choose(self, name: str, given: dict[str, Any]) -> LastRun:
        """The only branch that fits `given`, or else the first fitting branch that failed."""
        axes = self._planner.project.targets[name].axes
        wanted = {axis: given[axis] for axis in axes if axis in given}
        fitting = [
            each
            for each in self.runs(name)
            if len(each.elements) == len(axes)
            and all(self._is_equal(x, each.elements[x], value) for x, value in wanted.items())
        ]
        failed = [each for each in fitting if isinstance(each.entry, FailedRun)]
        if failed or len(fitting) == 1 or (fitting and len(wanted) == len(axes)):
            return (failed or fitting)[0]
        missing = ", ".join(f"{axis}=..." for axis in axes if axis not in given)
        which = f"`{name}` with that {' and '.join(wanted)}" if wanted else f"`{name}`"
        problem = f"no branch of {which} failed" if fitting else f"there is no branch of {which}"
        raise DefinitionError(f"{problem}, so say which to call: {missing}")

    def _is_equal(self, axis: str, element: Input, value: Any) -> bool:
        if element.digest == self._planner.element(value).digest:
            return True
        stored = self._planner.value(axis, element)  # An array's element, typed as a plain number.
        return getattr(stored, "shape", None) == () and bool(stored == value)

    def _last_run(self, name: str, branch: BranchPlan | Unplanned) -> LastRun:
        if isinstance(branch, Unplanned):
            return LastRun(branch.elements, None, False)
        if branch.reason and (failure := self._planner.store.failure(name, branch.id)):
            return LastRun(branch.elements, failure, failure.key != branch.key, branch.id)
        result = branch.result if isinstance(branch.result, Result) else None
        return LastRun(branch.elements, result, bool(result and branch.reason), branch.id)

    def _record(self, name: str, last: LastRun) -> Branch:
        planner, entry, run = self._planner, last.entry, last.run
        axes, elements = planner.project.targets[name].axes, last.elements
        inputs = {x: planner.value(x, elements[x]) if x in elements else None for x in axes}
        seconds, warnings = (run.seconds, run.warnings) if run else (None, [])
        if isinstance(entry, FailedRun):
            return Branch(inputs, entry.status, None, self._error(name, entry), seconds, warnings)
        value = planner.load(name, entry.object) if entry else None
        return Branch(inputs, "success" if entry else "cancel", value, None, seconds, warnings)

    def _error(self, name: str, failure: FailedRun) -> BaseException:
        try:
            error: BaseException = self._planner.load(name, failure.error)
        except Exception:  # The error's class may be gone.
            return PipelineError(failure.traceback)
        return error

    def _summary(self, name: str, runs: list[LastRun]) -> Iterator[str]:
        """How many branches ended each way, and the details that most of them have."""
        counts = Counter(_status(each) + _remarks(each) for each in runs)
        outcomes = "; ".join(f"{count:,} {status}" for status, count in counts.most_common())
        timed = [each.run for each in runs if each.run]
        seconds = sum(each.seconds or 0 for each in timed)
        when = (
            f", {_at(max(x.ended for x in timed))} after {seconds:,.3f} s in all" if timed else ""
        )
        yield f"{name}: {len(runs):,} branches ({outcomes}){when}"
        details = Counter(
            x for each in runs for x in dict.fromkeys(self._details(each, is_brief=True))
        )
        for detail, count in details.most_common(_MOST_DETAILS):
            yield f"  {detail} ({count:,} of them)"
        if len(details) > _MOST_DETAILS:
            yield f"  and {len(details) - _MOST_DETAILS:,} more lines in the log of all branches"

    def _details(self, last: LastRun, is_brief: bool = False) -> Iterator[str]:
        if run := last.run:
            yield f"ran because {run.reason}"
            yield from (f"warning: {each}" for each in run.warnings)
        if isinstance(last.entry, FailedRun):
            traceback = last.entry.traceback.rstrip()
            yield traceback.rpartition("\n")[2] if is_brief else traceback
        elif last.entry:
            if accepted := last.entry.accepted:
                yield f"accepted {_at(accepted[0])}, although {accepted[1]}"
            yield from (f"declared {path}" for path in last.entry.files)
            if inputs := inputs_of(self._planner.store, last.entry.inputs):
                yield from inputs.describe()
                if inputs.unknown:
                    yield f"always reruns, because {inputs.unknown}"


def _headline(last: LastRun) -> str:
    words = [_status(last)]
    if run := last.run:
        words.append(_at(run.ended))
        words += [] if run.seconds is None else [f"after {run.seconds:,.3f} s"]
    return " ".join(words) + _remarks(last)


def _remarks(last: LastRun) -> str:
    is_accepted = isinstance(last.entry, Result) and bool(last.entry.accepted)
    return ", accepted" * is_accepted + ", now outdated" * last.is_outdated


def _status(last: LastRun) -> str:
    if isinstance(last.entry, FailedRun):
        return last.entry.status
    return "success" if last.entry else "not run"


def _at(moment: float) -> str:
    return time.strftime("at %Y-%m-%d %H:%M:%S", time.localtime(moment))
