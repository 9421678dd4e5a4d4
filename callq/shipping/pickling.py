"""The pickler that both directions build on.

A pickled value is a body and frames. The body is the pickle itself or, when that is large, the
number of leading frames that hold it. The other frames are its out-of-band buffers.
"""

import io
import marshal
import pickle
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import groupby
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import cloudpickle

from callq.backend import Frame
from callq.shipping import arrays, exceptions, imported, lazy, stdlib
from callq.shipping.modules import is_importable
from callq.wire.buffers import Concatenation, snapshot
from callq.wire.messages import LARGE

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


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value. Buffers from `threshold` bytes up stay out of the pickle."""

    harmless = True  # only built-in containers so far, so loading will run no user code
    is_global = False

    def __init__(self, threshold: float = LARGE, limit: int | None = None) -> None:
        pieces: list[Any] = []
        buffers: list[Frame] = []
        self.pieces, self.buffers = pieces, buffers

        def write_within_limit(piece: Any) -> None:
            pieces.append(piece)
            if sum(memoryview(each).nbytes for each in (*pieces, *buffers)) > (limit or 0):
                raise TooLarge

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= threshold:
                buffers.append(raw)
            return raw.nbytes < threshold

        # pickle passes large bytes to `write` as they are, so a list collects them uncopied.
        write = pieces.append if limit is None else write_within_limit
        super().__init__(SimpleNamespace(write=write), 5, keep_in_band)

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
