"""The state of the caller's interpreter that workers follow, and noticing when it changes."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

_MOST_SHIPPED_BYTES = 1 << 26
_UNCHANGED = object()


class _Changes:
    """Counts reloads and changes of log level. As a finder, it only listens."""

    def __init__(self) -> None:
        self.count = 0
        self.reloads: Counter[str] = Counter()
        # logging empties this cache whenever any level is set, which takes our mark with it.
        self.level_cache: dict[Any, bool] = logging.root._cache  # type: ignore[attr-defined]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if target is not None:  # only `importlib.reload` passes one
            self.reloaded(name)

    def reloaded(self, name: str) -> None:
        self.reloads[name] += 1
        self.count += 1


_changes = _Changes()


class Interpreter:
    def __init__(self, local: bool, ship: Iterable[ModuleType | str], replaced: list[str]) -> None:
        if _changes not in sys.meta_path:
            sys.meta_path.insert(0, _changes)
        modules = [ship] if isinstance(ship, ModuleType | str) else ship
        self._ship = [import_module(m) if isinstance(m, str) else m for m in modules]
        self._replaced = replaced
        self._fixed: dict[str, Any] | None = None
        if local:
            from multiprocessing.process import current_process

            authkey = bytes(current_process().authkey)
            argv = [str(argument) for argument in sys.argv]
            self._fixed = {"folder": os.getcwd(), "argv": argv, "authkey": authkey}
        self.settings: dict[str, Any] = {}
        self.update()

    def may_have_changed(self) -> bool:
        return (
            sys.path != self._path
            or self._count != _changes.count
            or _UNCHANGED not in _changes.level_cache
            or bool(self._replaced)
        )

    def update(self) -> bool:
        """Returns whether the workers need to be told."""
        if _UNCHANGED not in _changes.level_cache:
            _changes.level_cache[_UNCHANGED] = True
            _changes.count += 1
        while self._replaced:
            _changes.reloaded(self._replaced.pop())
        self._count: int = _changes.count
        self._path: list[str] = list(sys.path)
        old, reloads = self.settings, dict(_changes.reloads)
        shipped = old["shipped"] if old.get("reloads") == reloads else _sources(self._ship)
        new = {"levels": _levels(), "reloads": reloads, "shipped": shipped}
        if self._fixed is not None:
            new |= self._fixed | {"path": [str(entry) for entry in self._path]}
        self.settings = new
        return new != old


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


def _files(module: ModuleType) -> Iterator[tuple[str, Path, bool]]:
    """A submodule cannot be imported without its package, so the whole package goes."""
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
