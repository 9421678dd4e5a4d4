"""The digest of an array, a frame or a large container, for comparing within one process."""

import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from xxhash import xxh3_128


def of(value: Any, reduce: Callable[[Any], Any]) -> tuple[bytes | None, dict[int, Any]]:
    """The value's digest, or None if it has none, and the code that the value holds, by id.

    For each object that pickle does not know, `reduce` gives its parts, the object itself if it is
    an array, or None if it is known by identity.
    """
    pickler = _DataPickler(reduce)
    try:
        pickler.dump(value)
    except Exception:  # the value is nested too deeply, or another thread is editing it
        return None, pickler.held
    return pickler.hash.digest(), pickler.held


class _DataPickler(pickle.Pickler):
    def __init__(self, reduce: Callable[[Any], Any]) -> None:
        self.hash, self.held, self._reduce = xxh3_128(), dict[int, Any](), reduce
        super().__init__(SimpleNamespace(write=self.hash.update), 5)

    def reducer_override(self, obj: Any) -> Any:
        if obj is int:
            return NotImplemented
        code = obj if callable(obj) else type(obj)
        self.held[id(code)] = code
        if (parts := self._reduce(obj)) is not obj:
            return int, (id(obj if parts is None else code),), parts
        from callq.shipping.objects.fingerprints import steady_pickle  # slow to import

        for piece in steady_pickle(obj):
            self.hash.update(piece)
        return int, ()
