"""Objects that pickle would copy wrongly, or fail on without saying why."""

import sys
from concurrent.futures import Future
from io import TextIOWrapper
from pickle import PicklingError
from types import FunctionType
from typing import Any

# Each of these classes keeps a descriptor as a plain number, which in another process is some other
# file. Files, sockets and the like refuse to be pickled by themselves.
_HOLDERS = {
    ("multiprocessing.connection", "_ConnectionBase"),
    ("multiprocessing.popen_fork", "Popen"),
    ("multiprocessing.resource_tracker", "ResourceTracker"),
    ("selectors", "BaseSelector"),
    ("selectors", "SelectorKey"),
    ("asyncore", "file_wrapper"),
}
_MOCK = "unittest.mock", "NonCallableMock"


def is_mock(obj: Any) -> bool:
    """With `autospec`, the mock of a function is a real function that holds the mock."""
    held = vars(obj).get("mock") if type(obj) is FunctionType else obj
    return any((base.__module__, base.__name__) == _MOCK for base in type(held).__mro__)


def check(obj: Any) -> None:
    """Raises PicklingError for such an object. Except for text files, only its class counts."""
    check_not_future(obj)
    kind = type(obj)
    for base in kind.__mro__[:-1]:
        if (key := (base.__module__, base.__name__)) in _HOLDERS:
            raise _holds_a_descriptor(f"a {kind.__module__}.{kind.__name__}")
        if key == _MOCK:
            raise PicklingError(
                f"{obj!r} is a mock, which cannot be copied. Use a plain function or class in its "
                'place, or make the queue after patching, with mp_context="fork"'
            )
    # cloudpickle would send the file's text, and what a task wrote to the copy would be lost.
    if kind is TextIOWrapper and "+" in getattr(obj, "mode", "") and not _is_standard(obj):
        raise _holds_a_descriptor(f"the open file {obj.name!r}")


def check_not_future(obj: Any) -> None:
    if issubclass(type(obj), Future):
        raise PicklingError(
            "a future stands for its result only among a task's arguments, and not in a global, a "
            "set-up, a resource or a shared object. Use `future.result()`"
        )
    if type(obj).__module__ == "_asyncio":
        raise PicklingError("a future of asyncio's must be awaited first")


def _is_standard(file: Any) -> bool:
    """Whether the file is stdout or stderr, which arrive as the receiver's own."""
    return file is sys.stdout or file is sys.stderr


def _holds_a_descriptor(what: str) -> PicklingError:
    return PicklingError(
        f"{what} holds a descriptor, which means nothing in another process. Open it there, use a "
        'queue from multiprocessing.Manager(), or put it in initargs with mp_context="fork"'
    )
