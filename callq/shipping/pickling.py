"""The pickler that both directions build on.

A pickled value is a body and frames. The body is the pickle itself or, when that is large, the
number of leading frames that hold it. The other frames are its out-of-band buffers.
"""

import io
import marshal
import pickle
from collections.abc import Callable, Sequence
from itertools import groupby
from types import CodeType, SimpleNamespace
from typing import Any, TypeAlias

import cloudpickle

from callq.backend import Frame
from callq.shipping import arrays, exceptions, generators, stdlib
from callq.wire.buffers import Concatenation, snapshot
from callq.wire.messages import LARGE

Body: TypeAlias = bytes | int


def _refuse_future(_: Any) -> Any:
    raise TypeError("a future must be resolved first: pass `future.result()`, or await it")


# Keyed by name, so that no optional library has to be imported.
_REDUCERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("numpy", "ndarray"): arrays.reduce_array,
    ("torch", "Tensor"): arrays.reduce_tensor,
    ("random", "Random"): generators.reduce_default,
    ("numpy.random.mtrand", "RandomState"): generators.reduce_default,
    ("callq.queue.future", "Future"): _refuse_future,
    ("concurrent.futures._base", "Future"): _refuse_future,
    ("_asyncio", "Future"): _refuse_future,
    ("_asyncio", "Task"): _refuse_future,
    **stdlib.REDUCERS,
}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value. Buffers from `threshold` bytes up stay out of the pickle."""

    harmless = True  # only built-in containers so far, so loading will run no user code

    def __init__(self, threshold: float = LARGE) -> None:
        self.pieces: list[Any] = []
        buffers: list[Frame] = []
        self.buffers = buffers

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= threshold:
                buffers.append(raw)
            return raw.nbytes < threshold

        # pickle passes large bytes to `write` as they are, so a list collects them uncopied.
        super().__init__(SimpleNamespace(write=self.pieces.append), 5, keep_in_band)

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

    def reducer_override(self, obj: Any) -> Any:
        self.harmless = False
        kind = type(obj)
        if reducer := _REDUCERS.get((kind.__module__, kind.__name__)):
            return reducer(obj)
        if kind is CodeType:
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle drops the file's name
        if issubclass(kind, BaseException):
            return exceptions.reduce(obj)
        return super().reducer_override(obj)


def _merge_small(pieces: list[Any]) -> list[Frame]:
    frames: list[Frame] = []
    views = (piece.raw() if type(piece) is pickle.PickleBuffer else piece for piece in pieces)
    for large, run in groupby(views, lambda piece: len(piece) >= 4 * LARGE):
        group = list(run)
        frames += group if large else [b"".join(group)]
    return frames


def load(body: Body, frames: Sequence[Frame] = ()) -> Any:
    if isinstance(body, bytes):
        return pickle.loads(body, buffers=frames)
    return pickle.load(io.BufferedReader(Concatenation(frames[:body])), buffers=frames[body:])
