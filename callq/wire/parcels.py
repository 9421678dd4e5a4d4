"""Objects that are sent to each worker once, and on one machine are held in memory once."""

import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from callq.backend import Frame
from callq.wire.buffers import snapshot
from callq.wire.pickling import Body, load

T = TypeVar("T")

_WORTH_MAPPING = 1 << 20
_ALIGNMENT = 64
_keys = itertools.count(1)


class Parcel:
    """A shared object's pickle. It lives while a handle, a task or a set-up refers to it."""

    def __init__(self, body: Body, frames: list[Frame], needs: list[Any], mapped: bool) -> None:
        self.key = next(_keys)
        self.version = "parcel", self.key
        self._needs = needs
        self.frames: list[Frame] = []
        place = None
        if mapped and sys.platform == "linux" and sum(map(len, frames)) >= _WORTH_MAPPING:
            place = self._store(frames)
        else:
            self.frames = [frame if type(frame) is bytes else snapshot(frame) for frame in frames]
        self.description = self.key, body, place

    def _store(self, frames: list[Frame]) -> tuple[str, list[tuple[int, int]]]:
        # A memfd has no name to leave behind, and the size of /dev/shm does not limit it.
        descriptor = _new_memfd()
        weakref.finalize(self, os.close, descriptor).atexit = False
        spans = []
        with open(descriptor, "wb", closefd=False) as file:
            for frame in frames:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                spans.append((file.tell(), len(frame)))
                file.write(frame)
        return f"/proc/{os.getpid()}/fd/{descriptor}", spans

    @property
    def kept(self) -> "Parcel":
        return self

    def refresh(self) -> list[Any]:
        return self._needs


def _new_memfd() -> int:
    import ctypes  # because conda's builds of Python lack `os.memfd_create`

    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"callq-shared", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Shared(Generic[T]):
    """The handle that `TaskQueue.share` returns. A task receives the object in its place."""

    def __init__(self, owner: object, parcel: Parcel) -> None:
        self._owner, self._parcel = owner, parcel
        self.key = parcel.key

    def parcel(self, owner: object) -> Parcel:
        if owner is not self._owner:
            raise ValueError("this object was shared on another queue")
        return self._parcel

    def __reduce__(self) -> Any:
        raise TypeError("a shared handle can only be passed to tasks of the queue that made it")

    def __repr__(self) -> str:
        return f"<callq.Shared {self.key}>"


class Delivery:
    """A parcel in a worker. It is opened by the first task that uses it, which keeps it valid."""

    value: Any

    def __init__(self, body: Body, place: Any, frames: Sequence[Frame]) -> None:
        self._open: Callable[[], Any] | None = lambda: load(
            body, [memoryview(frame).toreadonly() for frame in (_map(*place) if place else frames)]
        )

    def __call__(self) -> Any:
        if self._open is not None:
            self.value = self._open()
            self._open = None
        return self.value


def _map(path: str, spans: list[tuple[int, int]]) -> list[Frame]:
    with open(path, "rb") as file:
        # Copy-on-write, so that C code that ignores the read-only flag harms no other worker.
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return [memory[start : start + size] for start, size in spans]
