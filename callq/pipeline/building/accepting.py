"""Files stored results under today's code, for `Pipeline.accept`.

Only the key and the record of code change. What a result read is checked by every later build, as
before. A result that was made from other arguments is left alone. So is a target whose globals
have changed along with something that an import read, since that input would pass for code.
"""

import logging
import time
from collections.abc import Collection, Mapping

from callq.pipeline.building.explain import refine_reasons
from callq.pipeline.building.freshness import DIFFERENT, inputs_of, inspector_for
from callq.pipeline.building.plan import FAILED, BranchPlan, Planner, TargetPlan, key_of
from callq.pipeline.building.project import digest_of, given_in
from callq.pipeline.errors import NotBuilt
from callq.pipeline.observed.inputs import Inputs
from callq.pipeline.store.entries import Attempt, Result, timing_of
from callq.pipeline.store.store import ResultStore

log = logging.getLogger("callq.pipeline")


def accept(planner: Planner, order: Mapping[str, list[str]], wanted: Collection[str]) -> list[str]:
    """Returns the targets accepted. The planner inspects, so upstream values may be outdated."""
    planner.project.examine(order)
    accepted = []
    for name, upstream in order.items():
        target = planner.project.targets[name]
        if planner.lacking(target, upstream):
            continue
        try:
            plan = planner.plan(target, upstream)
        except NotBuilt:  # An upstream value is lost, or cannot be loaded any more.
            continue
        if name in wanted and target.cue == "changed" and _accept(planner, plan, upstream):
            accepted.append(name)
            plan = planner.plan(target, upstream)
        planner.results[name] = plan.results
    return accepted


def _accept(planner: Planner, plan: TargetPlan, upstream: list[str]) -> bool:
    store, name, now = planner.store, plan.target.name, round(time.time(), 3)
    if (last := store.attempt(name)) is None:
        return False
    # A branch that the last build did not have may be from code that has really changed since.
    latest, has_changed = set(last.branches), False
    plan.todo = [branch for branch in plan.planned if branch.reason and branch.id in latest]
    refine_reasons(planner, plan, upstream)
    if _has_other_values(plan, last) and (change := _change_of_imports(planner, plan)):
        log.warning("`%s` is not accepted: %s, and an import read it", name, change)
        return False
    is_mixed, version = _is_mixed(store, name, last), digest_of(last.parts, plan.target.file)
    for branch in plan.todo:
        old, failure = store.result(name, branch.id), store.failure(name, branch.id)
        if old is None or (inputs := inputs_of(store, old.inputs)) is None:
            continue
        if is_mixed and old.version not in ("", version):
            continue  # An edit changed the other branches' values, and this branch missed it.
        is_loadable = all(map(planner.project.defines, old.needs))
        if not is_loadable or not _is_given_the_same(plan, branch, old, last):
            continue
        renewed = _with_todays_code(planner, plan, inputs)
        if (old.key, inputs) == (branch.key, renewed):
            continue
        new = old._replace(
            key=branch.key,
            inputs=store.add_inputs(renewed.identity, renewed.to_json()),
            given=plan.given(branch),
            accepted=[now, DIFFERENT if branch.reason == FAILED else branch.reason],
            version=plan.version,
        )
        store.set_result(name, branch.id, new, keep_earlier=True)
        if failure:  # The next build has to see whether that run overwrote the result's files.
            store.set_failure(name, branch.id, failure)
        has_changed = True
    if has_changed:
        store.set_attempt(name, last._replace(parts=plan.parts))
    return has_changed


def _is_mixed(store: ResultStore, name: str, last: Attempt) -> bool:
    """Whether the results are from several versions of the code, and are not the last whole value.

    A build that was killed records no failure, so only the results can tell.
    """
    results = [each for branch in last.branches if (each := store.result(name, branch))]
    if len({each.version for each in results}) < 2:
        return False
    whole = store.last_value(name)
    if whole is None or whole.names != [each.object for each in results]:
        return True
    # A path stays the same when its file is written anew, so any run since may have changed it.
    return any(x.files for x in results) and timing_of(results) != [whole.seconds, whole.ended]


def _is_given_the_same(plan: TargetPlan, branch: BranchPlan, result: Result, last: Attempt) -> bool:
    """Whether only code differs. An older result has no `given`, so its key is made again."""
    if result.given:
        return result.given == plan.given(branch)
    key = key_of(digest_of(last.parts, plan.target.file), plan.common, branch.elements)
    return result.key == key and given_in(last.parts) == given_in(branch.code.parts)


def _has_other_values(plan: TargetPlan, last: Attempt) -> bool:
    """Whether a global or the like has changed. A new name for a function or a value does not."""
    known = set(last.parts.values())
    for reach in {id(x.code.reach): x.code.reach for x in plan.todo}.values():
        for label, slot in reach.slots.items():
            if label in last.parts:
                if last.parts[label] != plan.parts[label]:
                    return True
            elif plan.parts[label] not in known and not callable(slot.get()):
                return True
    return False


def _change_of_imports(planner: Planner, plan: TargetPlan) -> str | None:
    store, inspector = planner.store, inspector_for(planner.project, planner.store, plan.target)
    results = (store.result(plan.target.name, branch.id) for branch in plan.todo)
    records = (inputs_of(store, x) for x in sorted({each.imported for each in results if each}))
    return next(filter(None, (inspector.change(each) for each in records if each)), None)


def _with_todays_code(planner: Planner, plan: TargetPlan, inputs: Inputs) -> Inputs:
    """Renew the digests of the classes that a task loaded by name, and of its queue's function."""
    project, queue = planner.project, planner.queues[plan.target.on]
    if inputs.unpickled and all(map(project.defines, inputs.unpickled)):
        inputs = inputs._replace(unpickled_digest=project.unpickled(tuple(inputs.unpickled))[0])
    if inputs.queue:
        queue.discover()
        if queue.identity.split()[1:] == inputs.queue.split()[1:]:  # Its `env=` is the same.
            inputs = inputs._replace(queue=queue.identity)
    return inputs
