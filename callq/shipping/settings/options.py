"""Reading the table of settings in the caller, as it stands at each `submit`.

A call says which settings differ from the defaults, and most often none does. `worker_options.py`
sets them.
"""

import logging
from math import inf
from typing import NamedTuple

from callq import _compat
from callq.shipping.objects.pickling import Pickler
from callq.shipping.settings.libraries import LIBRARIES, module_of
from callq.shipping.settings.rows import Values, Watch, skip

_log = logging.getLogger("callq")


class Reading(NamedTuple):
    """One library's settings in the caller."""

    holds: Watch  # whether the settings are still the same
    pickles: dict[str, bytes]  # the settings that differ from the defaults


def read(earlier: dict[str, Reading]) -> tuple[dict[str, Reading], bool]:
    """A reading of each loaded library, and whether all of them have finished importing."""
    readings, is_whole = {}, True
    for name, library in LIBRARIES.items():
        if (module := module_of(name)) is None:
            continue
        if _compat.is_half_imported(module):
            is_whole = False
        elif name in earlier and still_hold([earlier[name].holds]):
            readings[name] = earlier[name]
        else:
            try:
                holds, pickles = library.watch(module), _pickles(name, library.changed(module))
            except Exception as error:
                skip(name, error)
                continue
            # If another thread changed a setting during the reading, the watch is made to fail, so
            # the next call reads again.
            readings[name] = Reading(holds if still_hold([holds]) else bool, pickles)
    return readings, is_whole


def still_hold(watches: list[Watch]) -> bool:
    try:
        for holds in watches:
            if not holds():
                return False
    except Exception:  # a new value that cannot be compared with the old
        return False
    return True


def _pickles(name: str, values: Values) -> dict[str, bytes]:
    pickles = {}
    for key, value in values.items():
        try:
            pickles[key] = Pickler(inf).in_one_piece(value)
        except Exception as error:
            _log.warning(
                "Tasks will not see %s's %s, which cannot be pickled: %s", name, key, error
            )
    return pickles
