"""The variables and files that reach a target unseen: through compiled code, or an import."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from callq.pipeline.code import sources
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint

# These say how fast a library works, where it keeps things or what it shows, and not what it gives.
INCIDENTAL = re.compile(
    r"(?i)(.*_)?(THREADS?|THREADING|CPUS?|CACHE|VERBOS[EITY]+|LOG|LOGGING|LOGLEVEL|DEBUG|COLORS?"
    r"|(COLOR)?TERM|PROGRESS|TE?MP(DIR)?|FMT|ALLOW_EXTENSION)(_.*)?"
    r"|(CALLQ|LOKY|JOBLIB|PYTHON|PYTEST|JUPYTER|JPY|XDG|CONDA|TTY).*"
    r"|HOME|PATH|USER|LOGNAME|SHELL|PWD|DISPLAY|COLUMNS|LINES|CI|VIRTUAL_ENV"
)
_STARTS_COMMANDS = {"Popen", "run", "call", "check_call", "check_output", "system", "popen"}
_OF_THE_LOCALE = r"LANG|LC_(ALL|COLLATE|CTYPE|MONETARY|NUMERIC|TIME)"
_FILE = re.compile(r"(?i)[^\0\n'\"]*\.(?:ya?ml|toml|json|ini|cfg|conf|env|txt|csv|sql|parquet)\b")
_LARGEST_READ = 1 << 26


def variables_for(reach: Fingerprint) -> list[str]:
    """Those that are set, of the ones that compiled code may read unseen."""
    patterns = ["TZ", *(rf"{re.escape(name.upper())}_\w+" for name in reach.libraries)]
    if "setlocale" in reach.names or not _STARTS_COMMANDS.isdisjoint(reach.names):
        patterns.append(_OF_THE_LOCALE)
    wanted = re.compile("|".join(patterns))
    return [x for x in sorted(os.environ) if wanted.fullmatch(x) and not INCIDENTAL.fullmatch(x)]


def named_by(strings: Collection[str], folder: str) -> list[str]:
    """A digest of each variable and each file that these name, alone or as the parts of a path."""
    names = sorted(x for x in strings if x.isupper() and not INCIDENTAL.fullmatch(x))
    found = [checksum([name, os.environ[name]]) for name in names if name in os.environ]
    folders, short = {"", folder}, [x for x in strings if len(x) < 1000]
    for _ in range(2):
        folders |= set(filter(os.path.isdir, (os.path.join(x, y) for x in folders for y in short)))
    files = {os.path.join(x, name) for x in folders for y in short for name in _FILE.findall(y)}
    paths = {Path(os.path.realpath(each)) for each in files if os.path.isfile(each)}
    return found + sorted(map(_digest, paths))


def _digest(path: Path) -> str:
    if (status := path.stat()).st_size > _LARGEST_READ:
        return checksum([status.st_size, status.st_mtime_ns])
    return checksum(sources.read_source(path))
