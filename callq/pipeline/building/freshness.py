"""Whether a stored result still holds, given that its code and arguments are known."""

import os
from functools import cache

from callq.pipeline.building.project import Project
from callq.pipeline.building.queues import Queue
from callq.pipeline.code.fingerprint import Fingerprint
from callq.pipeline.graph import Target
from callq.pipeline.observed.access import signature_of
from callq.pipeline.observed.inputs import Inputs, Inspector
from callq.pipeline.store.entries import Result
from callq.pipeline.store.files import Contents
from callq.pipeline.store.store import ResultStore

NEW = "it has never been built"
DIFFERENT = "its code or inputs changed"
_START_COMMANDS = "subprocess", "Popen", "check_call", "check_output", "system", "popen"


class Checker:
    """Checks one target's branches. What several of them read is checked only once."""

    def __init__(self, project: Project, store: ResultStore, target: Target, queue: Queue) -> None:
        self._project, self._store, self._target, self._queue = project, store, target, queue
        self._inspector = inspector_for(project, store, target)
        self._inputs = cache(lambda identity: inputs_of(store, identity))
        self._change = cache(self._check_inputs)
        self._valid_inputs = cache(self._find_valid_inputs)

    def find(
        self, branch: str, key: str, reach: Fingerprint, after_failure: bool
    ) -> tuple[Result | None, str]:
        """The branch's latest result if it is valid, or else a valid earlier one, or the reason."""
        name = self._target.name
        if (latest := self._store.result(name, branch)) is None:
            return None, NEW
        if self._target.cue == "never":  # The targets below must still see an edited file.
            now = {path: self._store.contents.of_path(path) or "" for path in latest.files}
            latest = latest._replace(files=now)
            problem = self._check_value(latest)
            return None if problem else latest, problem
        problem = DIFFERENT
        if latest.key == key:
            problem = self._check_value(latest) or self._change(latest.inputs, reach)
        if not problem and after_failure and not self._left_its_files(latest):
            problem = "a run that failed may have overwritten its files"
        if not problem:
            return latest, ""
        earlier = self._store.earlier_inputs(name, branch, key)
        for inputs in filter(None, (self._valid_inputs(each, reach) for each in earlier)):
            each = self._store.earlier_result(name, branch, key, inputs)
            if each and self._left_its_files(each) and not self._check_value(each):
                return each, ""
        return None, problem

    def unknown(self, result: Result) -> str:
        """Why callq cannot tell that the result is current, although it has seen no change."""
        inputs = self._inputs(result.inputs)
        return inputs.unknown if inputs else ""

    def _check_value(self, result: Result) -> str:
        if not self._store.objects.has(result.object):
            return "its stored value is damaged or missing"
        if not all(map(self._project.defines, result.needs)):
            return "its stored value uses a class or function that is gone"
        return changed_file(self._store.contents, result.files)

    def _find_valid_inputs(self, identity: str, reach: Fingerprint) -> str | None:
        """The id of stored inputs that are valid now, of the same paths and variables as these.

        That id is computed from today's files, so earlier versions of the data cost no checks.
        """
        if self._change(identity, reach) and (inputs := self._inputs(identity)):
            identity = self._inspector.as_now(inputs).identity
        return None if self._change(identity, reach) else identity

    def _check_inputs(self, identity: str, reach: Fingerprint) -> str:
        if (inputs := self._inputs(identity)) is None:
            return "there is no record of what it read"
        if not inputs.has_programs and not reach.names.isdisjoint(_START_COMMANDS):
            return "it was built by an earlier callq, which kept no record of the programs it ran"
        if problem := self._inspector.change(inputs):
            return problem
        if inputs.unpickled and not (
            all(map(self._project.defines, inputs.unpickled))
            and self._project.unpickled(tuple(inputs.unpickled))[0] == inputs.unpickled_digest
        ):
            return "the code of something that it loaded by name changed"
        return self._queue.change(inputs, reach, self._target)

    def _left_its_files(self, result: Result) -> bool:
        """Whether what the run wrote is still there. A later run may have written over it."""
        root = self._project.origins.roots[-1]
        return result.outputs is not None and all(
            list(signature_of(os.path.join(root, path))) == signature
            for path, signature in result.outputs.items()
        )


def inspector_for(project: Project, store: ResultStore, target: Target) -> Inspector:
    return Inspector(store.contents, store.folder, project.origins.roots, target.ignore)


def inputs_of(store: ResultStore, identity: str) -> Inputs | None:
    entry = store.inputs(identity)
    return Inputs.from_json(entry) if entry else None


def changed_file(contents: Contents, files: dict[str, str]) -> str:
    """Says which of the declared `files` no longer has its recorded contents, if any."""
    for path, digest in files.items():
        if (now := contents.of_path(path)) != digest:
            return f"file `{path}` {'changed' if now else 'is missing'}"
    return ""
