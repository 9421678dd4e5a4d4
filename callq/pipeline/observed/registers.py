"""A stopped thread's registers, as far as they describe a system call, on x86-64 and Arm64."""

import struct
from typing import NamedTuple, Self

from callq.pipeline.observed import kernel


class _Layout(NamedTuple):
    """Where a machine's general registers keep each part of a call."""

    length: int
    arguments: tuple[int, ...]
    result: int
    number: int  # Of the call to make.
    last_number: int  # Of the call that was made.
    counter: int
    instruction: bytes  # That makes a call.


_ARM = _Layout(34, (0, 1, 2, 3, 4, 5), 0, 8, 8, 32, b"\x01\0\0\xd4")
_X86 = _Layout(27, (14, 13, 12, 7, 9, 8), 10, 10, 15, 16, b"\x0f\x05")
_LAYOUT = _ARM if kernel.IS_ARM else _X86


class Registers(tuple[int, ...]):
    """Those of a stopped thread."""

    @classmethod
    def of(cls, thread: int) -> Self:
        """Raises `struct.error` for a program of another architecture."""
        data = kernel.registers(thread, bytes(8 * _LAYOUT.length), write=False)
        return cls(struct.unpack(f"={_LAYOUT.length}Q", data))

    def give_to(self, thread: int) -> None:
        kernel.registers(thread, struct.pack(f"={len(self)}Q", *self), write=True)

    @property
    def arguments(self) -> list[int]:
        """On Arm64, a call's result has taken the place of the first."""
        return [self[at] for at in _LAYOUT.arguments]

    @property
    def result(self) -> int:
        """An error's number is negative."""
        return (self[_LAYOUT.result] + 2**63) % 2**64 - 2**63

    def last_call(self, thread: int) -> str | None:
        """The transfer from which the thread is returning, if any."""
        size = len(_LAYOUT.instruction)
        for name, number in kernel.TRANSFERS.items():
            if number == self[_LAYOUT.last_number]:
                before = kernel.read_memory(thread, self[_LAYOUT.counter] - size, size)
                return name if before == _LAYOUT.instruction else None
        return None

    def returning(self, result: int) -> Self:
        return self._changed({_LAYOUT.result: result})

    def calling(self, name: str, arguments: tuple[int, ...]) -> Self:
        """With which the thread steps back, and makes this call in the place of its last."""
        changes = dict(zip(_LAYOUT.arguments, arguments, strict=True))
        changes[_LAYOUT.number] = kernel.TRANSFERS[name]
        changes[_LAYOUT.counter] = self[_LAYOUT.counter] - len(_LAYOUT.instruction)
        return self._changed(changes)

    def _changed(self, changes: dict[int, int]) -> Self:
        return type(self)(changes.get(at, value) for at, value in enumerate(self))
