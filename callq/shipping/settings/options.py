"""Carrying to the workers what a script has set in modules, as it stood at each `submit`.

That is libraries' settings (`libraries.py`, `attributes.py`) and the constants of the user's own
modules (`constants.py`). A call says which differ from the defaults, and most often none does.
`worker_options.py` sets them.
"""

import logging
import pickle
import sys
from ast import literal_eval
from math import inf
from typing import NamedTuple

from callq import _compat
from callq.shipping.objects.pickling import Pickler
from callq.shipping.settings import attributes, constants, history, outside
from callq.shipping.settings.libraries import LIBRARIES, Values, Watch, module_of
from callq.shipping.settings.worker_options import Order, Pickled

_log = logging.getLogger("callq")


class Reading(NamedTuple):
    """One module's settings in the caller."""

    holds: Watch
    pickles: dict[str, bytes]


def read(earlier: dict[str, Reading], is_same_code: bool) -> tuple[dict[str, Reading], bool]:
    """For each module that the caller has. Also whether none is still being imported.

    Unless there is new code that may use or change more, an earlier reading that holds is kept.
    """
    readings, is_whole = {}, True
    holds: Watch | None
    mentioned = attributes.mentioned(outside.survey(), len(sys.modules))
    for name in [*LIBRARIES, *mentioned, *constants.in_use]:
        if (module := module_of(name)) is None:
            continue
        last = earlier.get(name) if is_same_code or name in LIBRARIES else None
        if last and still_hold([last.holds]):
            holds, pickles = last
        elif settings := mentioned.get(name):
            holds, pickles = settings.watch(module), _pickles(name, settings.values(module))
        elif name not in LIBRARIES:
            holds, pickles = constants.read(getattr(module, "__dict__", {}))
        elif _compat.is_half_imported(module):
            is_whole = False
            continue
        else:
            library = LIBRARIES[name]
            holds, pickles = library.watch(module), _pickles(name, library.changed(module))
        if holds is not None:
            # If another thread has changed one meanwhile, changing it back must not hide that.
            readings[name] = Reading(holds if still_hold([holds]) else bool, pickles)
    return readings, is_whole


def order_of(changed: Pickled, survey: outside.Survey) -> Order:
    late = history.imported_by_functions(survey) if changed or constants.edited else ()
    order: Order = {name: {} for name in list(constants.in_use) if outside.last_word(name) in late}
    for home in changed.keys() & constants.in_use:
        assigners = (x.module for x in survey.changes(home) if x.key in changed[home])
        order |= {name: {} for name in assigners if name != outside.SCRIPT}
    for name, changes in history.all_changes(survey).items() if constants.in_use else ():
        for (home, key), (*_, literal) in changes.items():
            is_sent = key in changed.get(home, ()) or (home, key) in constants.edited
            if is_sent or (literal and home in constants.in_use):
                value = pickle.dumps(literal_eval(literal)) if literal else None
                order.setdefault(name, {})[home, key] = value
    for address, earlier in list(constants.edited.items()):
        for name in sorted(history.dependants_of(survey, address[0]).difference(earlier)):
            order.setdefault(name, {}).setdefault(address, None)
    return order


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
