"""The user's classes and functions that a task hands to a library by name, as `"models.Net"`.

A name counts if it is one of the task's strings, or stands in a settings file that the task read,
and its module has been imported by the time that the task ends.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FunctionType

_DOTTED = re.compile(r"\b([A-Za-z_][\w.]*)[.:](\w+)")
_SETTINGS_FILES = ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin"
_LONGEST = 1 << 16


def definitions(
    strings: Iterable[str], files: Iterable[str], is_own: Callable[[str], bool]
) -> Iterator[tuple[str, str]]:
    """Yields each definition as its module and its name."""
    names = {match.group(1, 2) for match in map(_DOTTED.fullmatch, strings) if match}
    for path in (each for each in files if each.endswith(_SETTINGS_FILES)):
        with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            names.update(_DOTTED.findall(file.read(_LONGEST)))
    for module, name in names:
        if module not in sys.modules:  # The name may end in a method, as in `models.Net.load`.
            module, _, name = module.rpartition(".")
        value = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if isinstance(value, type | FunctionType) and is_own(module):
            yield module, name
