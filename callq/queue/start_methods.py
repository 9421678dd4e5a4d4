"""`mp_context`: workers that start with the caller's script, as those of `multiprocessing` do.

With "spawn" or "forkserver", each worker imports the script. With "fork", the backend forks a
template from the caller, and each worker from that. `shipping/script/filled.py` says what either
means for the script's globals.

Only a process that is starting can inherit a lock, a queue or a pipe, so those can be `initargs`
and not arguments of a task. A fork has the objects themselves. A spawned worker has their
descriptors, and the pickles that `multiprocessing` makes for a child of its own.
"""

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

from callq import _compat
from callq.backend import Backend
from callq.errors import Unsupported

_METHODS = {"spawn": "spawn", "forkserver": "spawn", "fork": "fork"}


def choose(mp_context: Any, backend: Backend, is_named: bool) -> str | None:
    """Returns "spawn" or "fork", or None if there is no context."""
    if mp_context is None:
        return None
    given = mp_context if isinstance(mp_context, str) else None
    if hasattr(mp_context, "get_start_method"):
        given = mp_context.get_start_method()
    if (method := _METHODS.get(str(given).strip().lower())) is None:
        raise ValueError(
            'mp_context must be a multiprocessing context for "fork", "spawn" or "forkserver", or '
            f"one of those names, not {mp_context!r}"
        )
    kind = type(backend).__name__
    if is_named:
        raise Unsupported("a named queue takes no mp_context, since its workers serve many scripts")
    if backend.in_process or not backend.local:
        raise Unsupported(f"{kind} takes no mp_context: it starts no processes on this machine")
    if method == "fork" and not backend.can_fork:
        raise Unsupported(
            f'{kind} cannot fork here: mp_context "fork" needs Linux, and the "subprocess" or '
            '"zmq" backend'
        )
    return method


class Inheritance:
    """What one queue's workers get from the caller as they start."""

    def __init__(self, method: str | None, backend: Backend) -> None:
        self._method, self._backend = method, backend
        self._kept: list[object] = []  # a lock's semaphore is unlinked when the lock is freed
        self._descriptors = ExitStack()

    def pass_on(
        self, fn: Any, args: Sequence[Any], is_copied: Callable[[Any], bool]
    ) -> tuple[Any, tuple[Any, ...]]:
        """The initializer and its arguments, with stand-ins for those that are inherited."""
        if self._method == "fork":
            return fn if is_copied(fn) else self._in_fork(fn), tuple(map(self._in_fork, args))
        if self._method == "spawn" and sys.platform != "win32":
            fn, *args = (each if is_copied(each) else self._in_child(each) for each in (fn, *args))
        return fn, tuple(args)

    def _in_fork(self, value: Any) -> "_Inherited":
        self._kept.append(stand_in := _Inherited(value))
        return stand_in

    def _in_child(self, value: Any) -> Any:
        try:
            data = _compat.pickle_for_child(value, self._hand_down, _Descriptor)
        except Exception as error:
            from callq.shipping.objects.replies import unsendable

            raise unsendable("the initializer or an argument", "pickled", error) from error
        self._kept.append(value)
        return _Pickled(data)

    def _hand_down(self, descriptor: int) -> int:
        """Pass on a duplicate, since later workers need it even if the caller closes its own."""
        self._descriptors.callback(os.close, copy := os.dup(descriptor))
        self._backend.hand_down(copy)
        return copy

    def close(self) -> None:
        self._descriptors.close()
        self._kept.clear()


class _Inherited:
    """Unpickles, in a fork of this process, as that fork's own copy of the value."""

    def __init__(self, value: Any) -> None:
        self.value = value
        _inherited[id(self)] = self

    def __reduce__(self) -> Any:
        return _find_inherited, (id(self),)


_inherited: WeakValueDictionary[int, _Inherited] = WeakValueDictionary()


def _find_inherited(key: int) -> Any:
    return _inherited[key].value


class _Pickled:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> Any:
        return pickle.loads, (self._data,)


class _Descriptor:
    """What the pickles of `multiprocessing` hold in place of a descriptor."""

    def __init__(self, number: int) -> None:
        self._number = number

    def detach(self) -> int:
        os.set_inheritable(self._number, False)  # a task's commands must not inherit it
        return self._number
