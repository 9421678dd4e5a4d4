"""The settings of well-known libraries, and `sys.argv`: globals that are not the user's own.

Those that the caller has changed are part of a target's fingerprint, and a task runs with just
those. Only changes count, so it makes no difference whether a library has been imported yet.
"""

import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from callq.pipeline.code.fingerprint import Fingerprint
from callq.shipping import options
from callq.shipping.libraries import LIBRARIES, Library, Values

Settings = dict[str, Values]
"""For each library, the settings that differ from its defaults."""

_LIBRARIES = LIBRARIES | {
    "sys": Library(
        lambda sys: {"argv": sys.argv[1:]},
        lambda _: {"argv": []},
        lambda sys, values: setattr(sys, "argv", sys.argv[:1] + values["argv"]),
        lambda _: bool,
    ),
}
# How things print is left out, since a notebook changes that as a matter of course.
_PRINTING = "display", "styler", "print"
_HINTS = {"savefig": "matplotlib", "Decimal": "decimal"}
_HINTS |= dict.fromkeys(("argv", "parse_args", "parse_known_args"), "sys")
_HINTS |= dict.fromkeys(("strftime", "strptime"), "locale")


def label(library: str) -> str:
    return "the command line" if library == "sys" else f"the settings of `{library}`"


def libraries_in(reach: Fingerprint) -> list[str]:
    used = reach.libraries | {_HINTS[name] for name in _HINTS.keys() & reach.names}
    return [name for name in _LIBRARIES if name in used]


def changed(libraries: Iterable[str] = _LIBRARIES) -> Settings:
    return {name: _changed(name) if options.module_of(name) else {} for name in libraries}


@contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """Afterwards they are as before, also where the task changed them."""
    with options.here.suspended():  # the queue brings them all, fingerprinted or not
        before = changed(settings)
        _move(before, settings)
        try:
            yield
        finally:
            _move(changed(settings), before)


def _changed(name: str) -> Values:
    values = _LIBRARIES[name].changed(sys.modules[name])
    return {key: value for key, value in values.items() if not key.startswith(_PRINTING)}


def _move(present: Settings, wanted: Settings) -> None:
    for name in [name for name in wanted if wanted[name] != present[name]]:
        _LIBRARIES[name].move(importlib.import_module(name), present[name], wanted[name])
