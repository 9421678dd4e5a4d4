"""The record of what a result was made from, beyond its code and arguments, and the check of it.

A path is kept in the way that lets a copy of the project find its own file: relative to the current
folder if the task gave it so, relative to the project if it lies there, and otherwise whole.
"""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from callq.pipeline.code.digest import checksum
from callq.pipeline.observed import traits, variables
from callq.pipeline.observed.access import (
    Signature,
    absolute,
    names_in,
    relative,
    signature_of,
    target_of,
)
from callq.pipeline.observed.listings import Listing
from callq.pipeline.observed.places import Ignored, is_within
from callq.pipeline.observed.summary import WRITE_AHEAD_LOGS, Use
from callq.pipeline.observed.watch import Observation
from callq.pipeline.store.entries import OUTLINE
from callq.pipeline.store.files import Contents
from callq.pipeline.values import dotted

FROM_QUEUE = "from its queue"
"""In place of the digest of a variable that the queue's `env=` set."""

_ABSENT = "absent"
_UNSETTLED = "changed while it was read"
_SMALL_FILE = 1 << 16
_VERBS = {
    "contents": "read",
    "names": "listed",
    "size": "measured",
    "time": "measured",
    "link": "followed",
    "program": "found the program",
}


class PathInput(NamedTuple):
    aspect: str
    path: str
    in_project: bool
    state: str
    patterns: Sequence[str] = ()
    besides: Sequence[str] = ()
    """The names that the task itself wrote in a folder that it listed."""


class Inputs(NamedTuple):
    paths: list[PathInput]
    variables: dict[str, str]
    unpickled: list[str]
    """Definitions and packages, as in a value's needs."""
    unpickled_digest: str
    unknown: str
    """Why callq cannot tell whether the result is current."""
    origins: list[str]
    """The project's folder and the current one, if an absolute path may have come from them."""
    is_pinned: bool
    """Whether the result holds only while the project stays where it was."""
    has_programs: bool = False
    """Whether the programs that the task ran are among the paths. Format 2 left them out."""
    queue: str = ""
    """The identity of the task's queue, if the result depends on the queue."""

    @classmethod
    def from_json(cls, entry: list[Any]) -> "Inputs":
        return cls([PathInput(*each) for each in entry[0]], *entry[1:])

    def to_json(self) -> list[Any]:
        return [[list(each) for each in self.paths], *self[1:]]

    @property
    def identity(self) -> str:
        """The id's first half stands for what was looked at, and its second for what was found."""
        paths = [each._replace(state="") for each in self.paths]
        outline = json.dumps([paths, list(self.variables), *self[2:]])
        return checksum(outline)[:OUTLINE] + checksum(json.dumps(self))[OUTLINE:]

    @property
    def ran_programs(self) -> bool:
        return any(each.aspect == "program" for each in self.paths)

    @property
    def uses_environment(self) -> bool:
        return bool(self.variables) or self.ran_programs

    def unsure_of(self, variable: str) -> "Inputs":
        cause = f"its worker has another value for environment variable `{variable}`"
        return self._replace(unknown=cause)

    def describe(self) -> Iterator[str]:
        for each in self.paths:
            is_probe = each.aspect == "presence" or each.state == _ABSENT
            verb = "looked for" if is_probe else _VERBS.get(each.aspect)
            verb = verb or f"looked at the {each.aspect} of"
            yield f"{verb} {each.path}"
        yield from (f"read ${name}" for name in self.variables)
        yield from (f"loaded {dotted(name)}" for name in self.unpickled)


class Inspector:
    """Records and checks the inputs of one target. It looks at each path once."""

    def __init__(
        self, contents: Contents, store: Path, roots: Sequence[str], ignore: Sequence[str]
    ) -> None:
        self._contents, self._store, self._roots = contents, str(store), roots
        self._folder = os.getcwd()
        self._origins = [roots[-1], self._folder]
        self._ignored = Ignored(ignore, [self._folder, *roots])
        self._cached_state = cache(self._state)
        self._listing_of = cache(lambda folder: Listing(names_in(folder)))
        self._program = cache(self._find_program)
        self._variable = cache(lambda name: variables.current_digest(name, self._ignored))
        self._spells_root = cache(self._file_spells_root)

    def record(self, seen: Observation, holds_root: bool, shares_files: bool) -> Inputs:
        """`shares_files` says that the worker shares this process's files."""
        written: dict[str, list[str]] = {}
        for folder, name in map(os.path.split, sorted(seen.files.written)):
            written.setdefault(folder, []).append(name)
        paths = [self._record(use, written.get(use.access.path, [])) for use in seen.files.uses]
        now = {name: self._variable(name) for name in seen.variables}
        unknown = seen.unknown
        if not shares_files:  # Which programs another machine has is that machine's affair.
            paths = [each for each in paths if each.aspect != "program"]
        if not shares_files and paths:
            unknown = f"it read `{paths[0].path}` on a worker whose files this process cannot see"
            paths = []
        if any(each.in_project for each in paths):
            read = (x.access for x in seen.files.uses if x.aspect == "contents")
            holds_root |= seen.spells_root or any(
                self._spells_root(x.path, x.signature) for x in read
            )
        has_absolute = any(each.in_project or os.path.isabs(each.path) for each in paths)
        origins = self._origins if holds_root or has_absolute else []
        return Inputs(paths, dict(sorted(now.items())), [], "", unknown, origins, holds_root, True)

    def other_variables(self, seen: Observation) -> list[str]:
        """The variables for which the worker had another value than this process has."""
        return [x for x, each in seen.variables.items() if each not in (None, self._variable(x))]

    def other_programs(self, seen: Observation) -> list[PathInput]:
        """The programs that the worker found on its `PATH`, where ours finds another or none."""
        found = (use.access for use in seen.files.uses if use.aspect == "program")
        return [
            PathInput("program", each.names[0], False, state)
            for each in found
            if (state := self._program(each.names[0])) != self._program(each.path)
        ]

    def change(self, inputs: Inputs) -> str | None:
        """Names the first input that is no longer as it was."""
        if inputs.is_pinned and inputs.origins[0] != self._origins[0]:
            return f"it holds a path into {inputs.origins[0]}, from where the project has moved"
        for each in inputs.paths:
            if problem := self._compare(each, self._locate(each)):
                return problem
            for other in self._counterparts(each, inputs.origins):
                if os.path.exists(other) and self._compare(each, other):
                    return f"from here it may read `{other}` in place of `{each.path}`"
        for name, digest in inputs.variables.items():
            if digest not in (FROM_QUEUE, self._variable(name)):
                one = f"environment variable `{name}`"
                return f"{'the environment' if name == variables.EVERY else one} changed"
        return None

    def as_now(self, inputs: Inputs) -> Inputs:
        """What a task that looked at the same things would find now."""
        paths = [x._replace(state=self._current(x, self._locate(x))) for x in inputs.paths]
        now = {k: self._variable(k) for k, each in inputs.variables.items() if each != FROM_QUEUE}
        return inputs._replace(paths=paths, variables=inputs.variables | now)

    def _current(self, each: PathInput, path: str) -> str:
        return self._cached_state(each.aspect, path, tuple(each.patterns), tuple(each.besides))

    def _counterparts(self, each: PathInput, origins: list[str]) -> Iterator[str]:
        """Where an absolute path leads now, if it was made from a folder that has since changed."""
        is_absolute = each.in_project or os.path.isabs(each.path)
        if origins != self._origins and is_absolute and each.aspect != "program":
            path = os.path.join(origins[0], each.path)
            for then, now in zip(origins, self._origins, strict=True):
                if then != now:
                    yield absolute(relative(path, then), now)

    def _compare(self, each: PathInput, path: str) -> str | None:
        if (now := self._current(each, path)) == each.state:
            return None
        if each.aspect in traits.ALL:
            return f"the {each.aspect} of `{each.path}` changed"
        is_folder = any(state.startswith("folder") for state in (now, each.state))
        noun = "folder" if each.aspect == "names" or is_folder else "file"
        noun = each.aspect if each.aspect in ("link", "program") else noun
        return f"{noun} `{each.path}` {_verb(each.state, now)}"

    def _record(self, use: Use, written: list[str]) -> PathInput:
        aspect, access = use
        if aspect == "program":
            return PathInput(aspect, access.path, False, self._program(access.path))
        patterns = access.patterns if aspect == "names" else ()
        besides = written if aspect == "names" else []
        if aspect == "names":
            state = self._digest_of_names(access.path, access.names, besides)
        elif aspect == "link":
            state = _leads(access.names)
        elif aspect in traits.ALL:
            is_same = signature_of(access.path)[5:] == access.signature[5:]
            state = self._state(aspect, access.path, (), ()) if is_same else _UNSETTLED
        elif aspect != "contents":
            state = _status(aspect, access.signature)
        else:
            # The digest is of what the task read only if the file is as it was then.
            state = self._state(aspect, access.path, (), ())
            is_same = signature_of(access.path) == access.signature
            state = state if is_same or access.path.endswith(WRITE_AHEAD_LOGS) else _UNSETTLED
        root = next((each for each in self._roots if is_within(access.path, [each])), "")
        start = self._folder if access.folder == self._folder else root
        path = relative(access.path, start) if start else access.path
        in_project = bool(root) and access.folder != self._folder
        return PathInput(aspect, path, in_project, state, patterns, besides)

    def _locate(self, each: PathInput) -> str:
        if each.aspect == "program":  # A program is a name to find on the `PATH`.
            return each.path
        return absolute(each.path, self._roots[-1] if each.in_project else self._folder)

    def _state(
        self, aspect: str, path: str, patterns: Sequence[str], besides: Sequence[str]
    ) -> str:
        if aspect == "program":
            return self._program(path)
        if aspect == "link":
            return _leads(target_of(path))
        if aspect in traits.ALL:
            return checksum(traits.current(aspect, path))
        signature = signature_of(path)
        if aspect == "names" and signature[0] == "folder":
            return self._digest_of_names(path, self._listing_of(path).matching(patterns), besides)
        if aspect == "contents" and signature[0] == "file":
            is_empty_log = path.endswith(WRITE_AHEAD_LOGS) and not signature[1]
            return _ABSENT if is_empty_log else self._contents.of_file(path) or "unreadable"
        return _status(aspect, signature)

    def _find_program(self, name: str) -> str:
        """Which file the `PATH` gives for a name, through whatever links, and what is in it."""
        if (found := shutil.which(name)) is None:
            return _ABSENT
        path, folder = os.path.realpath(found), os.path.realpath(os.path.dirname(found))
        # The Pythons of all virtual environments are links to one file.
        if os.path.exists(os.path.join(os.path.dirname(folder), "pyvenv.cfg")):
            path = os.path.join(folder, name)
        place = relative(path, self._roots[-1]) if is_within(path, self._roots) else path
        return f"{place} {self._contents.of_file(path)}"

    def _digest_of_names(self, folder: str, names: Sequence[str], besides: Sequence[str]) -> str:
        left_out = {*besides, "__pycache__"}
        if os.path.dirname(self._store) == os.path.realpath(folder):
            left_out.add(os.path.basename(self._store))
        return checksum(
            [
                name
                for name in names
                if (bare := name.rstrip("/")) not in left_out
                and not self._ignored.has_path(os.path.join(folder, bare))
            ]
        )

    def _file_spells_root(self, path: str, signature: Signature) -> bool:
        """A path that came from a settings file stays as it is in a copy of the project."""
        with suppress(OSError):
            if signature[1] <= _SMALL_FILE:
                return any(os.fsencode(root) in Path(path).read_bytes() for root in self._roots)
        return False


def _verb(then: str, now: str) -> str:
    if then == _UNSETTLED:
        return _UNSETTLED
    return "is missing" if now == _ABSENT else "appeared" if then == _ABSENT else "changed"


def _leads(target: Sequence[str]) -> str:
    return f"to {target[0]}" if target else "no link"


def _status(aspect: str, signature: Signature) -> str:
    kind, size, _, modified, *_ = signature
    if (kind, aspect) == ("folder", "time"):
        return f"folder at {modified}"
    if kind != "file" or aspect not in ("size", "time"):
        return kind
    return f"{size} bytes" if aspect == "size" else f"{size} bytes at {modified}"
