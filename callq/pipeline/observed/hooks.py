"""What Python itself shows of a running task.

Audit events tell of files, listings, sockets, commands and unpickled classes. There are none for
`os.stat` or a send on an open socket, so those are wrapped while any task runs.
"""

import os
import socket
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any
from urllib.parse import unquote, urlsplit

from callq.pipeline.observed import frames, traits
from callq.pipeline.observed.access import Access, Action, absolute, accessed, opened
from callq.pipeline.observed.places import is_code
from callq.watching import Patch, asker, package_of, reporting, watching

# These packages run commands only to start workers, or to ask about the machine.
_HARMLESS_LAUNCHERS = {"callq_backends", "loky", "joblib", "platform", "ctypes", "matplotlib"}
_SHELL = ("cmd", "/c") if sys.platform == "win32" else ("sh", "-c")
# On Windows some of these are written in C, and do not call `os.stat`.
_NATIVE_PROBES = {
    name: function
    for name in ("exists", "lexists", "isfile", "isdir", "islink", "isjunction")
    if type(function := getattr(os.path, name, None)) is BuiltinFunctionType
}


@dataclass(eq=False)
class Notes:
    """What one task was seen to do. With `is_traced`, files are left to the tracer."""

    is_traced: bool
    accesses: list[Access] = field(default_factory=list)
    sought: set[str] = field(default_factory=set)
    """The paths that the user's code tried itself, as opposed to a library about to write."""
    stats: defaultdict[str, list[Action]] = field(default_factory=lambda: defaultdict(list))
    """What each of Python's calls of `stat` on a path was for, which a trace does not show."""
    listed: defaultdict[str, list[tuple[str, ...]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """The patterns behind each of Python's listings of a folder. An import's listing has none."""
    walked: set[str] = field(default_factory=set)
    """The folders that the standard library listed. It asks only what kind each entry is."""
    variables: dict[str, str | None] = field(default_factory=dict)
    libraries_variables: set[str] = field(default_factory=set)
    assigned: dict[str, str | None] = field(default_factory=dict)
    """The variables that the task set, with the values from before."""
    reads_all_variables: bool = False
    addresses: set[str] = field(default_factory=set)
    fork_servers: set[str] = field(default_factory=set)
    """The sockets through which `multiprocessing` starts processes. They serve no data."""
    commands: list[list[str]] = field(default_factory=list)
    programs: set[str] = field(default_factory=set)
    """The programs that the task left to be found on the `PATH`."""
    unpickled: set[tuple[str, str]] = field(default_factory=set)
    _globs: set[str] = field(default_factory=set)

    def on_open(self, frame: FrameType, path: Any, _mode: Any, flags: int) -> None:
        path = os.fsdecode(path)
        if not flags & os.O_CREAT:
            self._note_sought(frame, path)
        if not self.is_traced or path.endswith(".py"):
            self._add(frame, opened(path, os.getcwd(), flags))

    def on_path(self, frame: FrameType, action: Action, path: Any) -> None:
        if not self.is_traced:
            self._add(frame, accessed(action, os.fsdecode(path), os.getcwd()))

    def on_probe(self, frame: FrameType, path: Any, action: Action = "probe") -> None:
        self._note_sought(frame, path := os.fsdecode(path))
        if not self.is_traced or path.endswith(".py"):
            self._add(frame, accessed(action, path, os.getcwd()))
        else:
            self.stats[absolute(path, os.getcwd())].append(action)

    def on_stat(self, frame: FrameType, path: Any) -> None:
        self.on_probe(frame, path, frames.purpose_of_stat(frame))

    def on_access(
        self, frame: FrameType, path: Any, mode: int = -1, action: Action = "probe"
    ) -> None:
        """A mode that was given by keyword does not show, so it may be any."""
        self._note_sought(frame, path := os.fsdecode(path))
        if not self.is_traced or path.endswith(".py"):
            access = accessed(action, path, os.getcwd())
            self._add(frame, access._replace(traits=traits.tested_by(mode)))

    def on_rename(self, frame: FrameType, source: Any, destination: Any, *_: Any) -> None:
        self.on_path(frame, "update", source)
        self.on_path(frame, "write", destination)

    def on_copy(self, frame: FrameType, source: Any, destination: Any, *_: Any) -> None:
        """How `shutil.copy2` copies on Windows, with no `open`."""
        self.on_open(frame, source, None, os.O_RDONLY)
        self.on_open(frame, destination, None, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def on_database(self, frame: FrameType, name: Any) -> None:
        if (path := os.fsdecode(name)).startswith("file:"):
            path = unquote(urlsplit(path).path)
        if path not in ("", ":memory:"):
            self.on_open(frame, path, None, os.O_RDWR | os.O_CREAT)
            self.on_path(frame, "probe", f"{path}-wal")

    def on_glob(self, pattern: Any) -> None:
        *folders, last = os.fsdecode(pattern).replace(os.sep, "/").split("/")
        self._globs.update([last, *("*/" if each == "**" else each for each in folders if each)])

    def on_listing(self, frame: FrameType, path: Any, entries: bool = True) -> None:
        """`entries`: the caller gets objects that can be asked for a size, and not just names."""
        path, folder = os.fsdecode(path or "."), os.getcwd()
        patterns = tuple(self._globs) if self._globs and frames.is_glob(frame) else ("*",)
        if frames.is_machinery(frame):
            patterns = ()
        if self.is_traced:
            self.listed[absolute(path, folder)].append(patterns)
            if not entries or package_of(frame) in ("os", "glob", "pathlib"):
                self.walked.add(absolute(path, folder))
        elif patterns:
            self.accesses.append(accessed("list", path, folder)._replace(patterns=patterns))

    def on_socket(self, frame: FrameType, action: Action, address: Any) -> None:
        if frame.f_globals.get("__name__") == "multiprocessing.forkserver":
            self.fork_servers.add(address)
        elif not isinstance(address, tuple):
            self.on_path(frame, action, address)
        elif action == "connect" and "socketpair" not in frame.f_code.co_name:  # As on Windows.
            self.addresses.add(f"{address[0]}:{address[1]}")

    def on_send(self, frame: FrameType, sender: socket.socket, *_: Any) -> None:
        """A library may keep a connection that an earlier task opened."""
        is_wakeup = frame.f_code.co_name == "_write_to_self"  # asyncio's, over TCP on Windows.
        if isinstance(address := sender.getpeername(), tuple) and not is_wakeup:
            self.on_socket(frame, "connect", address)

    def on_command(self, frame: FrameType, command: Any) -> None:
        packages = {package_of(each) for each in frames.library_frames(frame)}
        if packages.isdisjoint(_HARMLESS_LAUNCHERS) and not frames.is_machinery(frame):
            words = command if isinstance(command, list | tuple) else [*_SHELL, command]
            self.commands.append([os.fsdecode(word) for word in words])

    def on_popen(self, frame: FrameType, program: Any, words: Any, folder: Any, _env: Any) -> None:
        self.on_command(frame, words)
        # No other event shows a program that is missing or may not be run.
        if os.path.dirname(program):
            self.on_access(frame, os.path.join(folder or "", os.fsdecode(program)), os.X_OK, "run")
        elif not frames.is_machinery(frame):
            self.programs.add(os.fsdecode(program))

    def on_getenv(self, frame: FrameType, name: str) -> None:
        if name in self.assigned:
            return
        if frames.is_for_the_user(frame):
            self.variables.setdefault(name, os.environ.get(name))
        elif package_of(asker(frame)) != "callq" and not frames.is_machinery(frame):
            self.libraries_variables.add(name)

    def on_environ(self, frame: FrameType) -> None:
        """A library copies the environment for a command, but one that uses `items()` reads it."""
        is_installed = package_of(asker(frame)) not in (*sys.stdlib_module_names, "callq")
        is_search = is_installed and frame.f_code.co_qualname == "ItemsView.__iter__"
        if frames.is_for_the_user(frame) or (is_search and not frames.is_machinery(frame)):
            self.reads_all_variables = True

    def on_setenv(self, frame: FrameType, name: str) -> None:
        if frames.is_for_the_user(frame) or package_of(frame) == "dotenv":
            self.assigned.setdefault(name, os.environ.get(name))
            if package_of(frame) == "dotenv":  # dotenv sets only the variables that it found unset.
                self.variables.setdefault(name, self.assigned[name])

    def _note_sought(self, frame: FrameType, path: str) -> None:
        if frames.is_direct(frame):
            self.sought.add(absolute(path, os.getcwd()))

    def _add(self, frame: FrameType, access: Access) -> None:
        is_data = access.action not in ("probe", "follow") and not is_code(access.path)
        if is_data or not frames.is_machinery(frame):
            self.accesses.append(access)


Handler = Callable[..., object]
"""Takes the notes, the frame that caused the event, and the event's arguments."""


def _as(action: Action) -> Handler:
    return lambda notes, frame, path, *_: notes.on_path(frame, action, path)


def _unless_in_folder(handler: Handler) -> Handler:
    """Skip an event whose last argument is a `dir_fd`, from which no path can be worked out."""
    return lambda *arguments: arguments[-1] in (-1, None) and handler(*arguments)


_EVENTS: dict[str, Handler] = {
    "open": Notes.on_open,
    "os.listdir": partial(Notes.on_listing, entries=False),
    "os.scandir": Notes.on_listing,
    "os.rename": _unless_in_folder(Notes.on_rename),
    "os.mkdir": _unless_in_folder(_as("mkdir")),
    "os.remove": _unless_in_folder(_as("write")),
    "os.rmdir": _unless_in_folder(_as("write")),
    "_winapi.CopyFile2": Notes.on_copy,
    "ctypes.dlopen": _as("read"),
    "sqlite3.connect": Notes.on_database,
    "glob.glob": lambda notes, _, pattern, recursive: notes.on_glob(pattern),
    "pathlib.Path.glob": lambda notes, _, folder, pattern: notes.on_glob(pattern),
    "pathlib.Path.rglob": lambda notes, _, folder, pattern: notes.on_glob(f"**/{pattern}"),
    "socket.bind": lambda notes, frame, _, address: notes.on_socket(frame, "bind", address),
    "socket.connect": lambda notes, frame, _, address: notes.on_socket(frame, "connect", address),
    "socket.sendto": lambda notes, frame, _, address: notes.on_socket(frame, "connect", address),
    "subprocess.Popen": Notes.on_popen,
    "os.posix_spawn": lambda notes, frame, _, words, env: notes.on_command(frame, words),
    "os.system": Notes.on_command,
    "pickle.find_class": lambda notes, _, module, name: notes.unpickled.add((module, name)),
    "getenv": Notes.on_getenv,
    "environ": Notes.on_environ,
    "setenv": Notes.on_setenv,
    # These come from the patches below.
    "stat": Notes.on_stat,
    "exists": Notes.on_probe,
    "access": Notes.on_access,
    "readlink": _as("follow"),
    "send": Notes.on_send,
}


def _patch(owner: Any, name: str, event: str) -> Patch:
    return Patch(owner, name, lambda original: reporting(original, event))


_PATCHES = [
    *(_patch(socket.socket, name, "send") for name in ("send", "sendall")),
    *(_patch(os, name, "stat") for name in ("stat", "lstat")),
    *(_patch(os, name, name) for name in ("access", "readlink")),
    *(_patch(os.path, name, "exists") for name in _NATIVE_PROBES),
]


def noting(
    notes: Notes, functions: Iterable[FunctionType], is_alone: bool
) -> AbstractContextManager[None]:
    """`is_alone`: the task has its process to itself, so that every thread works for it."""
    patches = [*_PATCHES, *_imported_probes(functions)]
    if ssl := sys.modules.get("ssl"):
        patches.append(_patch(ssl.SSLSocket, "send", "send"))
    handlers = {event: MethodType(handler, notes) for event, handler in _EVENTS.items()}
    return watching(handlers, patches, all_threads=is_alone)


class _Globals:
    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


def _imported_probes(functions: Iterable[FunctionType]) -> Iterator[Patch]:
    """What `from os.path import exists` has left among the task's globals."""
    for function in functions if _NATIVE_PROBES else ():
        for name, value in list(function.__globals__.items()):
            if type(value) is BuiltinFunctionType and value in _NATIVE_PROBES.values():
                yield _patch(_Globals(function), name, "exists")
