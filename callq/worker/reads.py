"""What a named pool's worker reads once and then keeps: its settings, in variables and files.

A web process that starts after one of those has changed must not get the old value, any more than
old code. So they go into the pool's record of its sources. That is the variables and files that the
user's modules read as they are imported, and the variables that set-ups and factories read. A
factory's files are left out: replacing its weights is what `swap` is for.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

from callq import _compat
from callq.shipping import sources
from callq.shipping.environment import ENVIRONMENT_HELPERS, SETTINGS_LIBRARIES
from callq.shipping.importable import is_own


class _Reads:
    def __init__(self, with_files: bool) -> None:
        self.with_files = with_files
        self.variables: set[str] = set()
        self.being_copied: set[str] = set()
        self.read: set[str] = set()
        self.written: set[str] = set()


_active: list[_Reads] = []


@contextmanager
def noted(with_files: bool) -> Iterator[None]:
    if not sources.RECORD:
        yield
        return
    _listen()
    _active.append(reads := _Reads(with_files))
    try:
        yield
    finally:
        _active.remove(reads)
        settings = sources.settings(reads.variables, reads.read - reads.written)
        sources.append(sources.RECORD, settings)


@cache
def _listen() -> None:
    base: Any = type(os.environ)

    class Environ(base):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            for reads in _active[-1:]:
                if name in reads.being_copied and _is_copying(sys._getframe(1)):
                    reads.being_copied.remove(name)
                else:
                    reads.variables.add(name)
            return super().__getitem__(name)

        def __iter__(self) -> Any:
            for reads in _active[-1:]:
                reads.being_copied = set(super().__iter__())
                if _is_for_the_user(sys._getframe(1)):
                    reads.variables.add(sources.EVERY)
            return super().__iter__()

    os.environ.__class__ = Environ
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and event == "open" and type(arguments[0]) is not int:
        path, reads = os.path.abspath(os.fsdecode(arguments[0])), _active[-1]
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            reads.written.add(path)
        elif reads.with_files and _is_in_the_users_import(sys._getframe(1)):
            reads.read.add(path)


def _is_copying(frame: FrameType) -> bool:
    """A walk through the names alone must not hide the next look-up of each."""
    return frame.f_code.co_name != "get" and not is_own(frame.f_code.co_filename)


def _is_for_the_user(frame: FrameType | None) -> bool:
    """A library that goes through every variable is most often copying them for a command."""
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]):
        if package not in ENVIRONMENT_HELPERS:
            return package in SETTINGS_LIBRARIES or is_own(frame.f_code.co_filename)
        frame = frame.f_back
    return False


def _is_in_the_users_import(frame: FrameType | None) -> bool:
    """As opposed to that of a library, or the import system's own reading."""
    while frame and not _compat.is_import(frame) and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and is_own(frame.f_code.co_filename)
