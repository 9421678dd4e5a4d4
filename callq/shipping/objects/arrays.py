"""Reductions that let arrays and tensors travel as raw buffers and arrive writable."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from pickle import PickleBuffer
from types import SimpleNamespace
from typing import Any

from callq import _compat
from callq.wire.messages import LARGE

_MOST_MERGED = 1 << 18  # cells of a table; merging copies them

# Set while `memmaps.py` is in use. Takes an array and whether it is in a global, and may reduce it.
in_files: ContextVar[Callable[[Any, bool], Any] | None] = ContextVar("in_files", default=None)


def kind() -> Any:
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def is_shared(obj: Any) -> bool:
    """Whether other processes see writes to this array or tensor. They would not see a copy's."""
    if issubclass(type(obj), getattr(sys.modules.get("torch"), "Tensor", ())):
        return bool(obj.is_cpu and obj.layout is sys.modules["torch"].strided and obj.is_shared())
    if not issubclass(type(obj), kind() or ()) or not obj.flags.writeable:
        return False
    while isinstance(obj, kind() | memoryview):
        obj = obj.obj if type(obj) is memoryview else obj.base
    return _compat.is_shared_memory(obj)


def reduce_plain(array: Any) -> Any:
    """Reduces a usual array without the cost of pickling its dtype. None for any other array."""
    dtype, flags = array.dtype, array.flags
    if dtype.isbuiltin == 1 and dtype.kind in "biufc" and flags.carray and array.size:
        return (
            None if in_files.get() else (type(array), (array.shape, dtype.str, PickleBuffer(array)))
        )
    return None


def reduce_array(array: Any) -> Any:
    """Reduces the arrays that numpy's own reduction would copy, or would leave read-only."""
    if array.dtype.hasobject:
        return NotImplemented
    if array.dtype.kind in "mM":
        return type(array).view, (array.view("i8"), array.dtype)
    if array.flags.writeable and array.flags.forc:
        return NotImplemented
    if array.flags.forc and array.dtype.kind in "biufc" and array.size:
        # A writable alias, which is only ever read, saves a copy.
        layout = array.__array_interface__
        layout["data"] = layout["data"][0], False
        alias = SimpleNamespace(__array_interface__=layout, owner=array)
        return sys.modules["numpy"].asarray(alias).__reduce_ex__(5)
    return array.copy(order="K").__reduce_ex__(5)


def reduce_masked(array: Any) -> Any:
    """numpy's own reduction copies the data and the mask into the pickle."""
    mask = array.mask if array.mask.shape == array.shape else None
    return _masked, (array.data, mask, array.fill_value, array.hardmask)


def _masked(data: Any, mask: Any, fill_value: Any, hard: bool) -> Any:
    import numpy.ma

    if mask is None:  # a read-only array must not be able to gain a mask either
        mask = numpy.ma.nomask if data.flags.writeable else numpy.broadcast_to(False, data.shape)
    return numpy.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard)


def reduce_tensor(tensor: Any) -> Any:
    """torch's own reduction copies the whole storage twice."""
    torch = sys.modules["torch"]
    dense = tensor.is_cpu and tensor.layout is torch.strided
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor)
    if not dense or special or tensor.nbytes < LARGE or "numpy" not in sys.modules:
        return NotImplemented
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return _tensor, (PickleBuffer(flat.view(torch.uint8).numpy()), tensor.dtype, (*tensor.shape,))


def _tensor(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    # torch warns that it has no read-only tensors. A shared tensor lies in copy-on-write memory.
    with _compat.ignoring_warnings():
        return torch.frombuffer(buffer, dtype=dtype).view(shape)


def reduce_without_caches(obj: Any) -> Any:
    """Reduces a pandas object to a form that stays the same while it is only read. Else None.

    Reading such an object fills its caches and may merge its blocks, and neither is a change.
    """
    kind: Any = type(obj)
    if not str(kind.__module__).startswith("pandas."):
        return None
    if (merged := _compat.merged_blocks(obj, _MOST_MERGED)) is not None:
        return merged.__reduce__()
    reduced = obj.__reduce_ex__(5)
    if type(reduced) is str or len(reduced) < 3:
        return reduced
    return *reduced[:2], _compat.without_pandas_cache(reduced[2]), *reduced[3:]
