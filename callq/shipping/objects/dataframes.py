"""Shorter pickles for the usual pandas objects, from pandas 3 on.

pandas' own pickle of a small frame names some thirty objects, and writing and reading those takes
far longer than its data does. These give the same frame from half as many. Each returns None for
anything unusual, which pandas then pickles itself.
"""

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from pickle import PickleBuffer
from typing import Any

from callq import _compat

_MOST_LABELS = 256


def reduce(obj: Any) -> Any:
    reducer = REDUCERS.get((type(obj).__module__, type(obj).__name__))
    return reducer(obj) if reducer and sys.modules["pandas"].__version__[:2] == "3." else None


def _reduce_frame(frame: Any) -> Any:
    blocks = _compat.blocks_of(frame)
    # A column of objects may lead back to the frame, which must then exist before it does.
    has_objects = any(getattr(values.dtype, "hasobject", False) for values, _ in blocks)
    if has_objects or frame.attrs or not frame.flags.allows_duplicate_labels:
        return None
    return _frame, (blocks, frame.index, frame.columns)


def _frame(blocks: list[tuple[Any, Any]], index: Any, columns: Any) -> Any:
    return _pandas().api.internals.create_dataframe_from_blocks(blocks, index, columns)


def _reduce_range(index: Any) -> Any:
    return _range, (index.start, index.stop, index.step, index.name)


def _range(start: int, stop: int, step: int, name: Any) -> Any:
    return _pandas().RangeIndex.from_range(range(start, stop, step), name)


def _reduce_labels(index: Any) -> Any:
    """A frame's columns, which are most often the same from one task to the next."""
    strings = index.array
    if type(strings).__name__ != "ArrowStringArray" or len(strings) > _MOST_LABELS:
        return None
    return _labels, (index.name, strings.dtype.name, *strings.__arrow_array__().to_pylist())


def _labels(name: Any, *described: Any) -> Any:
    """A view has a name of its own, and Arrow's strings cannot be edited."""
    index = _index_of(*described).view()
    return index if name is None else index.rename(name)


@lru_cache(maxsize=64)
def _index_of(dtype: str, *labels: str | None) -> Any:
    return _pandas().Index(labels, dtype=_string_dtype(dtype))


def _reduce_strings(strings: Any) -> Any:
    array = strings.__arrow_array__().combine_chunks()  # which also leaves out what a slice does
    buffers = [None if each is None else PickleBuffer(each) for each in array.buffers()]
    return _strings, (strings.dtype.name, len(array), array.offset, buffers)


def _strings(dtype: str, length: int, offset: int, buffers: list[Any]) -> Any:
    import pyarrow

    parts = [None if each is None else pyarrow.py_buffer(each) for each in buffers]
    array = pyarrow.Array.from_buffers(pyarrow.large_string(), length, parts, offset=offset)
    return _pandas().arrays.ArrowStringArray(array, dtype=_string_dtype(dtype))


@cache
def _pandas() -> Any:
    import pandas.api.internals

    return pandas


@cache
def _string_dtype(name: str) -> Any:
    """The two differ in what stands for a missing value."""
    import numpy
    import pandas

    return pandas.StringDtype("pyarrow", numpy.nan if name == "str" else pandas.NA)


REDUCERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("pandas", "DataFrame"): _reduce_frame,
    ("pandas", "Index"): _reduce_labels,
    ("pandas", "RangeIndex"): _reduce_range,
    ("pandas.arrays", "ArrowStringArray"): _reduce_strings,
}
