"""The state of the caller's interpreter that workers follow, and noticing when it changes."""

import logging
import os
import sys
import threading
from abc import ABCMeta
from collections.abc import Callable, Hashable, Iterable, Iterator
from importlib import import_module
from multiprocessing.process import current_process
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from callq import _compat
from callq.locks import holding
from callq.shipping.importable import applications, installed_package
from callq.shipping.modules.history import history
from callq.shipping.settings.process import ProcessState

if TYPE_CHECKING:
    from pathlib import Path

_MOST_SHIPPED_BYTES = 1 << 26

_meta_path_lock = threading.RLock()


class Interpreter:
    """The settings for workers. It joins `sys.meta_path` only to notice `importlib.reload`."""

    def __init__(
        self,
        local: bool,
        ship: Iterable[ModuleType | str],
        script: Hashable,
        start_method: str | None,
    ) -> None:
        modules = [ship] if isinstance(ship, ModuleType | str) else ship
        self._ship = [import_module(m) if isinstance(m, str) else m for m in modules]
        self.applications = sorted({*applications, *_application()})
        history.claim(self.applications)
        self.module_baselines = history.for_workers(start_method)
        self._fixed: dict[str, Any] = {"script": script, "applications": self.applications}
        self._is_local, self.baseline = local, ProcessState.now() if local else None
        if self.baseline is not None:
            authkey = bytes(current_process().authkey)
            self._fixed |= {"surroundings": tuple(self.baseline), "authkey": authkey}
            self._fixed["caller"] = current_process().name, os.getpid()
        self.start_method = start_method
        # A notebook may define a class again, and the workers' class of that name is then another.
        self.first_classes: WeakSet[type] = WeakSet()
        if start_method is not None:
            self._fixed |= {"start_method": start_method, "main": (main := _main())}
            values = vars(sys.modules["__main__"]) if main or start_method == "fork" else {}
            self.first_classes.update(x for x in [*values.values()] if issubclass(type(x), type))
        self.reloaded: list[str] = []  # modules reloaded since the pool was last notified
        self._level_marks = _compat.emptied_when_levels_change()
        self._mark = object()
        self._path: list[str] | None = None
        self._lock = threading.RLock()  # only callers take it
        self.settings: dict[str, Any] = {"shipped": _sources(self._ship)}
        self.update(lambda *_: None)

    def watch(self) -> None:
        with _meta_path_lock:
            sys.meta_path.insert(0, self)

    def unwatch(self) -> None:
        self._level_marks.pop(self._mark, None)
        with _meta_path_lock:
            # A new list, since removing from one that an import is reading would skip a finder.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if target is not None:  # only `importlib.reload` passes one
            self.reloaded.append(name)

    def may_have_changed(self) -> bool:
        return bool(sys.path != self._path or self._mark not in self._level_marks or self.reloaded)

    def update(self, notify_pool: Callable[[dict[str, Any], list[str]], None]) -> None:
        """Send changed settings. They are saved only afterwards, in case a Ctrl-C comes first."""
        holding(self._lock, self._update, notify_pool)

    def _update(self, notify_pool: Callable[[dict[str, Any], list[str]], None]) -> None:
        self._path, path, reloaded = None, list(sys.path), list(self.reloaded)
        self._level_marks[self._mark] = True
        shipped = _sources(self._ship) if reloaded else self.settings["shipped"]
        hook = getattr(logging.Logger.callHandlers, "__module__", None)
        new = {"levels": _levels(), "log_hook": hook, "shipped": shipped, **self._fixed}
        if self.start_method == "fork":  # the template still has the old code of these modules
            new["stale"] = [*dict.fromkeys([*self.settings.get("stale", ()), *reloaded])]
        if self._is_local:
            new["path"] = [str(entry) for entry in path]
        if reloaded or new != self.settings:
            notify_pool(new, reloaded)
        del self.reloaded[: len(reloaded)]
        self.settings, self._path = new, path


def _application() -> list[str]:
    """The installed package that is making this queue, so that installing it changes no result."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("callq."):
        frame = frame.f_back
    if frame is None or not (package := installed_package(frame.f_code.co_filename)):
        return []
    # A package that does not import callq, such as a test runner, was only handed the class.
    held = (x for x in [*frame.f_globals.values()] if type(x) in (type, ABCMeta, ModuleType))
    homes = [x.__name__ if type(x) is ModuleType else str(x.__module__) for x in held]
    imports_callq = any(x.partition(".")[0] == "callq" for x in (*homes, *frame.f_code.co_names))
    return [package] if imports_callq else []


def _main() -> tuple[str | None, str] | None:
    """The script's name under `python -m`, and its file. None if it cannot be imported.

    A package's `__main__.py` is by custom not guarded, so `multiprocessing` leaves it alone too.
    """
    main = vars(sys.modules["__main__"])
    name, file = getattr(main.get("__spec__"), "name", None), main.get("__file__")
    if name is not None:
        return None if name.rpartition(".")[2] == "__main__" else (name, str(file))
    return (None, os.path.abspath(file)) if file and os.path.isfile(file) else None


def _levels() -> dict[str, int]:
    loggers = {"": logging.root} | logging.root.manager.loggerDict
    return {
        str(name): int(logger.level)
        for name, logger in loggers.items()
        if isinstance(logger, logging.Logger) and (logger.level or not name)
    }


def _sources(modules: list[ModuleType]) -> dict[str, tuple[str, bytes, bool]]:
    sources, size = {}, 0
    for name, file, is_package in (found for module in modules for found in _files(module)):
        size += file.stat().st_size if file.is_file() else 0
        if size > _MOST_SHIPPED_BYTES:
            raise ValueError("ship takes at most 64 MiB of source; install large packages instead")
        sources[name] = str(file), file.read_bytes() if file.is_file() else b"", is_package
    return sources


def _files(module: ModuleType) -> Iterator[tuple[str, "Path", bool]]:
    """A submodule cannot be imported without its package, so the whole package goes."""
    from pathlib import Path  # slow to import, and few queues ship anything

    if not isinstance(module, ModuleType):
        raise TypeError(f"ship takes modules or their names, not {module!r}")
    name = module.__name__.partition(".")[0]
    top = sys.modules.get(name, module)
    file = getattr(top, "__file__", None) or ""
    if name == "__main__":
        return  # a script's functions always travel by value
    if not hasattr(top, "__path__") and not file.endswith(".py"):
        raise ValueError(f"{name} has no Python source to ship; install it where workers run")
    if not hasattr(top, "__path__"):
        yield name, Path(file), False
    for root in map(Path, getattr(top, "__path__", ())):
        for path in root.rglob("*.py"):
            *folders, stem = path.relative_to(root).with_suffix("").parts
            if all(part.isidentifier() for part in (*folders, stem)):
                for depth in range(len(folders) + 1):
                    inner = folders[:depth]
                    yield ".".join([name, *inner]), root.joinpath(*inner, "__init__.py"), True
                if stem != "__init__":
                    yield ".".join([name, *folders, stem]), path, False
