"""Classes and sentinels that travel by value, and must come home as the originals."""

import itertools
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

_keys = itertools.count()

# In the caller. A sentinel, a bare `object()`, cannot be held weakly, but only globals count.
_class_keys: WeakKeyDictionary[type, int] = WeakKeyDictionary()
_classes: WeakValueDictionary[int, type] = WeakValueDictionary()
_sentinel_keys: dict[object, int] = {}
_sentinels: dict[int, object] = {}

# In a worker.
copied_classes: WeakKeyDictionary[type, int] = WeakKeyDictionary()
copied_sentinels: dict[object, int] = {}

# On both sides: classes that a worker made and sent, under cloudpickle's name for them.
worker_classes: WeakKeyDictionary[type, str] = WeakKeyDictionary()


def key_of_original(obj: Any) -> int:
    keys: Any
    originals: Any
    is_class = isinstance(obj, type)
    keys, originals = (_class_keys, _classes) if is_class else (_sentinel_keys, _sentinels)
    key: int = keys.setdefault(obj, next(_keys))
    originals[key] = obj
    return key


def key_of_copy(obj: Any) -> int | None:
    return copied_classes.get(obj) if isinstance(obj, type) else copied_sentinels.get(obj)


def original(key: int) -> Any:
    if key in _sentinels:
        return _sentinels[key]
    if (cls := _classes.get(key)) is None:
        raise LookupError("its class no longer exists in the caller")
    return cls
