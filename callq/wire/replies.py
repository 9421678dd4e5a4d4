"""What a worker sends back: values, and errors with their chains and tracebacks.

A sealed value is itself when plain. Otherwise it is a list, `[body, frame count, harmless]`,
or for an error a dict.
"""

from collections.abc import Sequence
from types import FunctionType
from typing import Any
from weakref import WeakSet

from cloudpickle.cloudpickle import (
    _DYNAMIC_CLASS_TRACKER_BY_ID,
    _get_or_create_tracker_id,
    _lookup_class_or_track,
)

from callq.backend import Frame
from callq.errors import SerializationError
from callq.wire import classes, identities, tracebacks
from callq.wire.messages import LARGE, SCALARS, TEXTS
from callq.wire.modules import goes_by_name
from callq.wire.pickling import Pickler, load
from callq.wire.stdlib import CachedFunction, reduce_decorated

_LONGEST_CHAIN = 100
_skeletons: WeakSet[type] = WeakSet()


class ReplyPickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        self.harmless = False
        kind = type(obj)
        if kind is object or issubclass(kind, type):
            if (key := identities.key_of_copy(obj)) is not None:
                return identities.original, (key,)
            if kind is not object and classes.goes_by_value(obj):
                return _reduce_class(obj)
        elif (kind is FunctionType or kind is CachedFunction) and not goes_by_name(obj):
            return reduce_decorated(obj) or super().reducer_override(obj)
        return super().reducer_override(obj)


def _reduce_class(cls: type) -> Any:
    """cloudpickle would overwrite the attributes of a class that the receiver already has."""
    name = identities.worker_classes[cls] = _get_or_create_tracker_id(cls)
    steps = [classes.Step(_assign, cls, *item) for item in classes.attributes(cls).items()]
    return _find_or_build, (name, classes.skeleton(cls)), steps, None, None, _complete


def _find_or_build(name: str, skeleton: tuple[Any, ...]) -> Any:
    if (cls := _DYNAMIC_CLASS_TRACKER_BY_ID.get(name)) is not None:
        return cls
    cls = classes.build(*skeleton)
    _skeletons.add(cls)
    identities.worker_classes[cls] = name
    return _lookup_class_or_track(name, cls)  # another thread may have been quicker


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


def pickled(value: Any) -> bytes | None:
    """For a detail that the receiver can do without."""
    try:
        return _in_one_piece(value)
    except Exception:
        return None


def _in_one_piece(value: Any) -> bytes:
    pickler = ReplyPickler(threshold=float("inf"))
    pickler.dump(value)
    return b"".join(pickler.pieces)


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

    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    sealed: dict[str, Any] = {
        "summary": describe(error),
        "places": tracebacks.places(error.__traceback__),
        "cause": link(error.__cause__),
        "context": None if error.__context__ is error.__cause__ else link(error.__context__),
        "suppress": error.__suppress_context__,
        "members": [link(member) for member in members],
    }
    try:
        sealed["body"] = _in_one_piece(error)
    except BaseException as problem:
        problem.__context__ = None
        # Once only: the problem may be of the very class that cannot be pickled.
        sealed["problem"] = None if 0 in chain else seal_error(problem, (0,))
    return sealed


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
