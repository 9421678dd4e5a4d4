"""The pickler that both directions build on.

A pickled value is a body and frames. The body is the pickle itself or, when that is large, the
number of leading frames that hold it. The other frames are its out-of-band buffers.
"""

import io
import marshal
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import groupby
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

import cloudpickle

from callq.backend import Frame
from callq.shipping import arrays, exceptions, imported, lazy, stdlib
from callq.shipping.modules import is_importable, is_own
from callq.wire.buffers import Concatenation, snapshot
from callq.wire.messages import LARGE

_by_value = cloudpickle.list_registry_pickle_by_value

Body: TypeAlias = bytes | int


def _refuse_future(_: Any) -> Any:
    raise TypeError("a future must be resolved first: pass `future.result()`, or await it")


def _reduce_process_wide(value: Any) -> Any:
    address = imported.process_wide(value)
    return (imported.resolve, address) if address else NotImplemented


_ARRAYS = ("numpy", "ndarray"), ("numpy", "memmap")
# Keyed by name, so that no optional library has to be imported.
_REDUCERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("numpy", "ndarray"): arrays.reduce_array,
    ("numpy.ma", "MaskedArray"): arrays.reduce_masked,
    ("torch", "Tensor"): arrays.reduce_tensor,
    **dict.fromkeys(imported.PROCESS_WIDE_KINDS, _reduce_process_wide),
    ("callq.queue.future", "Future"): _refuse_future,
    ("concurrent.futures._base", "Future"): _refuse_future,
    ("_asyncio", "Future"): _refuse_future,
    ("_asyncio", "Task"): _refuse_future,
    ("builtins", "lazy_import"): lazy.reduce,
    **stdlib.REDUCERS,
}


class TooLarge(Exception):
    """A pickle has passed the limit that it was given."""


class _Ids(dict[int, Any]):
    """A set of classes or functions that keeps none alive, and is quick to look in."""

    def add(self, member: Any) -> None:
        key = id(member)
        self[key] = weakref.ref(member, lambda _: self.pop(key, None))


class _Output:
    """pickle passes large bytes to `write` as they are, so a list collects them uncopied."""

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

    harmless = True  # only built-in containers so far, so loading will run no user code
    is_global = False

    def __init__(self, threshold: float = LARGE, limit: int | None = None) -> None:
        output = _Output(threshold, limit)
        self.pieces, self.buffers = output.pieces, output.buffers
        # cloudpickle chains the two, and a chain runs Python code for every object.
        own, registered = cloudpickle.Pickler.dispatch_table.maps
        self.dispatch_table = registered | own
        super().__init__(output, 5, output.keep_in_band)

    def pack(self, value: object, *, copy: bool) -> tuple[Body, list[Frame]]:
        """Without `copy`, the frames alias the value's memory."""
        self.dump(value)
        pieces = self.pieces
        if len(pieces) == 1 and len(pieces[0]) < LARGE:
            body, frames = pieces[0], self.buffers
        else:
            stream = _merge_small(pieces)
            body, frames = len(stream), stream + self.buffers
        if copy and frames:
            frames = [frame if type(frame) is bytes else snapshot(frame) for frame in frames]
        return body, frames

    def in_one_piece(self, value: object) -> bytes:
        """For a pickler whose threshold keeps every buffer in the pickle."""
        self.dump(value)
        return b"".join(map(_raw, self.pieces))

    def reducer_override(self, obj: Any) -> Any:
        self.harmless = False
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
        return imported.reduce_sentinel(obj) or super().reducer_override(obj)


class QuickPickler(Pickler):
    """For arguments and results, most of whose parts are of kinds that need nothing from us.

    A subclass gives `reduce` in place of `reducer_override`. Once that has passed over an instance
    or a library's definition, it is not asked about that kind or that definition again.
    """

    has_arrays = False  # whose loading runs only numpy's constructor, and so is harmless too
    _kinds: _Ids
    _definitions: _Ids

    def __init_subclass__(cls) -> None:
        cls._kinds, cls._definitions = _Ids(), _Ids()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if id(obj) in self._definitions and not _by_value():
            self.harmless = self.harmless and self.has_arrays and obj is arrays.kind()
            return NotImplemented
        if id(kind) in self._kinds and not imported.is_sentinel(obj):
            self.harmless = False
            return NotImplemented
        if kind is arrays.kind() and (plain := arrays.reduce_plain(obj)):
            self.has_arrays = True
            return plain
        reduced, self.harmless = self.reduce(obj), False
        if reduced is not NotImplemented:
            return reduced
        if kind is FunctionType or issubclass(kind, type):
            if not is_own(getattr(sys.modules.get(obj.__module__), "__file__", None)):
                self._definitions.add(obj)
        elif not self._depends_on_instance(kind):
            self._kinds.add(kind)
        return NotImplemented

    def reduce(self, obj: Any) -> Any:
        return super().reducer_override(obj)

    def _depends_on_instance(self, kind: type) -> bool:
        key = kind.__module__, kind.__name__
        is_known = key in _REDUCERS or key in _ARRAYS or kind is stdlib.CachedFunction
        return is_known or issubclass(kind, ModuleType)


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
