"""Decides, for one target at a time, what can be kept, what must run, and why."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from callq.pipeline import values
from callq.pipeline.building.project import Code, Project
from callq.pipeline.code.digest import checksum
from callq.pipeline.errors import DefinitionError
from callq.pipeline.graph import Target
from callq.pipeline.store.files import mentioned
from callq.pipeline.store.store import Result, ResultStore
from callq.pipeline.worker.runner import Packed

MOST_BRANCHES = 1_000_000
NEW = "it has never been built"
DIFFERENT = "its code or inputs changed"


class Input(NamedTuple):
    """An argument: a stored value, a list of them, or one element of a stored value."""

    digest: str
    needs: Sequence[str]
    files: dict[str, str]
    objects: str | list[str] | None
    element: Any = None

    @property
    def key(self) -> str:
        return checksum([self.digest, self.files]) if self.files else self.digest


@dataclass(slots=True)
class Branch:
    """One call of a target's function. A target without branches has one, with no elements."""

    id: str
    key: str
    code: Code
    elements: dict[str, Input]
    result: Result | None = None


@dataclass
class TargetPlan:
    target: Target
    whole: dict[str, Input]
    branches: list[Branch | None] = field(default_factory=list)
    """In order. None stands for one whose element is missing, because a branch upstream failed."""
    todo: list[Branch] = field(default_factory=list)
    reason: str = ""

    def input_files(self, branch: Branch) -> dict[str, str]:
        inputs = *self.whole.values(), *branch.elements.values()
        return {path: digest for each in inputs for path, digest in each.files.items()}

    @property
    def results(self) -> list[Result | None]:
        return [branch.result if branch else None for branch in self.branches]


class Planner:
    """`cues` off, it takes a value that was once made from today's code and inputs as current."""

    def __init__(self, project: Project, store: ResultStore, cues: bool = True) -> None:
        self.project = project
        self.store = store
        self.results: dict[str, list[Result | None]] = {}
        """Of the targets dealt with so far. One that could not be planned has no entry."""
        self._cues = cues

    def is_complete(self, name: str) -> bool:
        return None not in self.results.get(name, [None])

    def lacking(self, target: Target, upstream: list[str]) -> list[str]:
        """The upstream targets without which not even one branch can be planned."""
        return [
            name
            for name in upstream
            if not self.is_complete(name)
            and not (name in target.axes and name in self.results and self._is_branched(name))
        ]

    def plan(self, target: Target, upstream: list[str]) -> TargetPlan:
        plan = TargetPlan(
            target, {name: self._whole(name) for name in upstream if name not in target.axes}
        )
        common = checksum([(name, each.key) for name, each in sorted(plan.whole.items())])
        needs = frozenset().union(*(each.needs for each in plan.whole.values()))
        known: dict[str, Branch] = {}  # Equal elements make one branch, with one seed.
        for elements in self._combinations(target):
            if elements is None:
                plan.branches.append(None)
                continue
            identity = checksum([(name, each.digest) for name, each in elements.items()])
            if identity not in known:
                brought = needs.union(*(each.needs for each in elements.values()))
                code = self.project.code(target.name, brought)
                key = checksum([code.digest, common, [each.key for each in elements.values()]])
                known[identity] = branch = Branch(identity, key, code, elements)
                if trouble := self._adopt(target, branch):
                    plan.todo.append(branch)
                    plan.reason = plan.reason or trouble
            plan.branches.append(known[identity])
        return plan

    def pack(self, name: str, each: Input) -> Packed:
        if each.objects is None:
            return values.dump(each.element, self.project.names)
        if isinstance(each.objects, list):
            return [self.store.load(one, name) for one in each.objects]
        return self.store.load(each.objects, name)

    def load(self, name: str, result: Result) -> Any:
        return values.load(self.store.load(result.object, name), self.project.names)

    def input_keys(self, upstream: list[str]) -> dict[str, str]:
        return {name: self._whole(name).key for name in upstream if self.is_complete(name)}

    def changed_file(self, files: dict[str, str]) -> str | None:
        """Says which of `files` no longer has its recorded contents, if any."""
        for path, digest in files.items():
            if (now := self.store.contents.of_path(path)) != digest:
                return f"file `{path}` {'changed' if now else 'is missing'}"
        return None

    def _adopt(self, target: Target, branch: Branch) -> str | None:
        """Give the branch its stored result, or return why not."""
        result = self.store.result(target.name, branch.id)
        if self._cues and target.cue == "always":
            return 'its cue is "always"'
        if self._cues and target.cue != "never" and (unknown := branch.code.reach.unknown):
            return f"it always reruns, because {unknown[0]}"
        if result is None:
            return NEW
        if result.key != branch.key and target.cue != "never":
            return DIFFERENT
        if not self.store.has(result.object):
            return "its stored value is damaged or missing"
        if not all(map(self.project.defines, result.needs)):
            return "its stored value uses a class or function that is gone"
        if result.files and target.cue == "never":  # Those downstream must still see an edit.
            now = {path: self.store.contents.of_path(path) or "" for path in result.files}
            result = result._replace(files=now)
        if trouble := self.changed_file(result.files):
            return trouble
        branch.result = result
        return None

    def _is_branched(self, name: str) -> bool:
        return bool(self.project.targets[name].axes)

    def _whole(self, name: str) -> Input:
        parts = [_as_input(result) for result in self.results[name] if result]
        if not self._is_branched(name):
            return parts[0]
        return Input(
            checksum(["branches", [part.digest for part in parts]]),
            sorted({need for part in parts for need in part.needs}),
            {path: digest for part in parts for path, digest in part.files.items()},
            [str(part.objects) for part in parts],
        )

    def _combinations(self, target: Target) -> Iterator[dict[str, Input] | None]:
        columns = {name: self._elements(name) for name in target.axes}
        lengths = {name: len(columns[name]) for name in target.map}
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
            raise DefinitionError(f"map needs the same number of elements from each, but {found}")
        zipped = [list(zip(*(columns[name] for name in target.map), strict=True))]
        groups = zipped * bool(target.map) + [[(x,) for x in columns[n]] for n in target.cross]
        if (count := math.prod(map(len, groups))) > MOST_BRANCHES:
            raise DefinitionError(f"it has {count:,} branches, and the limit is {MOST_BRANCHES:,}")
        for combination in itertools.product(*groups):
            row: list[Any] = [element for group in combination for element in group]
            # By name, so that the order in which the axes are listed changes no branch.
            yield None if None in row else dict(sorted(zip(target.axes, row, strict=True)))

    def _elements(self, name: str) -> list[Input | None]:
        results = self.results[name]
        if self._is_branched(name):
            return [result and _as_input(result) for result in results]
        assert results[0]
        value, files = self.load(name, results[0]), results[0].files
        is_array = getattr(value, "ndim", 0) > 0 and not hasattr(value, "columns")
        if isinstance(value, str | bytes) or not (isinstance(value, Sequence) or is_array):
            raise DefinitionError(
                f"to be branched over, `{name}` must return a list, tuple, range or array, "
                f"not {type(value).__name__}"
            )
        if len(value) > MOST_BRANCHES:
            raise DefinitionError(f"`{name}` has more than the limit of {MOST_BRANCHES:,} elements")
        return [self._element(element, files) for element in value]

    def _element(self, element: Any, files: dict[str, str]) -> Input:
        own = (
            {path: files[path] for path in mentioned(element) if path in files} if files else files
        )
        return Input(*values.stamp(element, self.project.names), own, None, element)


def _as_input(result: Result) -> Input:
    return Input(result.digest, result.needs, result.files, result.object)
