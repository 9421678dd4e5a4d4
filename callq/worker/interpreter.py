"""Making a worker's interpreter match that of the client whose task it runs."""

import copy
import logging
import sys
from collections.abc import Sequence
from functools import partial
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from callq.errors import CallqError
from callq.shipping.modules.history import history
from callq.shipping.settings import worker_options, worker_surroundings
from callq.shipping.settings.libraries import LIBRARIES
from callq.shipping.settings.process import ProcessState
from callq.worker import logs
from callq.worker.imports import when_imported


class Interpreter:
    def __init__(self) -> None:
        self._shipped = ShippedModules()
        self._applied: dict[str, Any] = {"levels": {}}

    def apply(self, settings: dict[str, Any], reloaded: Sequence[str] = ()) -> None:
        """The first call comes before any of the user's code. A failure replaces the worker."""
        for name in reloaded:
            if name in sys.modules:
                raise CallqError(f"this worker's copy of {name} is stale")
        old, self._applied = self._applied, settings
        for name in LIBRARIES if "script" not in old else ():
            when_imported(name, worker_options.here.on_import)
        history.claim(settings["applications"])
        self._shipped.sources = settings["shipped"]
        if settings["shipped"] and self._shipped not in sys.meta_path:
            sys.meta_path.insert(1, self._shipped)  # behind the worker's `ImportWatcher`
        changed = {name for name, value in settings.items() if value != old.get(name)}
        if "surroundings" in changed:
            worker_surroundings.here.start(ProcessState(*settings["surroundings"]))
        if "authkey" in changed:  # for a manager's proxies
            when_imported("multiprocessing.process", partial(_set_authkey, settings["authkey"]))
        if "path" in changed:
            sys.path[:] = settings["path"] + worker_surroundings.here.roots
        if "path" in changed or reloaded:
            invalidate_caches()
        levels = settings["levels"]
        for name in old["levels"].keys() | levels.keys() if "levels" in changed else ():
            if levels.get(name) != old["levels"].get(name):
                logs.set_level(name, levels.get(name, logging.NOTSET))


def _set_authkey(key: bytes, process: ModuleType) -> None:
    process.current_process().authkey = key


class ShippedModules:
    """Imports the modules whose source the caller sent along."""

    sources: dict[str, tuple[str, bytes, bool]]  # name: file, source, whether it is a package

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        file, _, is_package = self.sources[name]
        loader: Any = copy.copy(self)  # a loader for each module, as `ImportWatcher` needs
        spec = ModuleSpec(name, loader, origin=file, is_package=is_package)
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        file, source, _ = self.sources[module.__name__]
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
