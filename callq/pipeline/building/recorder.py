"""Turns a task that has ended into an entry of the store."""

import logging
import os
import time
from contextlib import suppress
from functools import cache

from callq.loading import users_traceback
from callq.pipeline import values
from callq.pipeline.building.freshness import changed_file, inputs_of, inspector_for
from callq.pipeline.building.plan import BranchPlan, Planner, TargetPlan
from callq.pipeline.building.submitter import EndedTask
from callq.pipeline.code import sources
from callq.pipeline.errors import PipelineError
from callq.pipeline.observed.inputs import Inputs, Inspector
from callq.pipeline.observed.places import is_within
from callq.pipeline.store.entries import FailedRun, Result, Run
from callq.pipeline.worker.runner import TaskOutput

log = logging.getLogger("callq.pipeline")


class Recorder:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._project, self._store = planner, planner.project, planner.store
        self._inspector, self._as_now = cache(self._new_inspector), cache(self._read_again)
        self._warned: set[str] = set()

    def succeed(self, ended: EndedTask, output: TaskOutput) -> Result:
        """Raises `PipelineError` if the value cannot be trusted."""
        plan, branch, contents = ended.plan, ended.branch, self._store.contents
        if problem := changed_file(contents, plan.input_files(branch)):
            raise PipelineError(f"its input {problem} while the pipeline ran")
        if branch.code.reach.starts_workers:
            sources.check(branch.code.reach)
        if output.seen.imported:
            for module, paths in output.seen.imported.items():
                self._store.set_imported_files(module, [self._from_root(x) for x in paths])
            self._planner.check_imports(branch.code)
        files = {path: contents.of_path(path) or "" for path in output.paths}
        if missing := [path for path, digest in files.items() if not digest]:
            raise PipelineError(
                f"it returned `{missing[0]}`, which cannot be read from {os.getcwd()}"
            )
        inputs = self._inputs(plan, branch, output)
        if inputs.unknown:
            self.warn_of_reruns(plan, inputs.unknown)
        imported = ""
        if (seen := output.seen.at_import) and (seen.files.uses or seen.variables):
            inspector = self._inspector(plan.target.name)
            imported = self._add(inspector.record(seen, False, output.shares_files))
        result = Result(
            branch.key,
            self._store.objects.save(output.dumped.blob),
            output.stamp.digest,
            list(output.stamp.needs),
            files,
            self._add(inputs),
            self._outputs(output),
            list(_run(ended)),
            plan.given(branch),
            version=plan.version,
            imported=imported,
        )
        keep_earlier = plan.target.cue != "always" and not inputs.unknown
        self._store.set_result(plan.target.name, branch.id, result, keep_earlier)
        return result

    def confirmed(self, plan: TargetPlan, branch: BranchPlan, result: Result) -> Result:
        """A result that still holds, with what a later `accept` needs to know of today."""
        imported = result.imported and self._as_now(plan.target.name, result.imported)
        if (result.version, result.imported) == (plan.version, imported):
            return result
        return result._replace(given=plan.given(branch), version=plan.version, imported=imported)

    def fail(self, ended: EndedTask, error: BaseException) -> None:
        branch, names = ended.branch, self._project.names
        try:
            blob = values.dump(error, names).blob
            values.load(blob, names)
        except Exception:
            blob = values.dump(PipelineError(repr(error)), names).blob
        with suppress(OSError):  # The disk may be full. The report still has the error.
            saved, text = self._store.objects.save(blob), users_traceback(error)
            failure = FailedRun(
                branch.key, ended.status, saved, text, branch.was_current, [*_run(ended)]
            )
            self._store.set_failure(ended.plan.target.name, branch.id, failure)

    def warn_of_reruns(self, plan: TargetPlan, cause: str) -> None:
        name = plan.target.name
        if plan.target.cue == "changed" and name not in self._warned:
            self._warned.add(name)
            log.warning("`%s` reruns every time, because %s", name, cause)

    def _inputs(self, plan: TargetPlan, branch: BranchPlan, output: TaskOutput) -> Inputs:
        name, seen = plan.target.name, output.seen
        if (
            not output.shares_files
        ):  # A remote worker's copies of declared files are taken on trust.
            declared = [
                os.path.abspath(path) for path in (*plan.input_files(branch), *output.paths)
            ]
            seen.files.uses = [x for x in seen.files.uses if not is_within(x.access.path, declared)]
        inspector, queue = self._inspector(name), self._planner.queues[plan.target.on]
        inputs = inspector.record(seen, output.dumped.holds_root, output.shares_files)
        if other := [x for x in inspector.other_variables(seen) if not queue.is_cacheable_with(x)]:
            inputs = inputs.unsure_of(other[0])
        used = queue.used(inputs, branch.code.reach, plan.target)
        inputs = queue.add_dependencies(inputs, used, inspector.other_programs(seen))
        if not output.unpickled:
            return inputs
        if gone := [each for each in output.unpickled if not self._project.defines(each)]:
            return inputs._replace(unknown=f"it loaded `{gone[0]}`, which callq cannot find")
        digest, unknown = self._project.unpickled(tuple(output.unpickled))
        return inputs._replace(
            unpickled=output.unpickled,
            unpickled_digest=digest,
            unknown=next(iter(unknown), inputs.unknown),
        )

    def _new_inspector(self, name: str) -> Inspector:
        return inspector_for(self._project, self._store, self._project.targets[name])

    def _read_again(self, name: str, identity: str) -> str:
        inputs = inputs_of(self._store, identity)
        return self._add(self._new_inspector(name).as_now(inputs)) if inputs else ""

    def _add(self, inputs: Inputs) -> str:
        return self._store.add_inputs(inputs.identity, inputs.to_json())

    def _outputs(self, output: TaskOutput) -> dict[str, list[object]] | None:
        if output.seen.writes_unseen:
            return None
        outputs = output.seen.files.outputs
        return {self._from_root(path): list(signature) for path, signature in outputs.items()}

    def _from_root(self, path: str) -> str:
        root = self._project.origins.roots[-1]
        return os.path.relpath(path, root) if is_within(path, [root]) else path


def _run(ended: EndedTask) -> Run:
    seconds = ended.seconds and round(ended.seconds, 6)
    return Run(round(time.time(), 3), seconds, ended.branch.reason, list(ended.warnings))
