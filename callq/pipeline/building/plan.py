"""Works out a target's branches from what lies upstream, and which of them have to run.

A branch's `id` is the digest of its elements, and stays the same through edits. Its `key` is the
digest of its code and all its arguments. A stored result is current if it has the same key, and if
what its task was seen to read is unchanged, which `freshness` checks.
"""

import enum
import itertools
import math
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from callq.pipeline import values
from callq.pipeline.building.freshness import Checker
from callq.pipeline.building.project import Code, Project, digest_of
from callq.pipeline.building.queues import Queue
from callq.pipeline.code import sources
from callq.pipeline.code.digest import checksum
from callq.pipeline.elements import MOST_BRANCHES, elements_of
from callq.pipeline.errors import DefinitionError, NotBuilt
from callq.pipeline.graph import Target
from callq.pipeline.store.entries import LastValue, Result, timing_of
from callq.pipeline.store.files import paths_in
from callq.pipeline.store.store import ResultStore
from callq.pipeline.worker.runner import Packed, unpack

FAILED = "its last build failed or did not finish"


class Purpose(enum.Enum):
    BUILD = enum.auto()
    READ = enum.auto()
    """A value that was once made from today's code and inputs is current, whatever its cue."""
    INSPECT = enum.auto()
    """A branch has the value that it had last, even if that is outdated."""


class Gap(enum.Enum):
    """Stands for a branch without a value. It keeps its place, so that `map` stays in step."""

    MISSING = enum.auto()
    SKIPPED = enum.auto()
    """The branch failed under `on_error="skip"`, or lies below a branch that did."""


class Input(NamedTuple):
    """An argument: a stored value, a list of them, or one element of a value."""

    digest: str
    needs: Sequence[str]
    files: dict[str, str]
    objects: str | list[str] | None
    element: Any = None

    @property
    def key(self) -> str:
        return checksum([self.digest, self.files]) if self.files else self.digest


@dataclass(slots=True)
class BranchPlan:
    """One call of a target's function. A target without branches has one, with no elements."""

    id: str
    key: str
    code: Code
    elements: dict[str, Input]
    result: Result | Gap = Gap.MISSING
    reason: str = ""
    """Why the branch has to run."""
    was_current: bool = False
    """Whether the store had a value from this code and these inputs when the branch was planned."""


class Unplanned(NamedTuple):
    """A branch that cannot run because an upstream branch has no value, with its other elements."""

    result: Gap
    elements: dict[str, Input]


@dataclass
class TargetPlan:
    target: Target
    whole: dict[str, Input]
    common: str
    """The digest of `whole`."""
    branches: list[BranchPlan | Unplanned] = field(default_factory=list)
    todo: list[BranchPlan] = field(default_factory=list)

    @property
    def planned(self) -> list[BranchPlan]:
        return [each for each in self.branches if isinstance(each, BranchPlan)]

    @property
    def results(self) -> list[Result | Gap]:
        """If every branch was skipped, the targets below have nothing to go on with."""
        results = [branch.result for branch in self.branches]
        return [Gap.MISSING] * len(results) if all(x is Gap.SKIPPED for x in results) else results

    @cached_property
    def parts(self) -> dict[str, str]:
        codes = {id(branch.code): branch.code for branch in self.planned}
        return {label: part for code in codes.values() for label, part in code.parts.items()}

    @cached_property
    def version(self) -> str:
        return digest_of(self.parts, self.target.file)

    def given(self, branch: BranchPlan) -> str:
        """The branch's key without its code: the part that `accept` does not cover."""
        return key_of(branch.code.given, self.common, branch.elements)

    def input_files(self, branch: BranchPlan) -> dict[str, str]:
        inputs = *self.whole.values(), *branch.elements.values()
        return {path: digest for each in inputs for path, digest in each.files.items()}


class Planner:
    """Plans targets one at a time, upstream first. The `forced` targets run in any case."""

    def __init__(
        self,
        project: Project,
        store: ResultStore,
        queues: Mapping[str, Queue],
        purpose: Purpose,
        forced: Collection[str] = (),
    ) -> None:
        self.project = project
        self.store = store
        self.queues = queues
        self.results: dict[str, list[Result | Gap]] = {}
        """By target, for those planned so far. A target that could not be planned has no entry."""
        self._purpose, self._forced = purpose, forced
        self._started_ns = time.time_ns()

    def is_complete(self, name: str) -> bool:
        return name in self.results and Gap.MISSING not in self.results[name]

    def lacking(self, target: Target, upstream: list[str]) -> list[str]:
        """The upstream targets without which not even one branch can be planned."""
        return [
            name
            for name in upstream
            if not self.is_complete(name)
            and not (name in target.axes and name in self.results and self._is_branched(name))
        ]

    def plan(self, target: Target, upstream: list[str]) -> TargetPlan:
        target.check_parameters(self.project.targets)
        if self._purpose is Purpose.INSPECT:
            self._check_loadable(upstream)
        whole = {name: self.whole(name) for name in upstream if name not in target.axes}
        plan = TargetPlan(target, whole, checksum([(x, whole[x].key) for x in sorted(whole)]))
        needs = frozenset().union(*(each.needs for each in whole.values()))
        checker = Checker(self.project, self.store, target, self.queues[target.on])
        repeats: dict[str, int] = {}
        codes: dict[frozenset[str], Code] = {}
        for elements in self._combinations(target):
            if isinstance(elements, Unplanned):
                plan.branches.append(elements)
                continue
            identity = branch_id(elements)
            repeats[identity] = repeat = repeats.get(identity, -1) + 1
            if repeat:  # Equal elements are separate branches, each with a seed of its own.
                identity = checksum([identity, repeat])
            brought = frozenset().union(*(each.needs for each in elements.values()))
            if brought not in codes:
                codes[brought] = self.project.code(target.name, needs | brought)
                self.check_imports(codes[brought])
            code = codes[brought]
            key = key_of(code.digest, plan.common, elements)
            plan.branches.append(branch := BranchPlan(identity, key, code, elements))
            self._decide(target, branch, checker)
            if branch.result is Gap.MISSING:
                plan.todo.append(branch)
        return plan

    def check_imports(self, code: Code) -> None:
        """Raises `StaleCode` if a file has changed since one of the code's modules read it."""
        root = self.project.origins.roots[-1]

        def files_of(module: str) -> list[str]:
            return [os.path.join(root, each) for each in self.store.imported_files(module)]

        sources.check_files(code.reach, files_of, self.store.contents.of_file, self._started_ns)

    def whole(self, name: str) -> Input:
        parts = [_as_input(each) for each in self.results[name] if isinstance(each, Result)]
        if not self._is_branched(name):
            return parts[0]
        return Input(
            checksum(["branches", [part.digest for part in parts]]),
            sorted({need for part in parts for need in part.needs}),
            {path: digest for part in parts for path, digest in part.files.items()},
            [str(part.objects) for part in parts],
        )

    def stored_value(self, name: str) -> LastValue | None:
        """The current value if there is one, since an edit may have been undone, or the last."""
        last = self.store.last_value(name)
        if not self.is_complete(name):
            return last
        timing = timing_of(each for each in self.results[name] if isinstance(each, Result))
        return LastValue(last.pipeline if last else "", self.whole(name).objects or [], *timing)

    def element(self, value: Any, files: dict[str, str] | None = None) -> Input:
        """Of the `files` that the upstream target declared, an element has only those it names."""
        own = {path: files[path] for path in paths_in(value) if path in files} if files else {}
        return Input(*values.stamp(value, self.project.names), own, None, value)

    def pack(self, name: str, each: Input, in_place: bool = True) -> Packed:
        if each.objects is None:
            return values.dump(each.element, self.project.names).blob
        if isinstance(each.objects, list):
            return [self.store.objects.load(one, name, in_place) for one in each.objects]
        return self.store.objects.load(each.objects, name, in_place)

    def value(self, name: str, each: Input) -> Any:
        """A copy, as a task would get."""
        return unpack(self.pack(name, each), self.project.names)

    def load(self, name: str, objects: str | list[str]) -> Any:
        return self.value(name, Input("", (), {}, objects))

    def input_keys(self, upstream: list[str]) -> dict[str, str]:
        return {name: self.whole(name).key for name in upstream if self.is_complete(name)}

    def _check_loadable(self, upstream: list[str]) -> None:
        """An outdated value may use a class or a function that has since been renamed."""
        for name in upstream:
            needs = {
                x for each in self.results[name] if isinstance(each, Result) for x in each.needs
            }
            if gone := sorted(values.dotted(x) for x in needs if not self.project.defines(x)):
                raise NotBuilt(f"the value of `{name}` uses `{gone[0]}`, which is gone")

    def _decide(self, target: Target, branch: BranchPlan, checker: Checker) -> None:
        """Give the branch a stored result, or the reason why it has to run."""
        failure = self.store.failure(target.name, branch.id)
        result, reason = checker.find(branch.id, branch.key, branch.code.reach, bool(failure))
        branch.was_current = result is not None
        if failure and (failure.was_current if result else failure.key == branch.key):
            result, reason = None, FAILED
        if self._purpose is Purpose.BUILD:
            unseen = checker.unknown(result) if result else None
            reason = self._reason_to_force(target, branch, unseen) or reason
        branch.reason = reason
        if result and not reason:
            branch.result = result
        elif reason == FAILED and target.on_error == "skip" and self._purpose is not Purpose.BUILD:
            branch.result = Gap.SKIPPED
        elif self._purpose is Purpose.INSPECT:
            branch.result = self.store.result(target.name, branch.id) or Gap.MISSING

    def _reason_to_force(self, target: Target, branch: BranchPlan, unseen: str | None) -> str:
        """Why a build runs the branch whatever the store holds."""
        if target.name in self._forced:
            return "it was forced"
        if target.cue == "always":
            return 'its cue is "always"'
        cause = next(iter(branch.code.reach.unknown), unseen)
        return f"it always reruns, because {cause}" if cause and target.cue != "never" else ""

    def _is_branched(self, name: str) -> bool:
        return bool(self.project.targets[name].axes)

    def _combinations(self, target: Target) -> Iterator[dict[str, Input] | Unplanned]:
        columns = {name: self._elements(target, name) for name in target.axes}
        lengths = {name: len(columns[name]) for name in target.map}
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
            raise DefinitionError(f"map needs the same number of elements from each, but {found}")
        zipped = [list(zip(*(columns[name] for name in target.map), strict=True))]
        groups = zipped * bool(target.map) + [[(x,) for x in columns[n]] for n in target.cross]
        if (count := math.prod(map(len, groups))) > MOST_BRANCHES:
            raise DefinitionError(f"it has {count:,} branches, and the limit is {MOST_BRANCHES:,}")
        for combination in itertools.product(*groups):
            row = [element for group in combination for element in group]
            pairs = zip(target.axes, row, strict=True)
            elements = {name: each for name, each in pairs if isinstance(each, Input)}
            if len(elements) < len(row):
                yield Unplanned(Gap.MISSING if Gap.MISSING in row else Gap.SKIPPED, elements)
            else:  # By name, so that the order in which the axes are listed changes no branch.
                yield dict(sorted(elements.items()))

    def _elements(self, target: Target, name: str) -> list[Input | Gap]:
        if name in target.literals:
            return [self.element(each) for each in target.literals[name]]
        results = self.results[name]
        if self._is_branched(name):
            return [each if isinstance(each, Gap) else _as_input(each) for each in results]
        whole = self.whole(name)
        value = self.value(name, whole)
        files = whole.files if self.project.targets[name].file else None
        subject = f"to be branched over, the value of `{name}` must be"
        return [self.element(each, files) for each in elements_of(value, subject)]


def key_of(code: str, common: str, elements: dict[str, Input]) -> str:
    return checksum([code, common, [each.key for each in elements.values()]])


def branch_id(elements: dict[str, Input]) -> str:
    """`elements` are in the order of their names."""
    return checksum([(name, each.digest) for name, each in elements.items()])


def _as_input(result: Result) -> Input:
    return Input(result.digest, result.needs, result.files, result.object)
