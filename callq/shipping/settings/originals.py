"""The names in the user's modules, in a worker: what its import gave each, and the caller's values.

`constants.py` decides in the caller what is sent. A name that no longer has its original value, nor
the one that was last given to it, is one that the worker has assigned.
"""

import sys
from operator import is_not
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from callq.errors import SerializationError
from callq.shipping.objects import paths
from callq.shipping.objects.changes import is_constant
from callq.shipping.objects.paths import Missing
from callq.shipping.settings.libraries import Library, Values


class Withheld:
    """Stands in a worker for an assigned value that cannot be pickled, and refuses any use.

    If the assignment may never have run, `kind` names the value's class.
    """

    def __init__(self, name: str, kind: str) -> None:
        self._name, self._kind = name, kind

    def _replaces(self, own: Any) -> bool:
        """Code looks for None to make its own, and an import's own object may be the same."""
        return own is not None and own is not Missing and type(own).__name__ != self._kind

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise SerializationError(
            f"the caller has assigned something to {self._name} that cannot be pickled; assign it "
            "in each worker with a set-up"
        )

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._refuse()

    __bool__ = __call__ = __enter__ = __exit__ = __getitem__ = __iter__ = _refuse


class _Id(int):
    """Stands for an object that may be large, and must be freed if the worker drops it."""


_as_imported: WeakKeyDictionary[ModuleType, Values] = WeakKeyDictionary()


def note_import(module: ModuleType) -> Values:
    """As the module's import ends."""
    marks = {key: _mark(value) for key, value in paths.everything(module).items()}
    _as_imported[module] = marks
    return marks


def take_as_imported(module: ModuleType, key: str) -> None:
    _as_imported[module][key] = _mark(paths.get(vars(module), key))


def _mark(value: Any) -> Any:
    return value if is_constant(value) else _Id(id(value))


def _is(mark: Any, value: Any) -> bool:
    return mark == id(value) if type(mark) is _Id else mark is value


def has_been_imported(name: str) -> bool:
    return type(module := sys.modules.get(name)) is ModuleType and module in _as_imported


def is_as_imported(module: ModuleType, key: str) -> bool:
    marks = _as_imported.get(module) or note_import(module)
    return _is(marks.get(key, Missing), paths.get(vars(module), key))


def _write(module: ModuleType, values: Values) -> None:
    for key, value in values.items():
        if type(value) is not Withheld or value._replaces(paths.get(vars(module), key)):
            paths.put(module, key, value)


class _OwnModule(Library):
    def changed(self, module: Any) -> Values:
        marks = _as_imported.get(module) or note_import(module)
        return {
            k: x for k, x in paths.everything(module).items() if not _is(marks.get(k, Missing), x)
        }


OWN_MODULE = _OwnModule(paths.everything, note_import, _write, lambda _: bool, differ=is_not)
