"""The table of libraries' settings, and `sys.argv`: globals that are not the user's own.

The settings that the caller has changed are part of a target's fingerprint, and a task runs with
just those. Only changes count, so it does not matter whether a library has been imported yet.
"""

import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.origins import Origins
from callq.shipping.importable import Missing
from callq.shipping.settings import declared, worker_options
from callq.shipping.settings.libraries import LIBRARIES, module_of
from callq.shipping.settings.rows import Library, Values, differ, skip

Settings = dict[str, Values]
"""For each library, the settings that differ from its defaults."""

COMMAND_LINE = "the command line"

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
# These only set limits, so they change no result that could be stored.
_LIMITS = {"csv", "socket", "sys"}
# Code that has one of these names depends on a library, though it may not import it.
_HINTS = {"savefig": "matplotlib", "Decimal": "decimal"}
_HINTS |= dict.fromkeys(("argv", "parse_args", "parse_known_args"), "sys")
_HINTS |= dict.fromkeys(("strftime", "strptime"), "locale")
# Stores of format 2 have a part for each of these, even where it has no changed setting.
_ALWAYS_A_PART = {"decimal", "jax", "locale", "matplotlib", "mpmath", "numpy", "pandas"}
_ALWAYS_A_PART |= {"sklearn", "sys", "torch"}


def changed(libraries: Iterable[str] = _LIBRARIES) -> Settings:
    return {name: _changed(name) if module_of(name) else {} for name in libraries}


def used_by(reach: Fingerprint, settings: Settings) -> Settings:
    hinted = {_HINTS[name] for name in _HINTS.keys() & reach.names}
    used = reach.libraries | (reach.used - {"sys"}) | hinted
    used |= {"PIL"} if "pillow" in used else set()
    return {name: x for name, x in settings.items() if name.partition(".")[0] in used}


def parts(settings: Settings) -> dict[str, str]:
    """The parts that these settings add to a target's fingerprint."""
    return {
        COMMAND_LINE if name == "sys" else f"the settings of `{name}`": checksum(repr(values))
        for name, values in settings.items()
        if name in _ALWAYS_A_PART or (values and name not in _LIMITS)
    }


def declared_parts(origins: Origins) -> dict[str, str]:
    """Nothing says which library a declared setting is of, so it counts for every target."""
    values: list[Any] = []
    for read, _ in list(declared.rows.values()):
        try:
            values.append(read())
        except Exception as error:
            skip(getattr(read, "__qualname__", repr(read)), error)
    digest = values and checksum(sorted(fingerprint(origins, [None, *values]).parts.items()))
    return {"the settings given to `follow_setting`": digest} if digest else {}


@contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """Apply the settings for a block, and then undo them along with the task's own changes."""
    with worker_options.here.suspended(but=_LIMITS):  # the queue brings unused libraries' too
        _move(before := changed(settings), settings)
        try:
            yield
        finally:
            _move(changed(settings), before)


def read() -> Settings:
    """All the settings of the libraries that have been imported."""
    found = {}
    for name in filter(module_of, LIBRARIES):
        with suppress(Exception):  # `changed` has logged the error.
            found[name] = LIBRARIES[name].read(sys.modules[name])
    return found


def since(before: Settings) -> Settings:
    """The settings that differ from an earlier result of `read`."""
    found = {}
    for name, now in read().items():
        old = before[name] if name in before else LIBRARIES[name].defaults(sys.modules[name])
        found[name] = {key: x for key, x in now.items() if key in old and differ(x, old[key])}
    return {name: values for name, values in found.items() if values}


@contextmanager
def overridden(settings: Settings) -> Iterator[None]:
    with ExitStack() as undo:
        for name, values in settings.items():
            library, module = LIBRARIES[name], sys.modules[name]
            now = library.read(module)
            undo.callback(library.set, module, {key: now.get(key, Missing) for key in values})
            library.set(module, values)
        yield


def _changed(name: str) -> Values:
    try:
        values = _LIBRARIES[name].changed(sys.modules[name])
    except Exception as error:
        skip(name, error)
        return {}
    return {key: value for key, value in values.items() if not key.startswith(_PRINTING)}


def _move(present: Settings, wanted: Settings) -> None:
    for name in [name for name in wanted if wanted[name] != present[name]]:
        _LIBRARIES[name].move(importlib.import_module(name), present[name], wanted[name])
