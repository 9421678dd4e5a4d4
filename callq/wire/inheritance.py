"""Telling a local worker which of its environment variables are simply its caller's.

Those follow the caller from task to task. The worker cannot tell them apart by itself, since it
may have been launched after the caller had changed some, and its backend may have added others.
"""

import os
import zlib
from collections.abc import Collection, Mapping

_INHERITED, _CHOSEN = "CALLQ_INHERITED", "CALLQ_CHOSEN"


def describe(given: Collection[str], chosen: Collection[str]) -> dict[str, str]:
    """Two more variables for a launch. Of the `given` names, the user has `chosen` some."""
    inherited = [item for item in os.environ.copy().items() if item[0] not in given]
    return {_INHERITED: " ".join(map(_checksum, inherited)), _CHOSEN: "=".join(chosen)}


def sort_out(variables: Mapping[str, str]) -> tuple[set[str], dict[str, str]]:
    """The names that never follow, and the variables that stay until the caller sets its own."""
    inherited = variables.get(_INHERITED, "").split()
    chosen = {_INHERITED, _CHOSEN, *variables.get(_CHOSEN, "").split("=")}
    return chosen, dict(item for item in variables.items() if _checksum(item) not in inherited)


def _checksum(item: tuple[str, str]) -> str:
    return f"{zlib.crc32(os.fsencode('='.join(item))):x}"
