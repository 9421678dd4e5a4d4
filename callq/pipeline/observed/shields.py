"""Keeping an ignored signal from cutting a system call short. This runs in the tracer.

Linux drops an ignored signal, such as the SIGCHLD of any child's end, unless its thread is traced.
Then the signal wakes the thread. Most calls just start again. But one that was halfway through its
data returns less than it was asked for, and a few waits fail with EINTR. An untraced program never
sees that, so it may not check.

So the filter stops such calls too. During one, its thread blocks the signals that it ignores.
"""

import os
import signal
import stat
from contextlib import suppress

from callq.pipeline.observed import kernel

_IGNORED_BY_DEFAULT = sum(
    1 << number - 1 for number in (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
)
_PIPE_BUF = 4096  # A pipe takes a write of this size whole.
_READS = "read", "pread64", "readv", "preadv", "preadv2"
_WRITES = "write", "writev", "pwritev2", "sendfile"


class Shields:
    def __init__(self) -> None:
        # By thread that is in such a call: its own signal mask, to restore as the call ends.
        self.masks: dict[int, int] = {}

    def begin(self, call: kernel.Syscall) -> None:
        if _needs_shield(call):
            fields = b"SigBlk", b"SigIgn", b"SigCgt"
            blocked, ignored, caught = kernel.status(call.thread, *fields, base=16)
            kernel.set_signal_mask(call.thread, blocked | ignored | (_IGNORED_BY_DEFAULT & ~caught))
            self.masks[call.thread] = blocked

    def end(self, thread: int) -> None:
        kernel.set_signal_mask(thread, self.masks.pop(thread))


def _needs_shield(call: kernel.Syscall) -> bool:
    if call.name in ("epoll_pwait", "epoll_pwait2"):
        return not call.arguments[4]  # Otherwise the call sets a mask of its own, and restores it.
    if call.name in _READS or call.name in _WRITES:
        with suppress(OSError):  # A bad descriptor, or a process that hides its own.
            mode = os.stat(f"/proc/{call.thread}/fd/{call.arguments[0] % 2**32}").st_mode
            if call.name in _READS:  # A pipe or a socket gives what it has in any case.
                return stat.S_ISCHR(mode)
            if stat.S_ISFIFO(mode):
                return call.name != "write" or call.arguments[2] > _PIPE_BUF
            return stat.S_ISSOCK(mode) or stat.S_ISCHR(mode)
    return True
