"""Splits a value into the elements that a target branches over."""

from collections.abc import Iterator, Mapping, MappingView, Sequence, Sized
from itertools import islice
from typing import Any

from callq.pipeline.errors import DefinitionError

MOST_BRANCHES = 1_000_000


def elements_of(value: Any, subject: str) -> Sequence[Any]:
    """A dict's `(key, value)` pairs, a frame's rows as dicts, or else the items.

    `subject` begins the error message for a value that has no elements in a fixed order.
    """
    is_array = getattr(value, "ndim", 0) > 0 or hasattr(value, "to_list")
    is_frame = hasattr(value, "columns") and isinstance(value, Sized)
    is_ordered = isinstance(value, Sequence | Mapping | MappingView | Iterator)
    if isinstance(value, str | bytes) or not (is_ordered or is_array or is_frame):
        raise DefinitionError(
            f"{subject} a list, tuple, range, array, dict or data frame, not {type(value).__name__}"
        )
    if isinstance(value, Iterator):
        value = list(islice(value, MOST_BRANCHES + 1))
    if len(value) > MOST_BRANCHES:
        raise DefinitionError(f"{subject} within the limit of {MOST_BRANCHES:,} elements")
    if is_frame:
        return _rows(value, subject)
    return list(value.items() if isinstance(value, Mapping) else value)


def _rows(frame: Any, subject: str) -> list[dict[Any, Any]]:
    """Dicts, because a Series would turn a row's integers into floats."""
    if hasattr(frame, "to_dicts"):  # polars
        return list(frame.to_dicts())
    if hasattr(frame, "to_pylist"):  # Arrow
        return list(frame.to_pylist())
    if not frame.columns.is_unique:
        raise DefinitionError(f"{subject} a data frame whose columns have different names")
    # Row numbers are left out, so that a row keeps its branch when others are dropped.
    has_labels = any(frame.index.names) or frame.index.dtype.kind not in "iu"
    is_new = frame.columns.intersection(frame.index.names).empty
    return list((frame.reset_index() if has_labels and is_new else frame).to_dict("records"))
