"""What a worker sends back: values, and errors with their chains and tracebacks.

An encoded value is itself when plain. Otherwise it is a list, `[body, frame count, modules]`, or
for an error a dict. `modules` is None unless the pickle is small, and runs only the code of those
modules, all of which are libraries of data types.
"""

import sys
from collections.abc import Sequence
from functools import cache
from types import FunctionType
from typing import Any
from weakref import WeakSet

from callq import _compat
from callq.backend import Frame
from callq.errors import SerializationError, describe
from callq.shipping.importable import goes_by_name
from callq.shipping.objects import classes, identities, tracebacks
from callq.shipping.objects.pickling import QuickPickler, Reused, load
from callq.shipping.objects.stdlib import CachedFunction, reduce_classmethod, reduce_decorated
from callq.wire.messages import LARGE, SCALARS, TEXTS

_LONGEST_CHAIN = 100
_DATA_PACKAGES = {"builtins", "collections", "datetime", "decimal", "numpy", "pandas", "pyarrow"}
_skeletons: WeakSet[type] = WeakSet()


class ReplyPickler(QuickPickler):
    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is object or issubclass(kind, type):
            if (key := identities.key_of_copy(obj)) is not None:
                names = () if kind is object else (obj.__module__, obj.__name__)
                return identities.original, (key, *names)
            if kind is not object and obj in identities.named_classes:
                return identities.named, (obj.__module__, obj.__qualname__)
            if kind is not object and classes.goes_by_value(obj):
                return _reduce_class(obj)
        elif (kind is FunctionType or kind is CachedFunction) and not goes_by_name(obj):
            return reduce_classmethod(obj) or reduce_decorated(obj) or super().reduce(obj)
        return super().reduce(obj)


_picklers = Reused(ReplyPickler)


def _reduce_class(cls: type) -> Any:
    """Unlike cloudpickle's reduction, this leaves alone a class that the receiver already has."""
    name = identities.worker_classes[cls] = _compat.tracking_name(cls)
    steps = [classes.Step(_assign, cls, *item) for item in classes.attributes(cls).items()]
    return _find_or_build, (name, classes.skeleton(cls)), steps, None, None, _complete


def _find_or_build(name: str, skeleton: tuple[Any, ...]) -> Any:
    if (cls := _compat.tracked_class(name)) is not None:
        return cls
    cls = classes.build(*skeleton)
    _skeletons.add(cls)
    identities.worker_classes[cls] = name
    return _compat.track_class(name, cls)


def _assign(cls: type, name: str, value: Any) -> None:
    if cls in _skeletons:
        classes.assign(cls, name, value)


def _complete(cls: type, _: object) -> None:
    _skeletons.discard(cls)


def unsendable(what: str, verb: str, cause: BaseException) -> SerializationError:
    message = f"{what} could not be {verb}: {describe(cause)}"
    error = SerializationError(message)
    error.__cause__ = cause
    return error


def unloadable(what: str, cause: BaseException) -> SerializationError:
    if isinstance(cause, SerializationError):
        return cause
    error = unsendable(what, "unpickled in the worker", cause)
    if isinstance(cause, ModuleNotFoundError) and cause.name:
        package = cause.name.partition(".")[0]
        error.args = (
            f"{error}. Install {package} where the worker runs, or send it along with "
            f"TaskQueue(ship=[{package}])",
        )
    return error


def encode_result(value: Any, what: str = "the result") -> tuple[Any, Sequence[Frame]]:
    """The frames alias the value's memory: send them before any other user code runs."""
    kind = type(value)
    if kind in SCALARS or (kind in TEXTS and len(value) < LARGE):
        return value, ()
    pickler = _picklers.take()
    try:
        body, frames = pickler.pack(value, copy=False)
    except BaseException as error:
        raise unsendable(what, "pickled", error) from error
    is_quick = type(body) is bytes and all(map(_is_for_data, pickler.modules))
    modules = tuple(pickler.modules) if is_quick else None
    _picklers.give_back(pickler, body)
    return [body, len(frames), modules], frames


@cache
def _is_for_data(module: str) -> bool:
    return module.partition(".")[0] in _DATA_PACKAGES


def is_quick_to_load(encoded: list[Any]) -> bool:
    """Whether decoding the value imports nothing, and runs none of the user's code."""
    return encoded[2] is not None and all(map(sys.modules.__contains__, encoded[2]))


def decode_result(encoded: Any, frames: Sequence[Frame] = (), what: str = "the result") -> Any:
    if type(encoded) is not list:
        return encoded
    try:
        return load(encoded[0], frames)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise unsendable(what, "unpickled in the caller", error) from error


def pickled(value: Any) -> bytes | None:
    """The value's pickle, or None if it has none. For a detail that the receiver can do without."""
    try:
        return _in_one_piece(value)
    except Exception:
        return None


def _in_one_piece(value: Any) -> bytes:
    return ReplyPickler(threshold=float("inf")).in_one_piece(value)


def encode_error(error: BaseException, chain: tuple[int, ...] = ()) -> dict[str, Any]:
    """Each exception in the chain is pickled alone, so one that cannot travel loses no other."""
    chain += (id(error),)

    def link(other: BaseException | None) -> dict[str, Any] | None:
        if other is None or id(other) in chain or len(chain) > _LONGEST_CHAIN:
            return None
        return encode_error(other, chain)

    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    encoded: dict[str, Any] = {
        "summary": describe(error),
        "places": tracebacks.places(error.__traceback__),
        "cause": link(error.__cause__),
        "context": None if error.__context__ is error.__cause__ else link(error.__context__),
        "suppress": error.__suppress_context__,
        "members": [link(member) for member in members],
    }
    try:
        encoded["body"] = _in_one_piece(error)
    except BaseException as problem:
        problem.__context__ = None
        # The problem may be of the very class that cannot be pickled. A 0 in the chain stops a
        # second attempt.
        encoded["problem"] = None if 0 in chain else encode_error(problem, (0,))
    return encoded


def decode_error(encoded: dict[str, Any], error: BaseException | None = None) -> BaseException:
    """Never raises: an exception that did not survive becomes a SerializationError."""
    what = f"the task's exception ({encoded['summary']})"
    try:
        if error is None:
            error = _load_error(encoded, what)
    except SerializationError as lost:
        return lost.with_traceback(tracebacks.rebuild(encoded["places"]))
    for name in ("context", "cause"):
        if encoded[name] is not None:
            object.__setattr__(error, f"__{name}__", decode_error(encoded[name]))
    object.__setattr__(error, "__suppress_context__", encoded["suppress"])
    if isinstance(error, BaseExceptionGroup):
        for member, details in zip(error.exceptions, encoded["members"], strict=False):
            if details is not None:
                decode_error(details, member)
    return error.with_traceback(tracebacks.rebuild(encoded["places"]))


def _load_error(encoded: dict[str, Any], what: str) -> BaseException:
    if "body" not in encoded:
        if encoded["problem"] is None:
            raise SerializationError(f"{what} could not be pickled")
        raise unsendable(what, "pickled", decode_error(encoded["problem"]))
    error = decode_result([encoded["body"]], what=what)
    if not isinstance(error, BaseException):
        raise SerializationError(f"{what} was unpickled as {type(error).__name__}")
    return error
