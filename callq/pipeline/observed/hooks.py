"""What Python itself shows of a running task.

Audit events (PEP 578) tell of files, listings, sockets, commands and unpickled classes. There are
none for `os.environ`, `os.stat` or a send on an open socket, so those are wrapped while any task
runs and put back after the last. An audit hook cannot be removed; between tasks it returns at once.
"""

import os
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType
from typing import Any
from urllib.parse import unquote, urlsplit

from callq.pipeline.observed import traits
from callq.pipeline.observed.access import Access, Action, absolute, accessed, opened
from callq.pipeline.observed.places import is_code, is_users_code
from callq.shipping.environment import ENVIRONMENT_HELPERS, SETTINGS_LIBRARIES

# These look for code and read it.
_MACHINERY = (
    *("importlib", "_frozen_importlib", "zipimport", "pkgutil", "linecache", "inspect"),
    *("callq.pipeline.code", "numba"),
)
# These look for a file for their caller.
_PATH_HELPERS = {"pathlib", "genericpath", "posixpath", "ntpath"}
# The commands of these start workers, or ask about the machine.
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
    is_alone: bool
    """Whether the task has its process to itself, so that every thread works for it."""
    seeks_files: bool = False
    """Whether its code asks about files. A tracer cannot tell that from an import."""
    accesses: list[Access] = field(default_factory=list)
    sought: set[str] = field(default_factory=set)
    """The paths that such code tried itself, as opposed to a library that was about to write."""
    listed: list[str] = field(default_factory=list)
    """Each folder that Python listed, for whatever purpose."""
    variables: dict[str, str | None] = field(default_factory=dict)
    libraries_variables: set[str] = field(default_factory=set)
    assigned: dict[str, str | None] = field(default_factory=dict)
    """The variables that the task set, with the values from before."""
    walkers: set[CodeType] = field(default_factory=set)
    """The code that went through all variables, or copied them."""
    gave_environment: bool = False
    """Whether it gave a process variables of its choosing."""
    addresses: set[str] = field(default_factory=set)
    commands: list[list[str]] = field(default_factory=list)
    programs: set[str] = field(default_factory=set)
    """Those that it left to be found on the `PATH`."""
    unpickled: set[tuple[str, str]] = field(default_factory=set)
    _being_copied: set[str] = field(default_factory=set)
    _being_copied_by_a_library: set[str] = field(default_factory=set)
    _globs: set[str] = field(default_factory=set)
    _other_threads: set[int | None] = field(default_factory=set)

    def on_open(self, frame: FrameType, path: Any, _mode: Any, flags: int) -> None:
        if not flags & os.O_CREAT:
            self._note_sought(frame, path)
        if not self.is_traced or os.fsdecode(path).endswith(".py"):
            self._add(frame, opened(os.fsdecode(path), os.getcwd(), flags))

    def on_path(self, frame: FrameType, action: Action, path: Any) -> None:
        if not self.is_traced:
            self._add(frame, accessed(action, os.fsdecode(path), os.getcwd()))

    def on_probe(self, frame: FrameType, path: Any, *_: Any) -> None:
        self._note_sought(frame, path)
        if not self.is_traced or os.fsdecode(path).endswith(".py"):
            self._add(frame, accessed("probe", os.fsdecode(path), os.getcwd()))

    def on_access(self, frame: FrameType, path: Any, mode: int = -1) -> None:
        """A mode that was given by keyword does not show, so it may be any."""
        self._note_sought(frame, path)
        access = accessed("probe", os.fsdecode(path), os.getcwd())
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
        self._globs.update([last, *("*/" if each == "**" else each for each in folders)])

    def on_listing(self, frame: FrameType, path: Any) -> None:
        path, folder = os.fsdecode(path or "."), os.getcwd()
        self.listed.append(absolute(path, folder))
        if _is_machinery(frame):
            return
        access = accessed("list", path, folder)
        self.listed.append(access.path)  # That has listed it once more.
        is_glob = any(
            _package(each) == "glob"
            or (_package(each) == "pathlib" and each.f_code.co_name in ("glob", "rglob"))
            for each in _library_frames(frame)
        )
        patterns = tuple(self._globs) if is_glob and self._globs else access.patterns
        self.accesses.append(access._replace(patterns=patterns))

    def on_socket(self, frame: FrameType, action: Action, address: Any) -> None:
        if not isinstance(address, tuple):
            self.on_path(frame, action, address)
        elif action == "connect" and "socketpair" not in frame.f_code.co_name:  # As on Windows.
            self.addresses.add(f"{address[0]}:{address[1]}")

    def on_send(self, frame: FrameType, sender: socket.socket, *_: Any) -> None:
        """A library may keep a connection that an earlier task opened."""
        is_wakeup = frame.f_code.co_name == "_write_to_self"  # asyncio's, over TCP on Windows.
        if isinstance(address := sender.getpeername(), tuple) and not is_wakeup:
            self.on_socket(frame, "connect", address)

    def on_command(self, frame: FrameType, command: Any) -> None:
        packages = {_package(each) for each in _library_frames(frame)}
        if packages.isdisjoint(_HARMLESS_LAUNCHERS) and not _is_machinery(frame):
            words = command if isinstance(command, list | tuple) else [*_SHELL, command]
            self.commands.append([os.fsdecode(word) for word in words])

    def on_popen(self, frame: FrameType, program: Any, words: Any, folder: Any, env: Any) -> None:
        self.gave_environment |= env is not None
        self.on_command(frame, words)
        if os.path.dirname(program):  # If it is missing or may not be run, nothing else shows.
            self.on_access(frame, os.path.join(folder or "", os.fsdecode(program)), os.X_OK)
        else:
            self.programs.add(os.fsdecode(program))

    def on_getenv(self, frame: FrameType, _environ: Any, key: Any) -> None:
        name = os.fsdecode(key)
        if name in self._being_copied:
            self._being_copied.remove(name)
        elif name not in self.assigned and _is_for_the_user(frame):
            self.variables.setdefault(name, os.environ.get(name))
        elif name in self._being_copied_by_a_library:
            self._being_copied_by_a_library.remove(name)
        elif name not in self.assigned and _is_for_a_library(frame):
            self.libraries_variables.add(name)

    def on_environ(self, frame: FrameType, _environ: Any) -> None:
        if _is_for_the_user(frame):
            walker = frame
            while _package(walker) in ENVIRONMENT_HELPERS and walker.f_back:
                walker = walker.f_back
            self.walkers.add(walker.f_code)
            self._being_copied = set(os.environ)
        else:
            self._being_copied_by_a_library = set(os.environ)

    def on_setenv(self, frame: FrameType, _environ: Any, key: Any, *_: Any) -> None:
        if _is_for_the_user(frame) or _package(frame) == "dotenv":
            name = os.fsdecode(key)
            self.assigned.setdefault(name, os.environ.get(name))
            if _package(frame) == "dotenv":  # It sets only what it found unset.
                self.variables.setdefault(name, self.assigned[name])

    def _note_sought(self, frame: FrameType, path: Any) -> None:
        if self.seeks_files and all(_package(x) in _PATH_HELPERS for x in _library_frames(frame)):
            self.sought.add(absolute(os.fsdecode(path), os.getcwd()))

    def _add(self, frame: FrameType, access: Access) -> None:
        is_data = access.action not in ("probe", "follow") and not is_code(access.path)
        if is_data or not _is_machinery(frame):
            self.accesses.append(access)


Handler = Callable[..., object]
"""Takes the notes, the frame that caused the event, and the event's arguments."""


def _as(action: Action) -> Handler:
    return lambda notes, frame, path, *_: notes.on_path(frame, action, path)


def _unless_in_folder(handler: Handler) -> Handler:
    """The event's last argument may be an open folder, from which no path can be worked out."""
    return lambda *arguments: arguments[-1] in (-1, None) and handler(*arguments)


_EVENTS: dict[str, Handler] = {
    "open": Notes.on_open,
    "os.listdir": Notes.on_listing,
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
}

_lock = threading.Lock()
_running: dict[int, list[Notes]] = {}  # By thread. A target may build a pipeline of its own.
_unwrapping = ExitStack()
_noting = threading.local()  # Set while a handler runs, since handlers cause events too.


@contextmanager
def noting(notes: Notes, functions: Iterable[FunctionType]) -> Iterator[None]:
    """Fill `notes` with what this thread does, and the threads that start meanwhile."""
    thread = threading.get_ident()
    if not notes.is_alone:
        notes._other_threads = {each.ident for each in threading.enumerate()}
    try:
        with _lock:
            if not _running:
                _add_audit_hook()
                _wrap(with_probes=notes.seeks_files or not notes.is_traced)
            _wrap_imported_probes(functions)
            _running.setdefault(thread, []).append(notes)
        yield
    finally:
        with _lock:
            if rest := [each for each in _running.pop(thread, []) if each is not notes]:
                _running[thread] = rest
            if not _running:
                _unwrapping.close()


@cache
def _add_audit_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _running and event in _EVENTS:
            _tell(_EVENTS[event], arguments)

    sys.addaudithook(hook)


def _tell(handler: Handler, arguments: tuple[Any, ...]) -> None:
    if getattr(_noting, "is_busy", False):
        return
    thread = threading.get_ident()
    everyone = [each for stack in list(_running.values()) for each in stack]
    try:
        _noting.is_busy = True
        for notes in _running.get(thread) or [
            x for x in everyone if thread not in x._other_threads
        ]:
            # A descriptor in place of a path, or an argument that the call itself will refuse.
            with suppress(TypeError, ValueError, OSError):
                handler(notes, sys._getframe(2), *arguments)
    finally:
        _noting.is_busy = False


def _wrap(with_probes: bool) -> None:
    for environ in (os.environ, getattr(os, "environb", None)):
        if environ is not None:
            _unwrapping.callback(setattr, environ, "__class__", type(environ))
            environ.__class__ = _noted_environ(environ.__class__)
    places: list[tuple[Any, str, Handler]] = [
        (socket.socket, "send", Notes.on_send),
        (socket.socket, "sendall", Notes.on_send),
    ]
    if ssl := sys.modules.get("ssl"):
        places.append((ssl.SSLSocket, "send", Notes.on_send))
    if with_probes:
        places += [(os, name, Notes.on_probe) for name in ("stat", "lstat")]
        places += (os, "access", Notes.on_access), (os, "readlink", _as("follow"))
        places += [(os.path, name, Notes.on_probe) for name in _NATIVE_PROBES]
    for owner, name, handler in places:
        original = getattr(owner, name)
        wrapper = _wrapper(original, handler)
        if name in vars(owner):
            _unwrapping.callback(setattr, owner, name, original)
        else:
            _unwrapping.callback(delattr, owner, name)
        setattr(owner, name, wrapper)
        # shutil looks `os.stat` up in these sets to learn which arguments it takes.
        for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in abilities:
                abilities.add(wrapper)
                _unwrapping.callback(abilities.discard, wrapper)


def _wrap_imported_probes(functions: Iterable[FunctionType]) -> None:
    """What `from os.path import exists` has left among the task's globals."""
    for function in functions if _NATIVE_PROBES else ():
        for name, value in list(function.__globals__.items()):
            if type(value) is BuiltinFunctionType and value in _NATIVE_PROBES.values():
                _unwrapping.callback(function.__globals__.__setitem__, name, value)
                function.__globals__[name] = _wrapper(value, Notes.on_probe)


@cache
def _noted_environ(base: Any) -> Any:
    """A subclass, as Python 3.13 keeps calling an old `__getitem__` if a class changes often."""
    handlers: dict[str, Handler] = {
        "__getitem__": Notes.on_getenv,
        "__iter__": Notes.on_environ,
        "__setitem__": Notes.on_setenv,
        "__delitem__": Notes.on_setenv,
    }
    methods = {name: _wrapper(getattr(base, name), each) for name, each in handlers.items()}
    return type(base)(base.__name__, (base,), methods)


@cache
def _wrapper(original: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _running and kwargs.get("dir_fd") is None:
            _tell(handler, args)
        return original(*args, **kwargs)

    return wrapper


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _library_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From this frame outwards, up to the user's code or callq's call of it."""
    while frame and not is_users_code(frame.f_code.co_filename):
        if frame.f_globals.get("__name__") == "callq.pipeline.worker.runner":
            return
        yield frame
        frame = frame.f_back


def _is_machinery(frame: FrameType) -> bool:
    modules = (str(each.f_globals.get("__name__")) for each in _library_frames(frame))
    return any(module.startswith(_MACHINERY) for module in modules)


def _is_for_the_user(frame: FrameType) -> bool:
    for each in _library_frames(frame):
        if _package(each) in SETTINGS_LIBRARIES:
            return True
        is_expanding = each.f_code.co_qualname.startswith("expandvars")
        if _package(each) not in ENVIRONMENT_HELPERS and not is_expanding:
            return False
    return True


def _is_for_a_library(frame: FrameType) -> bool:
    """An installed one that is at work. What an import reads, only a worker's first task sees."""
    packages = (_package(each) for each in _library_frames(frame))
    reader = next((each for each in packages if each not in ENVIRONMENT_HELPERS), "os")
    return reader not in (*sys.stdlib_module_names, "callq") and not _is_machinery(frame)
