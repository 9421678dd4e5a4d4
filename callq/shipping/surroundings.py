"""The caller's folder and environment, which a local worker follows from task to task.

A queue tells its workers once how both stood when it was made. Each call then says how they differ
from that, which is most often not at all. So a task sees them as they were at its own `submit`,
whenever and wherever it runs. What `env=` gave a worker, and what it has changed itself, stays.
"""

import marshal
import os
import sys
import time
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from callq import _compat
from callq.shipping.modules import is_own
from callq.wire import inheritance

# Whether the folder was replaced under its own name is costly to ask, so small calls that follow
# each other ask only once in this many seconds.
_TOO_SOON = 1e-3


class Baseline(NamedTuple):
    folder: str | None  # None if it has been deleted
    variables: dict[str, str]


def _folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def _inode() -> int | None:
    try:
        return os.stat(".").st_ino
    except OSError:
        return None


class Surroundings:
    """For workers that do not follow: remote ones, and those in the caller's own process."""

    def now(self, is_small: bool) -> bytes | None:
        """What a call carries: None, or how the caller's differ from the baseline."""
        return None


class _Copy(NamedTuple):
    """Stands in for the count of a dict's edits, on a Python that keeps none."""

    mapping: dict[Any, Any]

    @property
    def value(self) -> dict[Any, Any]:
        return self.mapping.copy()


class CallersSurroundings(Surroundings):
    def __init__(self) -> None:
        self._raw = _compat.raw_environment()
        self._edits = _compat.edit_counter(self._raw) or _Copy(self._raw)
        self._path, self._identity = _compat.folder_probes() or (_folder, _inode)
        self._trusted_until, self._has_moved = 0.0, False
        # One tuple, so that neither a Ctrl-C nor another thread can leave it half written.
        self._last: tuple[Any, ...] = *self._marks(), None
        self.baseline, self._first_inode = Baseline(_folder(), dict(os.environ)), _inode()

    def _marks(self) -> tuple[Any, ...]:
        return self._path(), self._identity(), self._edits.value

    def now(self, is_small: bool) -> bytes | None:
        path, identity, count, message = self._last
        if self._path() != path or self._edits.value != count:
            return self._describe()
        if (moment := time.monotonic()) > self._trusted_until or not is_small:
            if self._identity() != identity:  # it was replaced under its own name
                return self._describe()
            self._trusted_until = moment + _TOO_SOON
        return message  # type: ignore[no-any-return]

    def _describe(self) -> bytes | None:
        marks, folder, inode = self._marks(), _folder(), _inode()
        old, new = self.baseline.variables, _variables()
        changes = {name: new.get(name) for name, _ in sorted(old.items() ^ new.items())}
        is_same = not changes and (folder, inode) == (self.baseline.folder, self._first_inode)
        self._has_moved |= folder != self.baseline.folder
        roots = _roots_left_behind() if self._has_moved else []
        message = (
            None if is_same and not roots else marshal.dumps((folder, inode, changes, roots), 2)
        )
        self._last = *marks, message
        return message


def _roots_left_behind() -> list[str]:
    """Where the user's modules were found, if by a relative path such as a notebook's ""."""
    if all(os.path.isabs(entry) for entry in sys.path):
        return []
    roots: dict[str, None] = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and "." not in name and name != "__main__" and is_own(file):
            roots[os.path.dirname(file.removesuffix(f"{os.sep}__init__.py"))] = None
    return [root for root in roots if root not in sys.path]


def _variables() -> dict[str, str]:
    while True:
        with suppress(KeyError):  # another thread has just deleted one
            return dict(os.environ)


class Follower:
    """A worker's side. It takes whatever differs from what it last set for the worker's own."""

    def __init__(self) -> None:
        self.applied: Any = None
        self.roots: list[str] = []
        self._baseline: Baseline | None = None

    def start(self, baseline: Baseline) -> None:
        """The calls that follow are relative to this. The first comes before the user's code."""
        is_first, self._baseline = self._baseline is None, baseline
        self.applied = "unknown"
        if is_first:
            self._variables = dict(os.environ)
            self._own, self._defaults = inheritance.sort_out(self._variables)
            self._place = _inode()
            self.follow(None)

    def follow(self, message: bytes | None) -> None:
        if self._baseline is None:
            return
        unchanged: Any = self._baseline.folder, None, {}, []
        folder, _, changes, roots = marshal.loads(message) if message else unchanged
        self.roots += [root for root in roots if root not in self.roots]
        sys.path += [root for root in self.roots if root not in sys.path]
        if _inode() == self._place:
            _enter(folder)
            self._place = _inode()
        for name in changes:
            self._defaults.pop(name, None)
        self._set(self._baseline.variables | self._defaults | changes)
        self.applied = message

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
    """For a folder that is gone, enter one that is gone too, lest a task read the wrong file."""
    with suppress(OSError):
        if folder is not None:
            os.chdir(folder)
            return
    import tempfile

    with suppress(OSError):  # Windows does not remove a folder that is in use
        os.chdir(empty := tempfile.mkdtemp(prefix="callq-"))
        os.rmdir(empty)


here = Follower()
