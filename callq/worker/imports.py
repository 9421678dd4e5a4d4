"""Seeing each of the user's modules as it is imported, in a worker with a process of its own.

That is when it must see the right changes in other modules, and when its random generators have
their first state. In a named pool, every module's file is also added to the pool's record.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from callq.shipping import importable, sources
from callq.shipping.importable import is_own
from callq.shipping.modules.history import history
from callq.shipping.modules.merging import Merger
from callq.shipping.objects import generators, imported
from callq.shipping.settings import worker_surroundings
from callq.worker import reads
from callq.worker.context import is_loading
from callq.worker.seeds import Streams

_WITH_GENERATORS = {module.removesuffix(".mtrand") for module, _ in generators.DEFAULTS}
_awaited: dict[str, Callable[[ModuleType], None]] = {}


def when_imported(name: str, adjust: Callable[[ModuleType], None]) -> None:
    """Adjust a library now, or once it is imported. A later call for it replaces this one."""
    if name in sys.modules:
        adjust(sys.modules[name])
    else:
        _awaited[name] = adjust


class ImportWatcher:
    """A finder that finds nothing itself. It only wraps the running of some modules' code."""

    def __init__(self, streams: Streams, merger: Merger) -> None:
        self._streams, self._merger = streams, merger

    def install(self) -> None:
        """Join `sys.meta_path`, in place of any hook inherited from a caller or a parent worker."""
        hooks = (each for each in sys.meta_path if each is history or type(each) is ImportWatcher)
        for hook in list(hooks):
            sys.meta_path.remove(hook)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = importable.ask_other_finders(self, name, path, target)
        if spec is not None and spec.has_location:
            sources.note_import(name, spec.origin)
        if spec is not None and is_own(spec.origin):
            importable.around_execution(spec.loader, self._importing_users_module)
        elif spec is not None and (name in _WITH_GENERATORS or name in _awaited):
            importable.around_execution(spec.loader, self._importing_library)
        return spec

    @contextmanager
    def _importing_library(self, module: ModuleType) -> Iterator[None]:
        yield
        if adjust := _awaited.pop(module.__name__, None):
            adjust(module)
        self._streams.on_library(module.__name__)

    @contextmanager
    def _importing_users_module(self, module: ModuleType) -> Iterator[None]:
        name, follower = module.__name__, worker_surroundings.here
        is_repeated = self._merger.is_repeating(name, is_loading())
        with (
            self._merger.importing(name, is_loading()),
            follower.options.undoing_changes() if is_repeated else nullcontext(),
            follower.declared.undoing_changes() if is_repeated else nullcontext(),
            self._streams.importing(module),
            reads.noted(with_files=True),
        ):
            yield
        imported.index.expire()
