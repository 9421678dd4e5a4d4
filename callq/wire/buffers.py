"""Memory for large data."""

import io
import mmap
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from callq.backend import Frame

_HUGE_PAGE = 1 << 21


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
    source = memoryview(frame)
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
