"""Telling whether two processes have made the same call, for the clients of a named queue.

A pickle will not do: its bytes depend on which equal objects are one object, on the order of a set,
which differs between processes, and on the numbers that a client gave its shared objects.
"""

import os
import sys
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from callq.shipping.importable import goes_by_name
from callq.shipping.objects.code import to_bytes
from callq.shipping.objects.fingerprints import digest
from callq.shipping.objects.functions import cell_values
from callq.shipping.objects.identities import key_of_class
from callq.shipping.objects.pickling import Pickler
from callq.shipping.objects.replies import unsendable
from callq.shipping.objects.shared import Shared
from callq.shipping.resources import Handle, key_of

_UNIQUE = os.urandom(16).hex()


def script_identity() -> str:
    """A key that is equal in processes that run one script, and unique in a notebook."""
    if file := getattr(sys.modules.get("__main__"), "__file__", None):
        return _UNIQUE if file == "<stdin>" else _contents(file)
    if sys.argv[:1] == ["-c"]:
        return digest(os.fsencode(sys.orig_argv[-len(sys.argv)])).hex()
    return _UNIQUE


@cache
def _contents(file: str) -> str:
    """A script's name and digest. A pool may outlast an edit, or serve copies in other folders."""
    try:
        with open(file, "rb") as script:
            return f"{os.path.basename(os.path.realpath(file))} {digest(script.read()).hex()}"
    except OSError:  # the script is in a zip file, or has been deleted
        return os.path.realpath(file)


def home_of(definition: Any) -> str | None:
    """The module of a function or a class. For `__main__`, the script's identity instead."""
    module = getattr(definition, "__module__", None)
    return script_identity() if module in ("__main__", "__mp_main__") else module


def signature(call: tuple[Any, Any, Any], owner: object) -> bytes:
    """A digest of the call. Raises SerializationError.

    `owner` is what the call's shared objects must belong to.
    """
    fn, args, kwargs = call
    try:
        return _Signer(owner, []).sign((fn, args, sorted(kwargs.items())))
    except Exception as error:
        raise unsendable("the function or an argument", "pickled", error) from error


class _Signer(Pickler):
    def __init__(self, owner: object, above: list[int]) -> None:
        super().__init__()
        self._owner, self._above = owner, above
        self._seen: dict[int, tuple[int, Any]] = {}
        self.fast = True  # no memo

    def sign(self, value: Any) -> bytes:
        body, frames = self.pack(value, copy=False)
        return digest(b"".join(map(digest, [repr(body).encode(), *frames])))

    def _part(self, value: Any) -> bytes:
        return _Signer(self._owner, self._above).sign(value)

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in (set, frozenset):
            return b"".join(sorted(map(self._part, obj)))
        if kind is Handle:
            return repr(key_of(obj))
        if kind is Shared:
            shared = obj._object_for(self._owner)
            return b"".join(map(digest, [repr(shared.body).encode(), *shared.read_frames()]))
        if kind is CodeType:
            return to_bytes(obj)
        if kind is FunctionType or issubclass(kind, type):
            return self._describe(obj)
        if kind.__hash__ is None or kind.__dictoffset__:  # such an object may contain itself
            if id(obj) in self._seen:
                return f"again {self._seen[id(obj)][0]}"
            self._seen[id(obj)] = len(self._seen), obj
        return None

    def _describe(self, definition: Any) -> Any:
        name = f"{home_of(definition)} {definition.__qualname__}"
        if goes_by_name(definition) or id(definition) in self._above:
            return name
        if isinstance(definition, type):
            return f"{name} {key_of_class(definition)}"
        held = (
            definition.__defaults__,
            definition.__kwdefaults__,
            cell_values(definition.__closure__),
        )
        return _Signer(self._owner, [*self._above, id(definition)]).sign(
            (name, definition.__code__, held)
        )
