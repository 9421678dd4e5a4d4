"""Objects that each worker builds for itself, and the handles that stand for them in the caller."""

from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from functools import reduce
from typing import Any, NamedTuple, NoReturn
from weakref import ref

from callq.errors import ResourceError, describe
from callq.shipping import handles

IN_USE = (
    "cannot be swapped, because a set-up or another resource's factory uses it, and would not run "
    "again. Do that work in its own factory, or pass the handle to each task"
)


class Resource:
    """What the handles of one resource share. It lives while a handle or a task refers to it."""

    def __init__(self, owner: Any, key: Hashable, name: str) -> None:
        self.owner, self.key, self.name = owner, key, name
        self.version = "resource", key
        # By id, the set-ups and builds that use this resource. A build maps to the resource that it
        # makes.
        self.users: dict[int, ref[Resource] | None] = {}
        self.last_swap: Any = None  # the future of the latest swap
        self.classes: dict[type, None] = {}  # the script's classes that its factories have used

    @property
    def kept(self) -> "Resource":
        return self

    def refresh(self) -> Sequence[Any]:
        """A resource's code stays in the workers, and reads globals that the caller may change."""
        return self.owner.needs_of_resource(self.classes)  # type: ignore[no-any-return]


class Handle:
    """Stands for a resource, or for one of its attributes. A task receives the real thing.

    Any attribute name may be the real object's, so a handle's only attribute has a mangled name.
    """

    __slots__ = ("__target", "__weakref__")

    def __init__(self, resource: Resource, path: tuple[str, ...] = ()) -> None:
        self.__target = resource, path

    def __getattr__(self, name: str) -> "Handle":
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        resource, path = self.__target
        return Handle(resource, (*path, name))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{name_of(self)} lives in the workers, so it cannot be called here: "
            "submit it, as in q.submit(model.method, argument)"
        )

    def __bool__(self) -> bool:
        if self.__target[1]:
            raise TypeError(f"{name_of(self)} lives in the workers, so only a task can test it")
        return True

    def __reduce__(self) -> NoReturn:
        raise TypeError("a resource's handle can only be passed to tasks of the queue that made it")

    def __repr__(self) -> str:
        return f"<callq resource {name_of(self)}>"


def _target(handle: Any) -> tuple[Resource, tuple[str, ...]]:
    target: tuple[Resource, tuple[str, ...]] = handle._Handle__target
    return target


def target_of(handle: Handle, owner: object) -> tuple[Resource, tuple[str, ...]]:
    if _target(handle)[0].owner is not owner:
        raise ValueError("this resource belongs to another queue")
    return _target(handle)


def key_of(handle: Handle) -> Hashable:
    """Identifies a handle's target. Unlike its name, this differs for two resources of a class."""
    resource, path = _target(handle)
    return resource.key, path


def keys_among(kept: Sequence[Any]) -> list[Hashable]:
    """The resources that a packed call uses."""
    return [each.key for each in kept if type(each) is Resource]


def name_of(handle: Handle) -> str:
    resource, path = _target(handle)
    return ".".join((resource.name, *path))


# In a worker.


class Built(NamedTuple):
    version: int
    value: Any
    error: BaseException | None = None
    previous: "Built | None" = None  # kept during a swap, which may be undone


built: ContextVar[dict[Hashable, Built]] = ContextVar("built")


def find_resource(key: Hashable, path: tuple[str, ...]) -> Any:
    if (found := built.get().get(key)) is None:
        raise ResourceError("the resource was never built in this worker")
    if found.error is not None:
        message = f"the resource could not be built: {describe(found.error)}"
        raise ResourceError(message) from found.error
    handles.note([("resource", key)])
    return reduce(getattr, path, found.value)
