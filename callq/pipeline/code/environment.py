"""The variables and files that reach a target unseen: through compiled code, or an import."""

import os
import re
from collections.abc import Iterable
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
_FILE_OF_SETTINGS = re.compile(r"(?i)[^\0\n]*\.(ya?ml|toml|json|ini|cfg|conf|env)")


def variables_for(reach: Fingerprint) -> list[str]:
    """Those that are set, of the ones that compiled code may read unseen."""
    patterns = ["TZ", *(rf"{re.escape(name.upper())}_\w+" for name in reach.libraries)]
    if "setlocale" in reach.names or not _STARTS_COMMANDS.isdisjoint(reach.names):
        patterns.append(_OF_THE_LOCALE)
    wanted = re.compile("|".join(patterns))
    return [x for x in sorted(os.environ) if wanted.fullmatch(x) and not INCIDENTAL.fullmatch(x)]


def named_by(strings: Iterable[str]) -> list[str]:
    """A digest of each variable and each file of settings that one of these names."""
    found = []
    for each in sorted(strings):
        if _FILE_OF_SETTINGS.fullmatch(each) and os.path.isfile(each):
            found.append(checksum(sources.read_source(Path(each))))
        elif each.isupper() and each in os.environ and not INCIDENTAL.fullmatch(each):
            found.append(checksum([each, os.environ[each]]))
    return found
