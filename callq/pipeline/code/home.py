"""How far the file that made a pipeline has run, and whether a worker may run it too.

A script is safe to import if its `make` lies under the `__main__` guard, which is how Python says
so. A file that builds as it runs is not: a worker that imported it would build too.
"""

import sys
from math import inf
from pathlib import Path
from types import FrameType
from typing import Any

from callq.pipeline.code import sources, statements
from callq.pipeline.code.origins import travels_by_name

BY_PATH = "__pipeline__"  # the name under which a command loads a file that no import would find


class Home:
    """The module that made a pipeline.

    Attributes:
        is_importable: Whether workers may import the module.
        last_line: The statements from this line on come after the first build, and do not count.
        guarded_line: The statements under the `__main__` guard have run up to this line.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self.values, self.name = values, str(values.get("__name__"))
        self.is_importable = False
        self.last_line: float = inf
        self.guarded_line: float = 0
        self.builds_at_import = False

    @property
    def source(self) -> bytes:
        return source_of(self.values)

    def update(self, is_building: bool) -> None:
        """Find how far the module has run. Called at the start of each build or check."""
        if self.builds_at_import:
            return
        line = running_line(self.values)
        guards = statements.read(self.source).guards if line else {}
        if line is None:
            self.last_line, self.guarded_line = inf, inf if self.name == "__main__" else 0
            self.is_importable |= self.name == BY_PATH or travels_by_name(self.name)
        elif after := next((guards[each] for each in guards if line in each), None):
            self.is_importable, self.last_line, self.guarded_line = True, after, line
        elif not self.guarded_line:
            self.is_importable, self.last_line = False, line
            self.builds_at_import = is_building


def running_line(values: dict[str, Any]) -> int | None:
    """The line that a module's top level is running, in any thread. None once it has ended."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            code = frame.f_code
            is_ours = frame.f_globals is values and code.co_name == "<module>"
            if is_ours and code.co_filename == values.get("__file__", code.co_filename):
                return frame.f_lineno
            frame = frame.f_back
    return None


def source_of(values: dict[str, Any]) -> bytes:
    file = str(values.get("__file__"))
    return sources.read_source(Path(file)) if file.endswith(".py") else b""
