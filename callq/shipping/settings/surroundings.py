"""What a task finds around it: the caller's options and, on its machine, the state of its process.

A queue tells its workers once how the folder, the environment, `sys.argv` and the recursion limit
stood when it was made. Each call then says what differs from that, its umask, and which options
differ from their defaults (`options.py`). Most often nothing does. So a task sees them as they were
at its own `submit`, whenever it runs. `worker_surroundings.py` is the other side.
"""

import marshal
import os
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from callq import _compat
from callq.shipping.importable import is_own
from callq.shipping.settings import constants, options, outside
from callq.shipping.settings.baseline import (
    Baseline,
    current_folder,
    current_identity,
    current_interpreter,
    current_variables,
)
from callq.shipping.settings.libraries import Watch
from callq.shipping.settings.options import still_hold


def _umask() -> int | None:
    """Only Linux lets it be read without changing it, under the feet of other threads."""
    from pathlib import Path

    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_bytes().split(b"\nUmask:")[1].split()[0], 8)
    return None


class Surroundings:
    """For workers that take only the options: remote ones, and those in the caller's process."""

    def __init__(self) -> None:
        self._readings: dict[str, options.Reading] = {}
        # One tuple, so that neither a Ctrl-C nor another thread can leave it half written.
        self._last: tuple[int, int, list[Watch], bytes | None] = 0, 0, [], None

    def now(self) -> bytes | None:
        """What a call carries, which is None if nothing differs."""
        modules, news, watches, message = self._last
        is_same = len(sys.modules) == modules and len(constants.news) == news
        return message if is_same and still_hold(watches) else self._describe(is_same)

    def _describe(self, is_same_code: bool) -> bytes | None:
        modules, news = len(sys.modules), len(constants.news)
        survey, cells = outside.survey(), outside.cells()
        readings, is_whole = options.read(self._readings, is_same_code and not cells)
        watches, place = self._place(survey)
        watches += [lambda: len(cells) == survey.count] if cells else []
        watches += [each.holds for each in readings.values()]
        changed = {name: each.pickles for name, each in readings.items() if each.pickles}
        order = options.order_of(changed, survey)
        message = marshal.dumps((place, changed, order), 2) if place or changed or order else None
        self._readings, self._last = readings, (modules if is_whole else 0, news, watches, message)
        return message

    def _place(self, survey: outside.Survey) -> tuple[list[Watch], Any]:
        return [], None


class _Copy(NamedTuple):
    """Stands in for the count of a dict's edits, on a Python that keeps none."""

    mapping: dict[Any, Any]

    @property
    def value(self) -> dict[Any, Any]:
        return self.mapping.copy()


class CallersSurroundings(Surroundings):
    def __init__(self, baseline: Baseline) -> None:
        super().__init__()
        self._raw = _compat.raw_environment()
        self._edits = _compat.edit_counter(self._raw) or _Copy(self._raw)
        # Windows lets nobody replace a folder that a worker is in, so there the path is enough.
        slowly = (
            current_folder
            if sys.platform == "win32"
            else lambda: (current_folder(), current_identity())
        )
        self._probe = _compat.folder_probe() or slowly
        self._has_moved = False
        self.baseline = baseline

    def _place(self, survey: outside.Survey) -> tuple[list[Watch], Any]:
        probe, edits = self._probe, self._edits
        status, count, where = probe(), edits.value, (current_folder(), current_identity())
        argv, limit, interpreter = list(sys.argv), sys.getrecursionlimit(), current_interpreter()

        def holds() -> bool:
            nonlocal status
            if (latest := probe()) != status:  # most often, only a file in it has come or gone
                if (current_folder(), current_identity()) != where:
                    return False
                status = latest
            return edits.value == count and sys.argv == argv and sys.getrecursionlimit() == limit

        old, new = self.baseline.variables, current_variables()
        changes = {name: new.get(name) for name, _ in sorted(old.items() ^ new.items())}
        self._has_moved |= where[0] != self.baseline.folder
        roots = _roots_left_behind() if self._has_moved else []
        # Reading the umask costs more than the rest of a call, and few programs ever set it.
        mask = _umask() if survey.find("umask") else None
        place = *where, changes, roots, *interpreter, mask
        watches = [holds] if mask is None else [holds, lambda: _umask() == mask]
        return watches, None if place == self.baseline.unmoved() else place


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
