"""Pickling an exception without its constructor, whose parameters need not match `args`."""

from types import MemberDescriptorType
from typing import Any

# `AttributeError.obj` is whatever lacked the attribute, and may well be the model.
_NOT_SENT = {"obj", "__suppress_context__"}


def reduce(error: BaseException) -> Any:
    kind = type(error)
    owner = getattr(kind.__reduce__, "__objclass__", None)
    if getattr(owner, "__module__", "") != "builtins" or (
        kind.__reduce_ex__ is not object.__reduce_ex__
    ):
        return NotImplemented
    arguments = error.__reduce__()[1]
    state = {**vars(error), **_slots(error)}
    if isinstance(error, BaseExceptionGroup):  # a subclass's `args` need not hold these
        arguments = error.message, error.exceptions
    return _new, (kind, arguments), (error.args, state), None, None, _fill


def _slots(error: BaseException) -> dict[str, Any]:
    """A class's `__slots__`, and built-in fields such as `errno`, which `args` may not show."""
    found = {}
    for base in type(error).__mro__:
        native = base.__module__ == "builtins"
        for name, slot in vars(base).items():
            if type(slot) is not MemberDescriptorType or base is BaseExceptionGroup:
                continue
            try:
                value = slot.__get__(error)
            except AttributeError:
                continue
            # A built-in field that was never set reads as None, but prints differently.
            if not native or (value is not None and name not in _NOT_SENT):
                found[name] = value
    return found


def _new(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    native: Any = kind
    while native.__module__ != "builtins":
        native = native.__base__
    error: BaseException = native.__new__(kind, *arguments)
    # Whose constructor insists on five arguments; `_fill` sets them.
    if not issubclass(native, UnicodeError):
        native.__init__(error, *arguments)
    return error


def _fill(error: BaseException, state: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
    # This bypasses the class's own `__setattr__`, since a frozen dataclass's refuses.
    BaseException.args.__set__(error, state[0])  # type: ignore[attr-defined]
    for name, value in state[1].items():
        object.__setattr__(error, name, value)
