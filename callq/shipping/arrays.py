"""Reductions that let arrays and tensors travel as raw buffers and arrive writable."""

import sys
import warnings
from pickle import PickleBuffer
from typing import Any

from callq.wire.messages import LARGE


def reduce_array(array: Any) -> Any:
    """numpy hands over a buffer only for contiguous numbers, and keeps a read-only flag."""
    if array.dtype.hasobject:
        return NotImplemented
    if array.dtype.kind in "mM":
        return type(array).view, (array.view("i8"), array.dtype)
    if array.flags.writeable and array.flags.forc:
        return NotImplemented
    return array.copy(order="K").__reduce_ex__(5)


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

    with warnings.catch_warnings():
        # torch has no read-only tensors. A shared one lies in copy-on-write memory instead.
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(buffer, dtype=dtype).view(shape)


def reduce_for_comparison(obj: Any) -> Any:
    """What a pandas object holds, for a pickle that is compared and never loaded.

    Merely reading one fills its caches and merges its blocks, which is not a change.
    """
    kind: Any = type(obj)
    if not str(kind.__module__).startswith("pandas."):
        return None
    if hasattr(kind, "_ndarray"):
        return tuple, ((obj._ndarray, obj.dtype, getattr(obj, "_freq", None)),)
    if kind.__name__ == "BlockManager":
        return obj.consolidate().__reduce__()
    plain = kind.__reduce__ is object.__reduce__ and kind.__getstate__ is object.__getstate__
    if plain and hasattr(obj, "__dict__"):
        return kind, (), {name: value for name, value in vars(obj).items() if name != "_cache"}
    return None
