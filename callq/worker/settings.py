"""Making a worker's interpreter match the caller's."""

import logging
import os
import sys
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from callq.errors import CallqError


class Settings:
    def __init__(self) -> None:
        self._reloads: dict[str, int] | None = None
        self._levels: dict[str, int] = {}
        self._shipped = ShippedModules()

    def apply(self, settings: dict[str, Any]) -> None:
        """The first call comes before any of the user's code. A failure replaces the worker."""
        if self._reloads is None:
            self._apply_once(settings)
        else:
            for name, count in settings["reloads"].items():
                if count != self._reloads.get(name) and name in sys.modules:
                    raise CallqError(f"this worker's copy of {name} is stale")
        self._reloads = settings["reloads"]
        self._shipped.sources = settings["shipped"]
        if "path" in settings:
            sys.path[:] = settings["path"]
            invalidate_caches()
        self._apply_levels(settings["levels"])

    def _apply_once(self, settings: dict[str, Any]) -> None:
        if settings["shipped"]:
            sys.meta_path.insert(0, self._shipped)
        if "path" in settings:
            from multiprocessing.process import current_process

            os.chdir(settings["folder"])
            sys.argv[:] = settings["argv"]
            current_process().authkey = settings["authkey"]  # for a manager's proxies

    def _apply_levels(self, levels: dict[str, int]) -> None:
        for name in self._levels.keys() | levels.keys():
            if levels.get(name) != self._levels.get(name):
                logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))
        self._levels = levels


class ShippedModules:
    """Imports the modules whose source the caller sent along."""

    sources: dict[str, tuple[str, bytes, bool]]  # name: file, source, whether it is a package

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        file, _, is_package = self.sources[name]
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=file, is_package=is_package)
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        file, source, _ = self.sources[module.__name__]
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
