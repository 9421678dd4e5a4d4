"""Keeping an ignored signal from cutting a write short. This runs in the tracer.

Linux drops an ignored signal, such as the SIGCHLD of any child's end, unless its thread is traced.
Then the signal wakes the thread, and a call that was blocked halfway through its data returns less
than it was asked for. An untraced program never sees that, so it may not check.

So the filter stops such calls too. While one moves data through anything but a file, its thread
blocks the signals that it ignores.
"""

import os
import signal
import stat
from contextlib import suppress

from callq.pipeline.observed import kernel

_IGNORED_BY_DEFAULT = sum(
    1 << number - 1 for number in (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
)


class Transfers:
    def __init__(self) -> None:
        # By thread that is in such a call: its own signal mask, to restore as the call ends.
        self.masks: dict[int, int] = {}

    def begin(self, call: kernel.Syscall) -> None:
        thread, descriptor = call.thread, call.arguments[0] % 2**32
        with suppress(OSError):  # A bad descriptor, or a process that hides its own.
            if stat.S_ISREG(os.stat(f"/proc/{thread}/fd/{descriptor}").st_mode):
                return
        blocked, ignored, caught = kernel.status(thread, b"SigBlk", b"SigIgn", b"SigCgt", base=16)
        kernel.set_signal_mask(thread, blocked | ignored | (_IGNORED_BY_DEFAULT & ~caught))
        self.masks[thread] = blocked

    def end(self, thread: int) -> None:
        kernel.set_signal_mask(thread, self.masks.pop(thread))
