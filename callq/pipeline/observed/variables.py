"""Environment variables: their digests, and which of them a command may read.

Only digests are stored or sent back, since a value may be a secret.
"""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from callq.pipeline.code.digest import checksum
from callq.pipeline.code.environment import INCIDENTAL
from callq.pipeline.observed.places import Ignored

EVERY = "*"
"""Stands for the whole environment."""

_IN_A_COMMAND = re.compile(r"\$\{?([A-Za-z_]\w*)")
# As shells, make, Python, R, Julia, Perl, Ruby, awk and JavaScript spell it.
_IN_A_SCRIPT = re.compile(
    r"""(?:\$[{(]?|(?i:env(?:iron)?\b(?:\.get|\.fetch)?)[(\[{.,\s"']+)([A-Za-z_]\w*)"""
)
_SCRIPTS = (
    *(".py", ".r", ".rmd", ".qmd", ".jl", ".pl", ".rb", ".awk", ".js", ".cjs", ".mjs"),
    *(".sh", ".bash", ".zsh", ".mk", "makefile"),
)
_LONGEST_SCRIPT = 1 << 20


def digest(name: str, value: str | None) -> str:
    return checksum([name, value])


def current_digest(name: str, ignored: Ignored) -> str:
    if name != EVERY:
        return digest(name, os.environ.get(name))
    kept = (x for x in os.environ if x not in INCIDENTAL and not ignored.has_variable(x))
    return checksum(sorted((each, os.environ[each]) for each in kept))


def in_commands(words: Iterable[str]) -> set[str]:
    """The variables that a shell would expand in these words."""
    return {name for text in words for name in _IN_A_COMMAND.findall(text)}


def in_script(path: str) -> set[str]:
    """The variables that a file mentions, if it is a script. A command's `getenv` is not seen."""
    with suppress(OSError), open(path, "rb") as file:
        if file.read(2) == b"#!" or path.lower().endswith(_SCRIPTS):
            file.seek(0)
            names = _IN_A_SCRIPT.findall(file.read(_LONGEST_SCRIPT).decode(errors="replace"))
            return among(names) - INCIDENTAL
    return set()


def among(strings: Iterable[str]) -> set[str]:
    """The strings that could be the name of a variable."""
    return {x for x in strings if x.isidentifier() and (x.isupper() or x in os.environ)}


def assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
