"""What a task finds around it: the caller's options and, on its machine, the state of its process.

A queue tells its workers once how the folder, the environment, `sys.argv`, the recursion limit and
the umask stood when it was made. Each call then says which of the first four differ from that,
which settings differ from their defaults (`options.py`), and which places in the user's modules
have changed. Most often nothing does. So a task sees them as they were at its own `submit`,
whenever it runs. `worker_surroundings.py` is the other side.
"""

import marshal
import os
import sys
from types import ModuleType
from typing import Any

from callq import _compat
from callq.shipping.importable import Address, is_own
from callq.shipping.settings import declared, options
from callq.shipping.settings.options import still_hold
from callq.shipping.settings.process import (
    ProcessState,
    current_folder,
    current_identity,
    current_interpreter,
    current_variables,
)
from callq.shipping.settings.rows import Watch


class Surroundings:
    """For workers that take only the settings: remote ones, and those in the caller's process."""

    def __init__(self, in_process: bool = False) -> None:
        self._in_process = in_process
        self._readings: dict[str, options.Reading] = {}
        # One tuple, so that neither a Ctrl-C nor another thread can leave it half written.
        self._last: tuple[int, Any, list[Watch], bytes | None] = 0, None, [], None

    def now(self, changed: tuple[Address, ...] = ()) -> bytes | None:
        """The message for a call, or None if nothing differs. `changed` is `Planner.changed`."""
        count, places, watches, message = self._last
        is_same = len(sys.modules) + len(declared.rows) == count and places is changed
        return message if is_same and still_hold(watches) else self._describe(changed)

    def _describe(self, changed: tuple[Address, ...]) -> bytes | None:
        count = len(sys.modules) + len(declared.rows)
        readings, is_whole = options.read(self._readings)
        watches, place = self._place()
        rows, of_rows = declared.read_all(needs_scope=self._in_process)
        watches += *of_rows, *(each.holds for each in readings.values())
        settings = {name: each.pickles for name, each in readings.items() if each.pickles}
        parts = place, settings, rows, changed
        message = marshal.dumps(parts, 2) if any(parts) else None
        self._readings, self._last = readings, (count if is_whole else 0, changed, watches, message)
        return message

    def _place(self) -> tuple[list[Watch], Any]:
        """Watches for the state of the process, and that state if it differs from the first."""
        return [], None


class CallersSurroundings(Surroundings):
    """For local worker processes, which also take the state of the caller's process."""

    def __init__(self, baseline: ProcessState) -> None:
        super().__init__()
        # Windows lets nobody replace a folder that a worker is in, so there the path is enough.
        slowly = (
            current_folder
            if sys.platform == "win32"
            else lambda: (current_folder(), current_identity())
        )
        self._probe = _compat.folder_probe() or slowly
        self._has_moved = False
        self.baseline = baseline

    def _place(self) -> tuple[list[Watch], Any]:
        probe, variables = self._probe, _compat.raw_environment()
        status, seen, where = probe(), variables.copy(), (current_folder(), current_identity())
        argv, limit, interpreter = list(sys.argv), sys.getrecursionlimit(), current_interpreter()

        def holds() -> bool:
            nonlocal status
            if (latest := probe()) != status:  # most often, a file has only come or gone
                if (current_folder(), current_identity()) != where:
                    return False
                status = latest
            return variables == seen and sys.argv == argv and sys.getrecursionlimit() == limit

        old, new = self.baseline.variables, current_variables()
        changes = {name: new.get(name) for name, _ in sorted(old.items() ^ new.items())}
        self._has_moved |= where[0] != self.baseline.folder
        roots = _relative_import_roots() if self._has_moved else []
        place = *where, changes, roots, *interpreter
        return [holds], None if place == self.baseline.unchanged() else place


def _relative_import_roots() -> list[str]:
    """The folders in which a relative entry of `sys.path`, such as "", found the user's modules."""
    if all(os.path.isabs(entry) for entry in sys.path):
        return []
    roots: dict[str, None] = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and "." not in name and name != "__main__" and is_own(file):
            roots[os.path.dirname(file.removesuffix(f"{os.sep}__init__.py"))] = None
    return [root for root in roots if root not in sys.path]
