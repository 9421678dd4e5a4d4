"""What a named pool's worker reads once and then keeps: its settings, in variables and files.

A web process that starts after one of those has changed must not get the old value, any more than
old code. So they go into the pool's record of its sources. That is the variables and files that the
user's modules read as they are imported, and the variables that set-ups and factories read. A
factory's files are left out: replacing its weights is what `swap` is for.

A variable that the worker's own code wrote is no setting. torch, for one, reads and sets a variable
as it is imported, so a client that has imported it would differ from one that has not.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from callq import _compat
from callq.shipping import sources
from callq.shipping.importable import is_own
from callq.watching import SETTINGS_LIBRARIES, Handlers, asker, package_of, watching


class _Reads:
    def __init__(self) -> None:
        self.variables: set[str] = set()
        self.assigned: set[str] = set()
        self.files: set[str] = set()
        self.written: set[str] = set()

    def on_getenv(self, _frame: FrameType, name: str) -> None:
        self.variables.add(name)

    def on_environ(self, frame: FrameType) -> None:
        """A library that goes through every variable is most often copying them for a command."""
        frame = asker(frame)
        if package_of(frame) in SETTINGS_LIBRARIES or is_own(frame.f_code.co_filename):
            self.variables.add(sources.EVERY)

    def on_setenv(self, frame: FrameType, name: str) -> None:
        if package_of(asker(frame)) != "callq":  # callq itself sets a client's variables
            self.assigned.add(name)

    def on_open(self, frame: FrameType, path: Any, _mode: Any, flags: int) -> None:
        path = os.path.abspath(os.fsdecode(path))
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.written.add(path)
        elif _is_in_the_users_import(frame):
            self.files.add(path)


@contextmanager
def noted(with_files: bool) -> Iterator[None]:
    if not sources.RECORD:
        yield
        return
    reads = _Reads()
    handlers: Handlers = {
        "getenv": reads.on_getenv,
        "environ": reads.on_environ,
        "setenv": reads.on_setenv,
        **({"open": reads.on_open} if with_files else {}),
    }
    try:
        with watching(handlers):
            yield
    finally:
        settings = sources.settings(reads.variables - reads.assigned, reads.files - reads.written)
        sources.note(settings)


def _is_in_the_users_import(frame: FrameType | None) -> bool:
    """Whether a user's module is being imported here, and not a library or the import system."""
    while frame and not _compat.is_import(frame) and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and is_own(frame.f_code.co_filename)
