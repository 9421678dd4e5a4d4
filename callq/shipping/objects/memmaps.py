"""Sending arrays as files that both sides map, which is how joblib's process backends do it.

A memmap, or a view of one, arrives as a map of the same file, so what a task writes is in that
file. Any other large array is saved to a temporary file, once however many tasks take it.
"""

import mmap
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pickle import PickleBuffer
from typing import Any

from callq.shipping.objects import arrays
from callq.shipping.objects.fingerprints import digest
from callq.shipping.objects.replies import decode_result, encode_result

_PREFIX = "callq-arrays-"


class Files:
    """The temporary files of some calls. They are deleted by `remove`, or when this is freed."""

    def __init__(self, most_bytes: int | None, mode: str | None, parent: str) -> None:
        self._most_bytes, self._parent = most_bytes, os.path.abspath(os.path.expanduser(parent))
        self._mode = "r+" if mode == "w+" else mode  # "w+" would wipe the data
        self._lock = threading.RLock()
        self._folder: str | None = None

    def in_use(self) -> AbstractContextManager[None]:
        """Arrays that this thread pickles inside the block are sent as files."""
        return _reducing(self._reduce)

    def _reduce(self, array: Any, is_global: bool) -> Any:
        """A global's array is never saved: it is sent once anyway, and outlasts the file."""
        if mapped := _reduce_mapped(array, is_global):
            return mapped
        if is_global or self._mode is None or self._most_bytes is None or array.dtype.hasobject:
            return None
        return (_load, (self._save(array), self._mode)) if array.nbytes > self._most_bytes else None

    def _save(self, array: Any) -> str:
        """Saves the array under a digest of its contents, so an edited one is saved again."""
        contents = digest(array.ravel("K").view("u1"))
        name = digest(repr((id(array), array.dtype, array.shape, contents)).encode()).hex()
        with self._lock:
            if self._folder is None:
                os.makedirs(self._parent, exist_ok=True)
                self._folder = tempfile.mkdtemp(prefix=_PREFIX, dir=self._parent)
                self._remove = weakref.finalize(self, _remove, self._folder, os.getpid())
            if not os.path.exists(path := os.path.join(self._folder, f"{name}.npy")):
                sys.modules["numpy"].save(partial := f"{path}.npy", array)
                os.replace(partial, path)
        return path

    def remove(self) -> None:
        with self._lock:
            if self._folder is not None:
                self._folder = None
                self._remove()


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a fork
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _reducing(reduce: Callable[[Any, bool], Any]) -> Iterator[None]:
    token = arrays.in_files.set(reduce)
    try:
        yield
    finally:
        arrays.in_files.reset(token)


def _reduce_mapped(array: Any, _is_global: bool) -> Any:
    """Reduces an array that maps a file. None for any other, or if the file may differ from it."""
    whole = array
    while whole is not None and not isinstance(getattr(whole, "base", None), mmap.mmap):
        whole = getattr(whole, "base", None)
    file = getattr(whole, "filename", None)
    if file is None or whole.mode == "c" or not array.size or not os.path.exists(file):
        return None
    if os.path.basename(os.path.dirname(file)).startswith(_PREFIX):
        # A copy, since the file is temporary.
        return sys.modules["numpy"].array(array).__reduce_ex__(5)
    start = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    mode = "r" if whole.mode == "r" else "r+"
    layout = array.shape, array.dtype, start, array.strides
    return _map, (os.fspath(file), mode, whole.offset, whole.nbytes, layout)


def _load(path: str, mode: Any) -> Any:
    import numpy

    return numpy.load(path, mmap_mode=mode)


def _map(file: str, mode: Any, offset: int, size: int, layout: tuple[Any, ...]) -> Any:
    import numpy

    whole = numpy.memmap(file, "u1", mode, offset, size)
    shape, dtype, start, strides = layout
    view = numpy.ndarray.__new__(numpy.memmap, shape, dtype, whole, start, strides)
    view.__array_finalize__(whole)  # gives it the file's name, and a `flush` that works
    return view


class _Encoded:
    """A result that was pickled ahead of its reply, and unpickles as itself."""

    def __init__(self, value: Any) -> None:
        with _reducing(_reduce_mapped):
            self._encoded, self._frames = encode_result(value)

    def __reduce__(self) -> Any:
        return decode_result, (self._encoded, [*map(PickleBuffer, self._frames)])


def run(function: Callable[[], Any]) -> Any:
    """Calls a function in a worker, so that a memmap in its result returns as a memmap."""
    value = function()
    return _Encoded(value) if "numpy" in sys.modules else value
