"""Memory for large data."""

import io
import mmap
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, TypeAlias

from callq.backend import Frame

_HUGE_PAGE = 1 << 21
_ALIGNMENT = 64

# Where another process finds shared memory: a path, and each frame's offset and size.
Place: TypeAlias = tuple[str, list[tuple[int, int]]]


def allocate(size: int) -> memoryview:
    """Writable memory. Faulting in huge pages is several times faster than small ones."""
    if size < _HUGE_PAGE or sys.platform != "linux":
        return memoryview(bytearray(size))
    # The kernel aligns a mapping for huge pages only if its length is a multiple of one.
    mapping = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel built without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)[:size]


def snapshot(frame: Frame) -> memoryview:
    """A writable copy, made in slices so that other threads get the GIL meanwhile."""
    if len(source := memoryview(frame)) < _HUGE_PAGE:
        return memoryview(bytearray(source))
    copy = allocate(len(source))
    for start in range(0, len(source), _HUGE_PAGE):
        copy[start : start + _HUGE_PAGE] = source[start : start + _HUGE_PAGE]
    return copy


class Concatenation(io.RawIOBase):
    """Reads several frames as one file, without joining them first."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        self._unread = deque(memoryview(frame) for frame in frames)

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._unread:
            return 0
        frame = self._unread.popleft()
        size = min(len(target), len(frame), _HUGE_PAGE)
        target[:size] = frame[:size]
        if size < len(frame):
            self._unread.appendleft(frame[size:])
        return size


class SharedMemory:
    """Frames in a file of memory, which workers on this machine map instead of copying.

    It is a memfd, which leaves no name behind and is not limited by the size of /dev/shm. Workers
    open it through this process's entry in /proc. Linux only.
    """

    _open: ClassVar["weakref.WeakSet[SharedMemory]"] = weakref.WeakSet()

    def __init__(self, frames: Sequence[Frame]) -> None:
        self.descriptor = new_memfd("callq-shared")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._open.add(self)
        self._spans = []
        with open(self.descriptor, "wb", closefd=False) as file:
            for frame in frames:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._spans.append((file.tell(), len(frame)))
                file.write(frame)

    @classmethod
    def has_room(cls) -> bool:
        """Whether to make another. Each uses up a descriptor here and in every worker."""
        return sys.platform == "linux" and len(cls._open) < os.sysconf("SC_OPEN_MAX") // 4

    def place(self) -> Place | None:
        """Where workers find it. None after dropping root, which hides this process in /proc."""
        path, get_dumpable = f"/proc/{os.getpid()}/fd/{self.descriptor}", 3
        is_open = _libc().prctl(get_dumpable, 0, 0, 0, 0) == 1 and os.path.exists(path)
        return (path, self._spans) if is_open else None

    def frames(self) -> list[Frame]:
        return _map(self.descriptor, self._spans)


def map_frames(path: str, spans: list[tuple[int, int]]) -> list[Frame]:
    with open(path, "rb") as file:
        return _map(file.fileno(), spans)


def _map(descriptor: int, spans: list[tuple[int, int]]) -> list[Frame]:
    # Copy-on-write, so that C code that ignores the read-only flag harms no other worker.
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    return [memory[start : start + size] for start, size in spans]


@cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def new_memfd(name: str) -> int:
    import ctypes  # because conda's builds of Python lack `os.memfd_create`

    close_on_exec = 1
    descriptor: int = _libc().memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
