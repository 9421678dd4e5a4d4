"""Classes and sentinels that travel by value, and must return to the caller as the originals.

A key that comes from a name is the same in every process that runs the script, so the clients of a
named queue have one such class in each worker. Any other key is random.
"""

import os
import sys
from collections import Counter
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from callq.shipping.importable import is_named
from callq.shipping.objects.fingerprints import digest

_definitions: Counter[str] = Counter()  # by name, since a notebook can define a class again

# In the caller. A sentinel, a bare `object()`, cannot be held weakly, but only those in globals are
# recorded.
_class_keys: WeakKeyDictionary[type, int] = WeakKeyDictionary()
_classes: WeakValueDictionary[int, type] = WeakValueDictionary()
_sentinel_keys: dict[object, int] = {}
_sentinels: dict[int, object] = {}

# In a worker.
copied_classes: WeakKeyDictionary[type, int] = WeakKeyDictionary()
copied_sentinels: dict[object, int] = {}
# Those it started with, which the caller has by the same names.
named_classes: WeakSet[type] = WeakSet()

# On both sides: classes that a worker made and sent, under cloudpickle's name for them.
worker_classes: WeakKeyDictionary[type, str] = WeakKeyDictionary()


def key_of_class(cls: type) -> int:
    if (key := _class_keys.get(cls)) is None:
        shape = [base.__qualname__ for base in cls.__mro__], vars(cls).get("__slots__")
        members = [*getattr(cls, "_value2member_map_", ())]
        name = repr((cls.__module__, shape, members)) if is_named(cls) else None
        key = _class_keys.setdefault(cls, _new_key(name))
    _classes[key] = cls
    return key


def key_of_sentinel(sentinel: object, name: str) -> int:
    key = _sentinel_keys.get(sentinel) or _sentinel_keys.setdefault(sentinel, _new_key(name))
    _sentinels[key] = sentinel
    return key


def _new_key(name: str | None) -> int:
    if name is None:
        return int.from_bytes(os.urandom(16))
    _definitions[name] += 1
    return int.from_bytes(digest(ascii((name, _definitions[name])).encode()))


def key_of_copy(obj: Any) -> int | None:
    return copied_classes.get(obj) if isinstance(obj, type) else copied_sentinels.get(obj)


def named(module: str, name: str) -> Any:
    return attrgetter(name)(sys.modules[module])


def original(key: int, module: str = "", name: str = "") -> Any:
    """The caller's class or sentinel for a key.

    `module` and `name` find a class that was sent only by another process running this script.
    """
    if key in _sentinels:
        return _sentinels[key]
    if key not in _classes and isinstance(found := getattr(sys.modules.get(module), name, 0), type):
        key_of_class(found)
    if (cls := _classes.get(key)) is None:
        raise LookupError("its class no longer exists in the caller")
    return cls
