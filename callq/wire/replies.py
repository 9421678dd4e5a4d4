"""What a worker sends back: values, and errors with their chains and tracebacks.

A sealed value is itself when plain. Otherwise it is a list, `[body, frame count, harmless]`,
or for an error a dict.
"""

from collections.abc import Sequence
from types import FunctionType
from typing import Any
from weakref import WeakSet

from cloudpickle.cloudpickle import _class_setstate

from callq.backend import Frame
from callq.errors import SerializationError
from callq.wire import identities, tracebacks
from callq.wire.messages import LARGE, SCALARS, TEXTS
from callq.wire.modules import goes_by_name
from callq.wire.pickling import CachedFunction, Pickler, load, reduce_cached_function

_LONGEST_CHAIN = 100
_complete_classes: WeakSet[type] = WeakSet()


class ReplyPickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        self.harmless = False
        kind = type(obj)
        if kind is object or issubclass(kind, type):
            if (key := identities.key_of_copy(obj)) is not None:
                return identities.original, (key,)
        elif kind is CachedFunction and not goes_by_name(obj):
            return reduce_cached_function(obj)
        reduced = super().reducer_override(obj)
        if kind is not FunctionType and type(reduced) is tuple and reduced[-1] is _class_setstate:
            _complete_classes.add(obj)
            return *reduced[:-1], _complete_class
        return reduced


def _complete_class(cls: type, state: Any) -> None:
    """cloudpickle would overwrite a class's attributes each time that it arrives."""
    if cls not in _complete_classes:
        _complete_classes.add(cls)
        _class_setstate(cls, state)


def unsendable(what: str, verb: str, cause: BaseException) -> SerializationError:
    message = f"{what} could not be {verb}: {describe(cause)}"
    error = SerializationError(message)
    error.__cause__ = cause
    return error


def unloadable(what: str, cause: BaseException) -> SerializationError:
    error = unsendable(what, "unpickled in the worker", cause)
    if isinstance(cause, ModuleNotFoundError) and cause.name:
        package = cause.name.partition(".")[0]
        error.args = (
            f"{error}. Install {package} where the worker runs, or send it along with "
            f"TaskQueue(ship=[{package}])",
        )
    return error


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def seal(value: Any, what: str = "the result") -> tuple[Any, Sequence[Frame]]:
    """The frames alias the value's memory: send them before any other user code runs."""
    kind = type(value)
    if kind in SCALARS or (kind in TEXTS and len(value) < LARGE):
        return value, ()
    pickler = ReplyPickler()
    try:
        body, frames = pickler.pack(value, copy=False)
    except BaseException as error:
        raise unsendable(what, "pickled", error) from error
    return [body, len(frames), pickler.harmless and not frames], frames


def unseal(sealed: Any, frames: Sequence[Frame] = (), what: str = "the result") -> Any:
    if type(sealed) is not list:
        return sealed
    try:
        return load(sealed[0], frames)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise unsendable(what, "unpickled in the caller", error) from error


def class_names(kind: type) -> tuple[str, ...]:
    """Lets the scheduler match an error against a retry policy without unpickling it."""
    return tuple(f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)


def seal_error(error: BaseException, chain: tuple[int, ...] = ()) -> dict[str, Any]:
    """Each link is pickled alone, so that one that cannot travel spares the others."""
    chain += (id(error),)

    def link(other: BaseException | None) -> dict[str, Any] | None:
        if other is None or id(other) in chain or len(chain) > _LONGEST_CHAIN:
            return None
        return seal_error(other, chain)

    sealed: dict[str, Any] = {
        "summary": describe(error),
        "places": tracebacks.places(error.__traceback__),
        "cause": link(error.__cause__),
        "context": None if error.__context__ is error.__cause__ else link(error.__context__),
        "suppress": error.__suppress_context__,
        "members": [link(m) for m in error.exceptions] if _is_group(error) else [],  # type: ignore[attr-defined]
    }
    try:
        pickler = ReplyPickler(threshold=float("inf"))
        pickler.dump(error)
        sealed["body"] = b"".join(pickler.pieces)
    except BaseException as problem:
        problem.__context__ = None
        # Once only: the problem may be of the very class that cannot be pickled.
        sealed["problem"] = None if 0 in chain else seal_error(problem, (0,))
    return sealed


def _is_group(error: BaseException) -> bool:
    return isinstance(error, BaseExceptionGroup)


def unseal_error(sealed: dict[str, Any], error: BaseException | None = None) -> BaseException:
    """Never raises: an exception that did not survive becomes a SerializationError."""
    what = f"the task's exception ({sealed['summary']})"
    try:
        if error is None:
            error = _load_error(sealed, what)
    except SerializationError as lost:
        return lost.with_traceback(tracebacks.rebuild(sealed["places"]))
    for name in ("context", "cause"):
        if sealed[name] is not None:
            object.__setattr__(error, f"__{name}__", unseal_error(sealed[name]))
    object.__setattr__(error, "__suppress_context__", sealed["suppress"])
    if isinstance(error, BaseExceptionGroup):
        for member, details in zip(error.exceptions, sealed["members"], strict=False):
            if details is not None:
                unseal_error(details, member)
    return error.with_traceback(tracebacks.rebuild(sealed["places"]))


def _load_error(sealed: dict[str, Any], what: str) -> BaseException:
    if "body" not in sealed:
        if sealed["problem"] is None:
            raise SerializationError(f"{what} could not be pickled")
        raise unsendable(what, "pickled", unseal_error(sealed["problem"]))
    error = unseal([sealed["body"]], what=what)
    if not isinstance(error, BaseException):
        raise SerializationError(f"{what} was unpickled as {type(error).__name__}")
    return error
