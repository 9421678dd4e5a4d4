"""Tells a watcher what Python code does with files and the environment while a block runs.

A watcher is a table of handlers by event. Each handler gets the frame that caused the event, and
the event's arguments. Most events are Python's audit events (PEP 578). `os.environ` has none, so
it gets a subclass for as long as anyone watches, which adds these:

    getenv    a variable is looked up by its name
    environ   the code goes through all variables, or copies them
    setenv    a variable is about to be set or deleted

A watcher can add events of its own, with a `Patch`. An audit hook cannot be removed; while nobody
watches, it returns at once.
"""

import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, wraps
from types import FrameType
from typing import Any, NamedTuple

Handlers = Mapping[str, Callable[..., object]]

SETTINGS_LIBRARIES = {"decouple", "environs", "pydantic_settings"}
"""These read the environment on behalf of the program that uses them."""

# These pass a look-up on for their caller.
_HELPERS = {"os", "collections", "_collections_abc", "string", "re"}
# shutil looks `os.stat` up in these sets to learn which arguments it takes.
_ABILITIES = os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks


class Patch(NamedTuple):
    """An attribute that has another value while anyone watches."""

    owner: Any
    name: str
    replace: Callable[[Any], Any]
    """Makes the replacement from the original."""


class _Watcher(NamedTuple):
    handlers: Handlers
    other_threads: Collection[int | None]


class _Thread(threading.local):
    is_dispatching = False  # Handlers cause events too.
    walk: object = None  # The instruction that last went through all variables.


_lock = threading.Lock()
_watchers: dict[int, list[_Watcher]] = {}  # By the thread that is in their block.
_wanted: set[str] = set()  # The events that any watcher has had a handler for.
_replacements: set[Any] = set()
_originals: list[tuple[Any, str, Any]] = []  # Each with its owner and name. None if inherited.
_thread = _Thread()


@contextmanager
def watching(
    handlers: Handlers, patches: Iterable[Patch] = (), all_threads: bool = True
) -> Iterator[None]:
    """Without `all_threads`, only this thread is watched, and those that start meanwhile."""
    thread = threading.get_ident()
    others = () if all_threads else {each.ident for each in threading.enumerate()}
    watcher = _Watcher(handlers, others)
    try:
        with _lock:
            _add_audit_hook()
            _wanted.update(handlers)
            for patch in patches if _watchers else (*_ENVIRONMENT, *patches):
                _apply(patch)
            _watchers.setdefault(thread, []).append(watcher)
        yield
    finally:
        with _lock:
            if rest := [each for each in _watchers.pop(thread, []) if each is not watcher]:
                _watchers[thread] = rest
            if not _watchers:
                _undo_patches()


@cache
def reporting(original: Callable[..., Any], event: str) -> Callable[..., Any]:
    """A function that reports each call of it, with the positional arguments."""

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _watchers and kwargs.get("dir_fd") is None:  # Such a path cannot be worked out.
            _dispatch(event, sys._getframe(1), args)
        return original(*args, **kwargs)

    return wrapper


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def asker(frame: FrameType) -> FrameType:
    """The frame that wants a variable, past `os.getenv` and the like."""
    while frame.f_back and (
        package_of(frame) in _HELPERS or frame.f_code.co_qualname.startswith("expandvars")
    ):
        frame = frame.f_back
    return frame


def _apply(patch: Patch) -> None:
    owner, name, replace = patch
    if (original := getattr(owner, name)) in _replacements:
        return
    is_inherited = isinstance(owner, type) and name not in vars(owner)
    _originals.append((owner, name, None if is_inherited else original))
    _replacements.add(replacement := replace(original))
    setattr(owner, name, replacement)
    for abilities in _ABILITIES if owner is os else ():
        if original in abilities:
            abilities.add(replacement)


def _undo_patches() -> None:
    while _originals:
        owner, name, original = _originals.pop()
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
    for abilities in _ABILITIES:
        abilities -= _replacements
    _replacements.clear()


@cache
def _add_audit_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watchers and event in _wanted:
            _dispatch(event, sys._getframe(1), arguments)

    sys.addaudithook(hook)


def _dispatch(event: str, frame: FrameType, arguments: tuple[Any, ...]) -> None:
    if _thread.is_dispatching:
        return
    thread = threading.get_ident()
    watchers = _watchers.get(thread) or [
        each for stack in list(_watchers.values()) for each in stack
    ]
    try:
        _thread.is_dispatching = True
        for handlers, other_threads in watchers:
            if event in handlers and (thread in _watchers or thread not in other_threads):
                # A descriptor in place of a path, or an argument that the call itself will refuse.
                with suppress(TypeError, ValueError, OSError):
                    handlers[event](frame, *arguments)
    finally:
        _thread.is_dispatching = False


@cache
def _watched(base: Any) -> Any:
    """A subclass, as Python 3.13 keeps calling an old `__getitem__` if a class changes often."""

    class Environ(base):  # type: ignore[misc]
        def __getitem__(self, name: Any) -> Any:
            if not _is_part_of_a_walk(frame := sys._getframe(1)):
                _dispatch_variable("getenv", frame, name)
            return super().__getitem__(name)

        def __iter__(self) -> Any:
            _thread.walk = _instruction(frame := sys._getframe(1))
            _dispatch("environ", frame, ())
            return super().__iter__()

        def __setitem__(self, name: Any, value: Any) -> None:
            _dispatch_variable("setenv", sys._getframe(1), name)
            super().__setitem__(name, value)

        def __delitem__(self, name: Any) -> None:
            _dispatch_variable("setenv", sys._getframe(1), name)
            super().__delitem__(name)

    return Environ


def _dispatch_variable(event: str, frame: FrameType, name: Any) -> None:
    if isinstance(name, str | bytes):
        _dispatch(event, frame, (os.fsdecode(name),))


def _is_part_of_a_walk(frame: FrameType) -> bool:
    """`items()` and `dict(os.environ)` look up each name that they come to."""
    return frame.f_code.co_qualname.endswith("View.__iter__") or _thread.walk == _instruction(frame)


def _instruction(frame: FrameType) -> object:
    frame = asker(frame)
    return frame.f_code, frame.f_lasti


_ENVIRONMENT = [
    Patch(each, "__class__", _watched)
    for each in (os.environ, getattr(os, "environb", None))
    if each is not None
]
