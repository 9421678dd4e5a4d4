"""Objects that are sent to each worker once, and on one machine are held in memory once."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from callq.backend import Frame
from callq.shipping.pickling import Body, load
from callq.wire.buffers import Place, SharedMemory, map_frames, snapshot

T = TypeVar("T")

_WORTH_MAPPING = 1 << 20


class SharedObject:
    """A shared object's pickle. It lives while a handle, a task or a set-up refers to it."""

    def __init__(
        self, id: int, body: Body, frames: list[Frame], needs: list[Any], mapped: bool
    ) -> None:
        self.id, self.body, self._needs = id, body, needs
        self.version = "shared", id
        self.frames: Sequence[Frame] | SharedMemory
        if mapped and sum(map(len, frames)) >= _WORTH_MAPPING and SharedMemory.has_room():
            self.frames = SharedMemory(frames)
        else:
            self.frames = [frame if type(frame) is bytes else snapshot(frame) for frame in frames]

    @property
    def kept(self) -> "SharedObject":
        return self

    def refresh(self) -> list[Any]:
        return self._needs


class Shared(Generic[T]):
    """The handle that `TaskQueue.share` returns. A task receives the object in its place.

    It works as an argument, inside other arguments, and as a global.
    """

    def __init__(self, owner: object, shared: SharedObject) -> None:
        self._owner, self._shared = owner, shared

    def _object_for(self, owner: object) -> SharedObject:
        if owner is not self._owner:
            raise ValueError("this object was shared on another queue")
        return self._shared

    def __reduce__(self) -> Any:
        raise TypeError("a shared handle can only be passed to tasks of the queue that made it")

    def __repr__(self) -> str:
        return f"<callq.Shared at {id(self):#x}>"


class SharedCopy:
    """A shared object in a worker. The first task that uses it opens it, and keeps it valid."""

    value: Any

    def __init__(self, body: Body, place: Place | None, frames: Sequence[Frame]) -> None:
        def open_it() -> Any:
            found = map_frames(*place) if place else frames
            return load(body, [memoryview(frame).toreadonly() for frame in found])

        self._open: Callable[[], Any] | None = open_it

    def __call__(self) -> Any:
        if self._open is not None:
            self.value = self._open()
            self._open = None
        return self.value
