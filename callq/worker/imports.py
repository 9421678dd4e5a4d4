"""Seeing each of the user's modules as its import leaves it, before any task has touched it.

That is when its random generators have their first state, and its objects the state that the
caller's edits are measured from. Only a worker with a process of its own does this. In a named
pool it also adds every module's file to the pool's record of its code.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from callq.shipping import sources
from callq.shipping.importable import is_own
from callq.shipping.objects import generators, imported
from callq.shipping.settings import merging, worker_options
from callq.worker import reads
from callq.worker.context import is_loading
from callq.worker.seeds import Streams

_WITH_GENERATORS = {module.removesuffix(".mtrand") for module, _ in generators.DEFAULTS}
_awaited: dict[str, Callable[[ModuleType], None]] = {}


def when_imported(name: str, adjust: Callable[[ModuleType], None]) -> None:
    """Adjust a library now, or once someone has imported it. The latest call for it counts."""
    if name in sys.modules:
        adjust(sys.modules[name])
    else:
        _awaited[name] = adjust


class ImportWatcher:
    """A finder that finds nothing itself. It only wraps the running of some modules' code."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._asking:  # another finder is doing as this one does
            return None
        self._asking.add(name)
        try:
            finders = (each for each in list(sys.meta_path) if hasattr(each, "find_spec"))
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._asking.discard(name)
        if sources.RECORD and spec is not None and spec.has_location:
            sources.append(sources.RECORD, sources.stamps([(name, spec.origin)]))
        is_wanted = name in _WITH_GENERATORS or name in _awaited or worker_options.here.wants(name)
        if spec is not None and (is_wanted or is_own(spec.origin)):
            self._wrap(spec.loader, name)
        return spec

    def _wrap(self, loader: Any, name: str) -> None:
        """On the loader itself, since others look at its class. Most have one for each module."""
        if isinstance(loader, type) or "exec_module" in getattr(
            loader, "__dict__", ["exec_module"]
        ):
            return

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            self._run(loader.exec_module, module)

        loader.exec_module = exec_module

    def _run(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        if not is_own(vars(module).get("__file__")):
            run(module)
            if adjust := _awaited.pop(module.__name__, None):
                adjust(module)
            elif not is_loading():  # else one of the user's modules may be about to set it too
                worker_options.here.on_import(module)
            self._streams.on_library(module.__name__)
            return
        with worker_options.here.importing(name := module.__name__, is_loading()):
            edits, noted = merging.undoing_edits(name), reads.noted(with_files=True)
            with self._streams.importing(module), edits, noted:
                run(module)
            imported.index.expire()
            merging.note_import(module)
