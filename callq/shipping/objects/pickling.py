"""The pickler that both directions build on.

A pickled value is a body and frames. The body is the pickle itself or, when that is large, the
number of leading frames that hold it. The other frames are its out-of-band buffers.
"""

import io
import marshal
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import groupby
from types import CodeType, ModuleType
from typing import Any, Generic, TypeAlias, TypeVar

import cloudpickle

from callq.backend import Frame
from callq.shipping.importable import is_importable, is_own
from callq.shipping.objects import arrays, exceptions, imported, lazy, refusals, stdlib
from callq.wire.buffers import Concatenation, snapshot
from callq.wire.messages import LARGE

_TABLES = cloudpickle.Pickler.dispatch_table.maps  # its own reducers, and those of `copyreg`
_by_value = cloudpickle.list_registry_pickle_by_value

Body: TypeAlias = bytes | int
P = TypeVar("P", bound="QuickPickler")


def _reduce_process_wide(value: Any) -> Any:
    address = imported.process_wide(value)
    return (imported.resolve, address) if address else NotImplemented


_FUNCTIONS = {"function", "builtin_function_or_method", "cython_function_or_method"}
_ARRAYS = ("numpy", "ndarray"), ("numpy", "memmap")
# Keyed by name, so that no optional library has to be imported.
_REDUCERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("numpy", "ndarray"): arrays.reduce_array,
    ("numpy.ma", "MaskedArray"): arrays.reduce_masked,
    ("torch", "Tensor"): arrays.reduce_tensor,
    **dict.fromkeys(imported.PROCESS_WIDE_KINDS, _reduce_process_wide),
    ("builtins", "lazy_import"): lazy.reduce,
    **stdlib.REDUCERS,
}


class TooLarge(Exception):
    """A pickle has passed the limit that it was given."""


class _ModulesById(dict[int, str]):
    """The modules of classes or functions, by id. A quick lookup that keeps none of them alive."""

    def __init__(self) -> None:
        self._watches: dict[int, object] = {}

    def add(self, member: Any) -> None:
        key = id(member)
        self._watches[key] = weakref.ref(member, partial(self._forget, key))
        self[key] = str(member.__module__)

    def _forget(self, key: int, _: object) -> None:
        self.pop(key, None)
        self._watches.pop(key, None)


class _Output:
    """The pickler's file. Large bytes are written as they are, so a list gets them uncopied."""

    __slots__ = ("buffers", "limit", "pieces", "threshold", "write")

    def __init__(self, threshold: float, limit: int | None) -> None:
        self.pieces: list[Any] = []
        self.buffers: list[Frame] = []
        self.threshold, self.write = threshold, self.pieces.append
        if limit is not None:
            self.write = partial(_write_within, limit, self.pieces, self.buffers)

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < self.threshold:
            return True
        self.buffers.append(raw)
        return False


def _write_within(limit: int, pieces: list[Any], buffers: list[Frame], piece: Any) -> None:
    pieces.append(piece)
    if sum(memoryview(each).nbytes for each in (*pieces, *buffers)) > limit:
        raise TooLarge


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value. Buffers from `threshold` bytes up stay out of the pickle."""

    is_global = False

    def __init__(self, threshold: float = LARGE, limit: int | None = None) -> None:
        output = _Output(threshold, limit)
        self.pieces, self.buffers = output.pieces, output.buffers
        # cloudpickle chains the two tables, and a chain runs Python code for every object.
        self.dispatch_table = _TABLES[1] | _TABLES[0]
        super().__init__(output, 5, output.keep_in_band)

    def pack(self, value: object, *, copy: bool) -> tuple[Body, list[Frame]]:
        """The value's body and frames. Without `copy`, the frames alias the value's memory."""
        self.dump(value)
        pieces = self.pieces
        if len(pieces) == 1 and len(pieces[0]) < LARGE:
            body, frames = pieces[0], self.buffers.copy()
        else:
            stream = _merge_small(pieces)
            body, frames = len(stream), stream + self.buffers
        if copy and frames:
            frames = [frame if type(frame) is bytes else snapshot(frame) for frame in frames]
        return body, frames

    def in_one_piece(self, value: object) -> bytes:
        """The whole pickle as bytes. The threshold must keep every buffer in the pickle."""
        self.dump(value)
        return b"".join(map(_raw, self.pieces))

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        key = kind.__module__, kind.__name__
        to_file = key in _ARRAYS and arrays.in_files.get()
        if to_file and (reduced := to_file(obj, self.is_global)):
            return reduced
        if reducer := _REDUCERS.get(key):
            return reducer(obj)
        if kind is CodeType:
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle drops the file's name
        if issubclass(kind, BaseException):
            return exceptions.reduce(obj)
        if issubclass(kind, ModuleType) and kind is not ModuleType and is_importable(obj):
            return import_module, (obj.__name__,)
        if issubclass(kind, property) and kind is not property:
            return stdlib.reduce_property(obj)
        refusals.check(obj)
        return imported.reduce_sentinel(obj) or super().reducer_override(obj)


class QuickPickler(Pickler):
    """For arguments and results, most of whose parts need no reduction of callq's.

    A subclass overrides `reduce` in place of `reducer_override`. Once `reduce` has declined an
    instance or a library's definition, it is not asked about that type or that definition again.
    """

    _kinds: _ModulesById
    _kinds_unless_empty: (
        _ModulesById  # an empty instance of one of these may be a module's sentinel
    )
    _definitions: _ModulesById

    def __init_subclass__(cls) -> None:
        cls._kinds, cls._kinds_unless_empty, cls._definitions = (
            _ModulesById(),
            _ModulesById(),
            _ModulesById(),
        )

    def __init__(self, threshold: float = LARGE, limit: int | None = None) -> None:
        super().__init__(threshold, limit)
        self.modules: set[str] = set()  # the modules whose code may run as the pickle is loaded
        self.tables, self.largest = [*map(dict, _TABLES)], 0  # for `Reused`
        if _by_value():
            self._definitions = _ModulesById()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if home := self._definitions.get(id(obj)) or self._kinds.get(id(kind)):
            self.modules.add(home)
            return NotImplemented
        if kind is arrays.kind() and (plain := arrays.reduce_plain(obj)):
            return plain
        if (home := self._kinds_unless_empty.get(id(kind))) and not imported.is_sentinel(obj):
            self.modules.add(home)
            return NotImplemented
        is_definition = issubclass(kind, type) or kind.__name__ in _FUNCTIONS
        self.modules.add(home := str((obj if is_definition else kind).__module__))
        if (reduced := self.reduce(obj)) is not NotImplemented:
            return reduced
        if is_definition:
            if not is_own(getattr(sys.modules.get(home), "__file__", None)):
                self._definitions.add(obj)
        elif not self._depends_on_instance(kind):
            (self._kinds_unless_empty if imported.may_be_sentinel(kind) else self._kinds).add(kind)
        return NotImplemented

    def reduce(self, obj: Any) -> Any:
        return super().reducer_override(obj)

    def _depends_on_instance(self, kind: type) -> bool:
        key = kind.__module__, kind.__name__
        is_known = key in _REDUCERS or key in _ARRAYS
        is_known = is_known or kind in (stdlib.CachedFunction, io.TextIOWrapper)
        return is_known or issubclass(kind, ModuleType)


class Reused(Generic[P]):
    """Keeps a pickler between values, since making one and growing its memo take much of the time.

    A pickler is put back only once clean, so neither a Ctrl-C nor another thread finds it dirty.
    """

    def __init__(self, make: Callable[[], P]) -> None:
        self._make = make
        self._idle: deque[P] = deque(maxlen=1)

    def take(self) -> P:
        try:
            pickler = self._idle.pop()
        except IndexError:
            return self._make()
        return pickler if pickler.tables == _TABLES and not _by_value() else self._make()

    def give_back(self, pickler: P, body: Body) -> None:
        """Keeps the pickler unless its memo is large, as emptying that slows small values."""
        if type(body) is bytes and (pickler.largest <= 4096 or pickler.largest <= 8 * len(body)):
            if len(body) > pickler.largest:
                pickler.largest = len(body)
            pickler.clear_memo()
            pickler.pieces.clear()
            pickler.buffers.clear()
            pickler.globals_ref.clear()
            pickler.modules.clear()
            self._idle.append(pickler)


def _raw(piece: Any) -> Any:
    return piece.raw() if type(piece) is pickle.PickleBuffer else piece


def _merge_small(pieces: list[Any]) -> list[Frame]:
    frames: list[Frame] = []
    for large, run in groupby(map(_raw, pieces), lambda piece: len(piece) >= 4 * LARGE):
        group = list(run)
        frames += group if large else [b"".join(group)]
    return frames


def open_pickle(body: Body, frames: Sequence[Frame], known: Sequence[Any]) -> pickle.Unpickler:
    """An unpickler for a pickle that was made with `known` in its memo from the start.

    Assigning an unpickler's memo has no effect, so instructions in front of the pickle fill it.
    """
    prefix = (pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP) * len(known)
    if isinstance(body, bytes):
        return pickle.Unpickler(io.BytesIO(prefix + body), buffers=[*known, *frames])
    file = io.BufferedReader(Concatenation([prefix, *frames[:body]] if known else frames[:body]))
    return pickle.Unpickler(file, buffers=[*known, *frames[body:]])


def load(body: Body, frames: Sequence[Frame] = ()) -> Any:
    if isinstance(body, bytes):
        return pickle.loads(body, buffers=frames)
    return pickle.load(io.BufferedReader(Concatenation(frames[:body])), buffers=frames[body:])
