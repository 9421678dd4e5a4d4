"""Putting a worker in the folder and the environment that a call describes (`surroundings.py`).

What `env=` gave the worker, and what it has changed itself, stays.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from callq.shipping.settings import declared, worker_options
from callq.shipping.settings.process import (
    ProcessState,
    current_identity,
)
from callq.shipping.settings.rows import Scope
from callq.wire import inheritance


class Follower:
    """Applies calls' surroundings. A value that differs from the last one set is the worker's."""

    def __init__(self, options: worker_options.OptionsFollower) -> None:
        self.options, self.declared = options, declared.DeclaredFollower(options.widest)
        self.applied: Any = None  # the message that was last followed
        self.roots: list[str] = []
        self._baseline: ProcessState | None = None
        self._last_place: Any = None

    def start(self, baseline: ProcessState) -> None:
        """Sets the state that later calls are relative to. First called before any user's code."""
        is_first, self._baseline = self._baseline is None, baseline
        self.applied = self._last_place = "unknown"
        if is_first:
            self._variables = dict(os.environ)
            self._own, self._defaults = inheritance.sort_out(self._variables)
            self._entered, self._argv = current_identity(), list(sys.argv)
            self._mask = os.umask(0o077)
            os.umask(self._mask)
            self.follow(None, None, {}, {})
        if baseline.umask not in (None, self._mask):
            self._set_umask(baseline.umask or 0)

    @contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Undoes changes to variables and declared settings, by code that the caller ran too."""
        variables = dict(os.environ) if self._baseline else None
        with self.declared.undoing_changes():
            try:
                yield
            finally:
                if variables is not None and variables != os.environ:
                    for name in os.environ.keys() - variables.keys():
                        del os.environ[name]
                    os.environ.update(variables)

    def _set_umask(self, mask: int) -> None:
        if (found := os.umask(mask)) == self._mask:
            self._mask = mask
        else:
            os.umask(found)

    def follow(
        self,
        message: bytes | None,
        place: Any,
        settings: worker_options.Pickled,
        rows: declared.Declared,
    ) -> None:
        """Applies the parts of `message`, and remembers the message so that a repeat is skipped."""
        self.applied = "unknown"
        if self._baseline is not None and place != self._last_place:
            self._move(self._baseline, *place or self._baseline.unchanged())
            self._last_place = place
        self.options.follow(settings)
        self.declared.follow(rows)
        self.applied = message

    def _move(
        self,
        baseline: ProcessState,
        folder: str | None,
        identity: tuple[int, int] | None,
        changes: dict[str, str | None],
        roots: list[str],
        argv: list[str],
        recursion_limit: int,
    ) -> None:
        if sys.argv == self._argv:
            sys.argv[:] = self._argv = argv
        sys.setrecursionlimit(max(recursion_limit, sys.getrecursionlimit()))
        self.roots += [root for root in roots if root not in self.roots]
        sys.path += [root for root in self.roots if root not in sys.path]
        # A worker that is in the right folder stays there: its path may have been renamed.
        if current_identity() == self._entered and (self._entered != identity or identity is None):
            _enter(folder)
            self._entered = current_identity()
        for name in changes:
            self._defaults.pop(name, None)
        self._set(baseline.variables | self._defaults | changes)

    def _set(self, wanted: dict[str, Any]) -> None:
        for name in (wanted.keys() | self._variables.keys()) - self._own:
            old, new = self._variables.get(name), wanted.get(name)
            if new == old:
                continue
            if os.environ.get(name) != old:
                self._own.add(name)
            elif new is None:
                del os.environ[name], self._variables[name]
            else:
                os.environ[name] = self._variables[name] = new
            if name == "TZ" and hasattr(time, "tzset"):
                time.tzset()


def _enter(folder: str | None) -> None:
    """If the folder is gone, enters another deleted one, so that no task reads a wrong file."""
    with suppress(OSError):
        if folder is not None:
            os.chdir(folder)
            return
    import tempfile

    with suppress(OSError):  # Windows does not remove a folder that is in use
        os.chdir(empty := tempfile.mkdtemp(prefix="callq-"))
        os.rmdir(empty)


def for_in_process_worker(has_own_thread: bool) -> Follower:
    """For a worker in the caller's process, which sees the rest as the caller does."""
    return Follower(
        worker_options.OptionsFollower(Scope.THREAD if has_own_thread else Scope.CONTEXT)
    )


here = Follower(worker_options.here)
