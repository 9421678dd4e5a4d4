"""Says which targets are outdated and why, without running any."""

import inspect
from collections.abc import Mapping
from typing import NamedTuple

from callq.pipeline.building.freshness import DIFFERENT, NEW
from callq.pipeline.building.plan import FAILED, Planner, TargetPlan
from callq.pipeline.building.project import IGNORED
from callq.pipeline.code.fingerprint import INPUT_CODE
from callq.pipeline.graph import Target
from callq.pipeline.store.entries import Attempt

_MOST_NAMED = 3
_UNBUILDABLE = "it cannot be built"


def explain_outdated(planner: Planner, order: Mapping[str, list[str]]) -> dict[str, str]:
    planner.project.examine(order)
    reasons = {}
    for name, upstream in order.items():
        try:
            reason = _reason(planner, planner.project.targets[name], upstream)
        except Exception as error:  # A build would fail here, and show the traceback.
            reason = f"{_UNBUILDABLE}: {error}"
        if reason:
            reasons[name] = reason
    return reasons


class Survey(NamedTuple):
    """The arguments of `explain_outdated`, and its answer."""

    planner: Planner
    order: Mapping[str, list[str]]
    reasons: dict[str, str]

    def state_of(self, name: str) -> str:
        """A target that is being built now is "unfinished"."""
        planner, order, reasons = self
        if name not in reasons:
            return "current"
        last = planner.store.attempt(name)
        if last is None or last.finished or not all(map(planner.is_complete, order[name])):
            return "outdated"
        has_failed = any(planner.store.failure(name, branch) for branch in last.branches)
        return "failed" if has_failed or reasons[name].startswith(_UNBUILDABLE) else "unfinished"


def refine_reasons(planner: Planner, plan: TargetPlan, upstream: list[str]) -> None:
    """Where a branch knows only that its key is new, say what differs from the last build."""
    vague = [branch for branch in plan.todo if branch.reason in (NEW, DIFFERENT)]
    if not vague or (last := planner.store.attempt(plan.target.name)) is None:
        return
    parts, inputs = plan.parts, planner.input_keys(upstream)
    changed = [f"upstream `{name}`" for name in inputs if inputs[name] != last.inputs.get(name)]
    added = [label for label in parts if label not in last.parts]
    added = added or [label for label in last.parts if label not in parts]
    cause = _edits(planner, plan.target, last, parts) or _changed(changed or added)
    known = set(last.branches)
    for branch in vague:
        if not last.finished and not (last.parts and cause):
            branch.reason = FAILED
        elif cause or branch.reason == DIFFERENT:
            branch.reason = cause or DIFFERENT
        else:
            is_lost = branch.id in known
            branch.reason = "part of its record is missing" if is_lost else "it has a new branch"


def _reason(planner: Planner, target: Target, upstream: list[str]) -> str | None:
    last = planner.store.attempt(target.name)
    waiting = [name for name in upstream if not planner.is_complete(name)]
    if waiting and target.cue == "never":  # Only what it branches over matters to it.
        upstream = list(target.axes)
        waiting = [name for name in waiting if name in upstream]
    if waiting:
        parts = dict(planner.project.code(target.name, frozenset()).parts)
        del parts[INPUT_CODE]  # The inputs' code is not known until upstream has run.
        own = _edits(planner, target, last, parts) if last else NEW
        return own or f"upstream `{waiting[0]}` is outdated"
    plan = planner.plan(target, upstream)
    planner.results[target.name] = plan.results
    refine_reasons(planner, plan, upstream)
    return plan.todo[0].reason if plan.todo else None


def _edits(planner: Planner, target: Target, last: Attempt, now: Mapping[str, str]) -> str:
    if last.parts and IGNORED not in last.parts:  # Every result since format 2 has that part.
        return "it was built by an earlier callq, which kept no record of what it read"
    definitions = planner.project.code(target.name, frozenset()).reach.definitions
    function = inspect.unwrap(target.function)
    return _changed(
        [
            "its code" if definitions.get(label) is function else label
            for label, part in now.items()
            if last.parts.get(label, part) != part
        ]
    )


def _changed(labels: list[str]) -> str:
    more = f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
    return f"{', '.join(labels[:_MOST_NAMED])}{more} changed" if labels else ""
