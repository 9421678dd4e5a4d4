"""Libraries' settings, and `sys.argv`: globals that are not the user's own.

Those that the caller has changed are part of a target's fingerprint, and a task runs with just
those. Only changes count, so it makes no difference whether a library has been imported yet.

Of any other library, the settings are those that the project's texts name. A fresh interpreter
shows their defaults.
"""

import importlib
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from callq.pipeline.code import defaults
from callq.pipeline.code.fingerprint import Fingerprint
from callq.shipping.objects.paths import Missing
from callq.shipping.settings import attributes, outside, places, worker_options
from callq.shipping.settings.libraries import LIBRARIES, Library, Values, differ, module_of
from callq.shipping.settings.setters import OF_ONE_PROCESS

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
_IRRELEVANT = re.compile(
    rf"{OF_ONE_PROCESS.pattern}|{'|'.join(_PRINTING)}|render|(api_?|secret_?)key|token$|password"
)
_HINTS = {"savefig": "matplotlib", "Decimal": "decimal"}
_HINTS |= dict.fromkeys(("argv", "parse_args", "parse_known_args"), "sys")
_HINTS |= dict.fromkeys(("strftime", "strptime"), "locale")


def label(library: str) -> str:
    return "the command line" if library == "sys" else f"the settings of `{library}`"


def libraries_in(reach: Fingerprint) -> list[str]:
    used = reach.libraries | {_HINTS[name] for name in _HINTS.keys() & reach.names}
    return [name for name in _LIBRARIES if name in used]


def changed(libraries: Iterable[str] = _LIBRARIES) -> Settings:
    return {name: _changed(name) if module_of(name) else {} for name in libraries}


def named() -> Settings:
    """Those of other libraries, by module."""
    mentioned = attributes.mentioned(outside.survey(), len(sys.modules))
    return {name: each.values(sys.modules[name]) for name, each in mentioned.items()}


def unusual(settings: Settings) -> Settings:
    """Of those that `named` gave, the ones that may change a result and are not the defaults."""
    relevant = {
        name: {key: value for key, value in values.items() if not _IRRELEVANT.search(key)}
        for name, values in settings.items()
    }
    usual = defaults.of({name: list(values) for name, values in relevant.items()})
    changed = {
        name: {k: x for k, x in values.items() if differ(x, usual.get((name, k), Missing))}
        for name, values in relevant.items()
    }
    return {name: values for name, values in changed.items() if values}


def among(settings: Settings, reach: Fingerprint) -> Settings:
    """Of those that `named` gave, the ones that this code may use."""
    used = {*reach.libraries, "calendar"}  # Python's other modules only set limits
    return {name: each for name, each in settings.items() if name.partition(".")[0] in used}


@contextmanager
def applied(settings: Settings, is_isolated: bool) -> Iterator[None]:
    """Afterwards they are as before, also where the task changed them.

    One that is `Missing` stays the worker's. A task that is not isolated may change it for good.
    """
    known = {name: values for name, values in settings.items() if name in _LIBRARIES}
    with worker_options.here.suspended(), ExitStack() as undo:  # the queue brings them all
        _move(before := changed(known), known)
        undo.callback(lambda: _move(changed(known), before))
        for name in settings.keys() & sys.modules.keys() - known.keys():  # the queue sets the rest
            module, library = sys.modules[name], places.library_of(settings[name])
            given = {key: value for key, value in settings[name].items() if value is not Missing}
            own = library.read(module)
            kept = settings[name] if is_isolated else given
            undo.callback(library.set, module, {key: own.get(key, Missing) for key in kept})
            library.set(module, given)
        yield


def _changed(name: str) -> Values:
    values = _LIBRARIES[name].changed(sys.modules[name])
    return {key: value for key, value in values.items() if not key.startswith(_PRINTING)}


def _move(present: Settings, wanted: Settings) -> None:
    for name in [name for name in wanted if wanted[name] != present[name]]:
        _LIBRARIES[name].move(importlib.import_module(name), present[name], wanted[name])
