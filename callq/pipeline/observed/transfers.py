"""Finishing a write that an ignored signal has cut short. This runs in the tracer.

Linux drops an ignored signal, such as the SIGCHLD of any child's end, unless its thread is traced.
Then the signal wakes the thread, and a call that was blocked halfway through its data returns less
than it was asked for. An untraced program never sees that, so it may not check.

The thread stops for the signal before the call returns. The tracer then has it make the call again
for the rest, one piece at a time, and at last puts back its registers with the total as the result.

On Arm64 a call's result overwrites its descriptor, so there the filter also stops these calls as
they begin, for the tracer to note that.
"""

import os
import signal
import struct
from contextlib import suppress
from dataclasses import dataclass

from callq.pipeline.observed import kernel
from callq.pipeline.observed.registers import Registers

_IGNORED_BY_DEFAULT = {signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH}
_RAISED_BY_WRITES = {signal.SIGPIPE, signal.SIGXFSZ}  # These mean that no more can be written.
_PEEK = 0x02
_STREAMS = b"TCP\0", b"TCPv6\0", b"UNIX-STREAM\0"


@dataclass
class _Rest:
    """What is left of one call."""

    registers: Registers  # As the call was about to return.
    name: str  # Of the call that moves one piece.
    descriptor: int
    flags: int
    pieces: list[tuple[int, int]]  # The address and size of each buffer of the whole call.
    done: int
    asked: int = 0  # The size of the piece in hand.
    has_entered: bool = False

    def next_piece(self) -> tuple[int, int] | None:
        skipped = self.done
        for address, size in self.pieces:
            if skipped < size:
                return address + skipped, size - skipped
            skipped -= size
        return None


class Transfers:
    def __init__(self) -> None:
        self._rests: dict[int, _Rest] = {}  # By thread.
        self._begun: dict[int, kernel.Syscall] = {}  # By thread: its last transfer, on Arm64.

    def is_finishing(self, thread: int) -> bool:
        """If so, it must stop as it enters a call and as it leaves one."""
        return thread in self._rests

    def forget(self, thread: int) -> None:
        """It has ended, or become another program."""
        self._rests.pop(thread, None)
        self._begun.pop(thread, None)

    def on_begin(self, call: kernel.Syscall) -> None:
        if call.thread not in self._rests:
            self._begun[call.thread] = call

    def on_signal(self, thread: int, number: int) -> None:
        """The thread is about to be given this signal."""
        self.give_up(thread)
        with suppress(OSError, struct.error):  # Its memory is hidden, or it has been killed.
            rest = None if number in _RAISED_BY_WRITES else self._rest_of(thread)
            if rest is None:
                return
            if not _is_ignored(thread, number):  # The program is to see that it was cut short.
                self._begun.pop(thread, None)
            elif rest.name != "recvfrom" or _is_a_stream(thread, rest.descriptor):
                self._rests[thread] = rest
                self._ask_for_more(thread, rest)

    def on_call(self, thread: int) -> None:
        """The thread is entering the call for a piece, or leaving it."""
        rest = self._rests[thread]
        rest.has_entered = not rest.has_entered
        if not rest.has_entered:
            count = Registers.of(thread).result
            rest.done += max(count, 0)
            if count == rest.asked:
                self._ask_for_more(thread, rest)
            else:  # If another ignored signal is why, the thread stops for that one next.
                self.give_up(thread)

    def give_up(self, thread: int) -> None:
        """Let the call return with what has been moved so far."""
        if (rest := self._rests.pop(thread, None)) is not None:
            rest.registers.returning(rest.done).give_to(thread)

    def _rest_of(self, thread: int) -> _Rest | None:
        """If the thread is returning from a call that has moved only a part of its data."""
        registers = Registers.of(thread)
        name, (descriptor, *others) = registers.last_call(thread), registers.arguments
        if kernel.IS_ARM:
            begun = self._begun.get(thread)
            if begun is None or (begun.name, begun.arguments[1:]) != (name, others):
                return None
            descriptor = begun.arguments[0]
        address, size, flags, *_ = others
        if name is None or registers.result <= 0:
            return None
        match name:
            case "write" | "sendto":
                pieces = [(address, size)]
            case "recvfrom" if flags & (kernel.WAIT_FOR_ALL | _PEEK) == kernel.WAIT_FOR_ALL:
                pieces = [(address, size)]
            case "writev":
                name, pieces = "write", _vector(thread, address, size)
            case "sendmsg":
                vector = struct.unpack("16xPN", kernel.read_memory(thread, address, 32))
                name, pieces, flags = "sendto", _vector(thread, *vector), size
            case _:
                return None
        rest = _Rest(registers, name, descriptor % 2**32, flags, pieces, registers.result)
        return rest if rest.next_piece() else None

    def _ask_for_more(self, thread: int, rest: _Rest) -> None:
        if (piece := rest.next_piece()) is None:
            self.give_up(thread)
        else:
            rest.asked = piece[1]
            arguments = rest.descriptor, *piece, rest.flags, 0, 0
            rest.registers.calling(rest.name, arguments).give_to(thread)


def _vector(thread: int, address: int, count: int) -> list[tuple[int, int]]:
    data = kernel.read_memory(thread, address, 16 * min(count, 1024))
    return list(struct.iter_unpack("PN", data))


def _is_ignored(thread: int, number: int) -> bool:
    ignored, caught = (kernel.status(thread, field, 16) for field in (b"SigIgn", b"SigCgt"))
    bit = 1 << number - 1
    return bool(ignored & bit) or (number in _IGNORED_BY_DEFAULT and not caught & bit)


def _is_a_stream(thread: int, descriptor: int) -> bool:
    """A datagram may be shorter than its buffer."""
    return os.getxattr(f"/proc/{thread}/fd/{descriptor}", "system.sockprotoname") in _STREAMS
