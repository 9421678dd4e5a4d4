"""Objects that are sent to each worker once, and on one machine are held in memory once."""

from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

from callq.backend import Frame
from callq.shipping import handles
from callq.shipping.objects.pickling import Body, load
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

    def read_frames(self) -> Sequence[Frame]:
        return self.frames.frames() if isinstance(self.frames, SharedMemory) else self.frames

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
    """A shared object in a worker, which is unpickled when a task first uses it."""

    def __init__(self, body: Body, place: Place | None, frames: Sequence[Frame]) -> None:
        self._body, self._place, self._frames = body, place, frames
        self._opened: tuple[Any, set[Hashable]] | None = None

    def __call__(self) -> Any:
        if self._opened is None:
            if self._place:
                self._frames, self._place = map_frames(*self._place), None
            with handles.noting() as resolved:
                value = load(self._body, [memoryview(frame).toreadonly() for frame in self._frames])
            self._opened = value, resolved
            if not resolved:
                self._body, self._frames = b"", ()
        handles.note(self._opened[1])
        return self._opened[0]

    def unbind(self, handle: Hashable) -> None:
        if self._opened is not None and handle in self._opened[1]:
            self._opened = None
