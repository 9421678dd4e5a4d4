"""The rows that a program adds to the table of settings, with `callq.follow_setting`.

Such a row has no default, so its value goes with every call, and so do its two functions.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from math import inf
from typing import Any, NamedTuple, TypeAlias, TypeVar

from callq.errors import SerializationError
from callq.shipping.objects.pickling import Pickler
from callq.shipping.settings.rows import Scope, Watch, skip
from callq.wire.messages import SCALARS, TEXTS

T = TypeVar("T")
# By the pickle of each row's functions: the pickle of its value, and that value's scope.
Declared: TypeAlias = dict[bytes, tuple[bytes, int]]

_Row: TypeAlias = tuple[Callable[[], Any], Callable[[Any], object]]
rows: dict[bytes, _Row] = {}


def follow_setting(read: Callable[[], T], write: Callable[[T], object]) -> None:
    """Have every task see a library's setting as it was at the task's `submit`.

    `read()` is called in the caller at each `submit`, so it must be quick. `write(value)` is called
    in a worker before a task for which the value differs. Both, and the value, must be picklable.
    If a set-up or a task changes the setting in a worker, that worker keeps its own.

    It applies to every queue and pipeline of this process, from now on.
    """
    if not (callable(read) and callable(write)):
        raise TypeError(f"follow_setting takes two functions, not {read!r} and {write!r}")
    try:
        rows[_pickle((read, write))] = read, write
    except Exception as error:
        raise SerializationError(f"a setting's functions cannot be pickled: {error}") from error


def _pickle(value: Any) -> bytes:
    pickler = Pickler(inf)
    # With no memo, equal values pickle alike.
    pickler.fast = not callable(value) and type(value) is not tuple
    return pickler.in_one_piece(value)


def read_all(needs_scope: bool) -> tuple[Declared, list[Watch]]:
    """The rows' values, and watches for changes to them. A row that cannot be read is left out."""
    found, watches = {}, []
    for key, (read, _) in list(rows.items()):
        try:
            value = _pickle(plain := read())
            found[key] = value, int(_scope(read, value) if needs_scope else Scope.PROCESS)
            watches.append(_watch(read, plain, value))
        except Exception as error:
            skip(getattr(read, "__qualname__", repr(read)), error)
            watches.append(bool)  # always false, so that the next call tries the row again
    return found, watches


def _watch(read: Callable[[], Any], value: Any, pickled: bytes) -> Watch:
    if type(value) in SCALARS | TEXTS:
        return lambda: (now := read()) is value or (type(now) is type(value) and now == value)
    return lambda: _pickle(read()) == pickled


def _scope(read: Callable[[], Any], value: bytes) -> Scope:
    """Finds a setting's scope by reading it from another context, and from another thread."""
    from concurrent.futures import ThreadPoolExecutor  # not at the top, which workers would pay for

    if _pickle(Context().run(read)) != value:
        return Scope.CONTEXT
    with ThreadPoolExecutor(1) as other:
        return Scope.PROCESS if _pickle(other.submit(read).result()) == value else Scope.THREAD


class _Given(NamedTuple):
    row: _Row
    pickle: bytes
    read_back: bytes  # the value as the library gave it back
    before: Any  # the worker's value before the first write


class DeclaredFollower:
    """Writes the declared settings in a worker, except those that the worker has changed itself.

    `widest` is the widest scope that the worker does not share with the caller.
    """

    def __init__(self, widest: Scope) -> None:
        self._widest = widest
        self._given: dict[bytes, _Given] = {}
        self._own: set[bytes] = set()

    @contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Undoes what an import sets. The caller made that import too, and sent its values."""
        intact = [x for x in self._given.values() if _pickle(x.row[0]()) == x.read_back]
        yield
        for (read, write), value, read_back, _ in intact:
            if _pickle(read()) != read_back:
                write(pickle.loads(value))

    def follow(self, declared: Declared) -> None:
        wanted = {key: value for key, (value, scope) in declared.items() if scope <= self._widest}
        for key in [key for key in self._given | wanted if key not in self._own]:
            last = self._given.get(key)
            if last and last.pickle == wanted.get(key):
                continue
            read, write = row = last.row if last else pickle.loads(key)
            if last and _pickle(read()) != last.read_back:
                self._own.add(key)
            elif key in wanted:
                before = last.before if last else pickle.loads(_pickle(read()))
                write(pickle.loads(wanted[key]))
                self._given[key] = _Given(row, wanted[key], _pickle(read()), before)
            else:
                write(self._given.pop(key).before)
