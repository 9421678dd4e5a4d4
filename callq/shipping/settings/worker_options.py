"""Giving a worker's libraries the settings that came with a call. `options.py` is the other side.

A worker never imports a library for its settings' sake: it sets them once it has the library. It
remembers the value that it last gave each setting. If it later finds another value there, that
value is the worker's own, and stays.
"""

import logging
import pickle
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from callq import _compat
from callq.shipping.importable import Missing
from callq.shipping.settings.libraries import LIBRARIES, module_of
from callq.shipping.settings.rows import Scope, Values, differ, skip

Pickled: TypeAlias = dict[str, dict[str, bytes]]  # by library, then by setting

_log = logging.getLogger("callq")


class _Given(NamedTuple):
    pickle: bytes
    value: Any  # as the library gave it back
    before: Any  # the worker's value before the first write


class OptionsFollower:
    """Writes libraries' settings in a worker, except those that the worker has changed itself.

    `widest` is the widest scope that the worker does not share with the caller.
    """

    def __init__(self, widest: Scope) -> None:
        self.widest = widest
        self._wanted: Pickled = {}
        self._given: dict[str, dict[str, _Given]] = {}
        self._own: set[tuple[str, str]] = set()
        # Libraries that a task has imported. What was set in that task's context or thread may have
        # ended with it.
        self._imported: list[str] = []
        self.is_settled = True

    def follow(self, wanted: Pickled) -> None:
        for name in wanted.keys() & {"csv", "locale", "socket"}:
            # Their settings live in C, and apply whether or not they are imported.
            import_module(name)
        self._wanted = wanted
        self.settle()

    def settle(self) -> None:
        """Writes the wanted settings. Call it in the worker's own context, which tasks copy."""
        self.is_settled = True
        while self._imported:
            self._forget_reverted(self._imported.pop())
        for name in self._wanted.keys() | self._given.keys():
            if (module := module_of(name)) is not None:
                self._set(name, module)

    def on_import(self, module: ModuleType) -> None:
        if (name := module.__name__) in self._wanted:
            self._set(name, module)
            self._imported.append(name)
            self.is_settled = False

    def _forget_reverted(self, name: str) -> None:
        """Forgets the given settings that have reverted, so that they are written again."""
        given = self._given.get(name, {})
        now = LIBRARIES[name].read(sys.modules[name]) if given else {}
        for key in list(given):
            if not differ(now.get(key, Missing), given[key].before):
                del given[key]

    def _set(self, name: str, module: ModuleType) -> None:
        wanted, given = self._wanted.get(name, {}), self._given.setdefault(name, {})
        # First, since a new key may lie inside an old one.
        keys = [key for key in given if key not in wanted]
        keys += [key for key in wanted if key not in given or given[key].pickle != wanted[key]]
        if not (keys := [key for key in keys if (name, key) not in self._own]):
            return
        library, written = LIBRARIES[name], {}
        try:
            now, changed = library.read(module), library.changed(module)
        except Exception as error:
            skip(name, error)
            return
        for key in [key for key in keys if library.scope(module, key) <= self.widest]:
            last, value = given.pop(key, None), now.get(key, Missing)
            if differ(value, last.value) if last else key in changed:
                self._own.add((name, key))
                continue
            before = last.before if last else value
            try:
                library.set(module, {key: pickle.loads(wanted[key]) if key in wanted else before})
                written[key] = before
            except Exception as error:
                _log.warning("This worker cannot take the caller's %s of %s: %s", key, name, error)
        now = library.read(module)
        given |= {k: _Given(wanted[k], now.get(k), x) for k, x in written.items() if k in wanted}

    def start(self) -> None:
        """Counts the present settings as given, after a fork or an import of the script."""
        self._wanted, self._given, self._own = {}, {}, set()
        for name, values in _changed().items():
            usual = LIBRARIES[name].defaults(sys.modules[name])
            self._given[name] = {
                k: _Given(b"", x, usual.get(k, Missing)) for k, x in values.items()
            }

    @contextmanager
    def suspended(self, but: Container[str]) -> Iterator[None]:
        """Takes back the settings of libraries not in `but`, while a pipeline sets a target's."""
        if not (wanted := self._wanted):
            yield
            return
        self.follow({name: values for name, values in wanted.items() if name in but})
        try:
            yield
        finally:
            self.follow(wanted)

    @contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Undoes what an import sets. The caller made that import too, and sent its settings."""
        before = _changed()
        yield
        for name, now in _changed().items():
            old = before.get(name, {k: each.value for k, each in self._given.get(name, {}).items()})
            LIBRARIES[name].move(sys.modules[name], now, old)


def _changed() -> dict[str, Values]:
    """The settings that differ from the defaults, for each loaded library that can be read."""
    found = {}
    for name, library in LIBRARIES.items():
        if (module := module_of(name)) and not _compat.is_half_imported(module):
            with suppress(Exception):
                found[name] = library.changed(module)
    return found


here = OptionsFollower(Scope.PROCESS)
