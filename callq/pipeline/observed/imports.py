"""What the imports in a worker read, such as a `matplotlibrc`.

A module is imported once, but every later task that uses it depends on what it read. So the reads
are kept for the life of the process, under the libraries that made them, and under the module if
that is the user's. A library's reads count for all its users. What the user's module made of a file
is among its values, which the fingerprint covers; the file itself counts only for a target whose
libraries the module configures.
"""

import genericpath
import importlib
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from callq import _compat
from callq.pipeline.code.environment import INCIDENTAL
from callq.pipeline.code.origins import is_users_code
from callq.pipeline.observed import frames, places
from callq.pipeline.observed.access import Access, Action, accessed, opened
from callq.pipeline.observed.summary import MetadataQueries, Use, summarise
from callq.watching import Patch, asker, package_of, reporting, watching


class _Reader(NamedTuple):
    module: str
    """The module whose top level was running, if it is the user's."""
    libraries: frozenset[str]


@dataclass
class Reads:
    accesses: list[Access] = field(default_factory=list)
    variables: dict[str, str | None] = field(default_factory=dict)
    listings: list[Use] = field(default_factory=list)
    """The folders that the user's module listed. Only `accept` looks at them."""

    @cached_property
    def uses(self) -> list[Use]:
        """What the imports depend on, without the files that they wrote."""
        summary = summarise(self.accesses, MetadataQueries(), lambda path: True)
        return [use for use in summary.uses if use.access.path not in summary.written]


_reads: defaultdict[_Reader, Reads] = defaultdict(Reads)
_tried: set[str] = set()
# Whether the caller has a variable that a library sets depends on what the caller has imported.
_set_by_libraries: set[str] = set()


def noted() -> AbstractContextManager[None]:
    return watching(_HANDLERS, _PATCHES)


def reads_for(libraries: Collection[str], configured: Collection[str]) -> Iterator[Reads]:
    for reader, reads in list(_reads.items()):
        if reader.module in configured or not reader.libraries.isdisjoint(libraries):
            yield reads


def of_users_modules() -> list[tuple[str, Reads]]:
    return [(reader.module, reads) for reader, reads in list(_reads.items()) if reader.module]


def change(libraries: Collection[str], configured: Collection[str]) -> str | None:
    """Names something that those imports read, and that is no longer as it was."""
    for reads in reads_for(libraries, configured):
        for use in reads.uses:
            if not places.is_system(use.access.path) and use.has_changed():
                return use.access.path
        for name, value in reads.variables.items():
            if os.environ.get(name) != value:
                return f"${name}"
    return None


def files_by_module(wanted: Collection[str]) -> dict[str, set[str]]:
    """The files that each of the user's modules read, or looked for in vain.

    After `from config import LIMIT` in a notebook, a task gets the value without the module. So the
    `wanted` ones are imported now, to see what they read.
    """
    for name in set(wanted) - _tried:
        _tried.add(name)
        with suppress(Exception, SystemExit):  # The task did not need the module.
            importlib.import_module(name)
    files = defaultdict(set)
    for module, reads in of_users_modules():
        for aspect, access in reads.uses:
            if aspect == "contents" or access.signature[0] == "absent":
                files[module].add(access.path)
    return dict(files)


def _reader(frame: FrameType) -> _Reader | None:
    """None unless an import is under way in this thread."""
    top: FrameType | None = frame
    while top and not (top.f_code.co_name == "<module>" and _is_imported(top)):
        top = top.f_back
    if top is None:
        return None
    packages = {package_of(each) for each in frames.library_frames(frame)}
    module = top.f_globals["__name__"] if is_users_code(top.f_code.co_filename) else ""
    return _Reader(module, frozenset(packages - sys.stdlib_module_names - {"callq"}))


def _is_imported(top: FrameType) -> bool:
    """Whether an import runs this top level, and not the worker's start or an `exec`."""
    return top.f_back is not None and _compat.is_import(top.f_back)


def _note(frame: FrameType, path: Any, action: Action, flags: int | None = None) -> None:
    if (reader := _reader(frame)) is None:
        return
    path, folder = os.fsdecode(path), os.getcwd()
    if not (places.is_code(path) or places.is_installed(path) or places.is_pseudo(path)):
        access = accessed(action, path, folder) if flags is None else opened(path, folder, flags)
        _reads[reader].accesses.append(access)
        vars(_reads[reader]).pop("uses", None)


def _on_listing(frame: FrameType, path: Any) -> None:
    if not frames.is_machinery(frame) and (reader := _reader(frame)) and reader.module:
        access = accessed("list", os.fsdecode(path or "."), os.getcwd())
        _reads[reader].listings += summarise([access], MetadataQueries(), lambda path: True).uses


def _on_getenv(frame: FrameType, name: str) -> None:
    counts = name not in INCIDENTAL or frames.is_for_the_user(frame)
    is_setting = counts and name not in _set_by_libraries
    if is_setting and package_of(asker(frame)) != "callq" and (reader := _reader(frame)):
        _reads[reader].variables.setdefault(name, os.environ.get(name))


def _on_setenv(frame: FrameType, name: str) -> None:
    if (reader := _reader(frame)) and not reader.module:
        _set_by_libraries.add(name)
        for reads in list(_reads.values()):
            reads.variables.pop(name, None)


class _ReportingOs:
    """`os` as `os.path` and `pathlib` see it. A module could keep a patched `os.stat` for good."""

    stat = staticmethod(reporting(os.stat, "stat"))

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)


_OS = _ReportingOs()
_HANDLERS: dict[str, Any] = {
    "open": lambda frame, path, _, flags: _note(frame, path, "read", flags),
    "stat": lambda frame, path: _note(frame, path, "probe"),
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "os.mkdir": lambda frame, path, *_: _note(frame, path, "mkdir"),
    "os.remove": lambda frame, path, *_: _note(frame, path, "write"),
    "os.rename": lambda frame, _, path, *rest: _note(frame, path, "write"),
    "getenv": _on_getenv,
    "setenv": _on_setenv,
}
_PATCHES = [
    Patch(module, "os", lambda _: _OS)
    for module in (genericpath, sys.modules[Path.stat.__module__])
]
