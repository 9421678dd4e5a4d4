"""Gets a worker's stack, for `TaskQueue.stack` and before an unresponsive worker is killed.

A thread in the worker answers a signal with the stack of every thread. It cannot while native code
holds the GIL. So a local worker that stays silent is sent an OS signal, whose handler is C code
that writes the main thread's stack to a file, and that file is read through /proc.
"""

import os
import re
from contextlib import suppress

from callq.backend import Backend
from callq.pool.handle import WorkerHandle
from callq.wire.messages import SHOW_STACK, SIGNAL, STACK_SIGNAL
from callq.wire.notices import Stack
from callq.wire.requests import GetStack

STEP_SECONDS = 0.02
_SILENT_SECONDS = 0.1
# Nothing marks a dump's end but the outermost frame, or an ellipsis in a very deep stack.
_ENDS = b"in <module>\n", b"in _run_module_as_main\n", b"in _bootstrap\n", b"...\n"
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


class StackQuery:
    """One worker's stack, from the request until it is known or `deadline` has passed."""

    def __init__(self, worker: WorkerHandle, backend: Backend, deadline: float) -> None:
        self.requests: list[GetStack] = []
        self.kills = False  # the worker is to be killed afterwards
        self.deadline, self._worker, self._backend = deadline, worker, backend
        self._asked: float | None = None
        self._start: int | None = None  # where the dump begins in the worker's file
        self._text = b""
        worker.stack = None

    def advance(self, now: float) -> bool:
        """Returns whether the query is over. The worker's `stack` is then the answer."""
        worker = self._worker
        if self._asked is None and worker.is_traceable:
            self._asked = now
            self._backend.signal(worker.identity, SIGNAL.pack(SHOW_STACK, 0, 0))
        is_silent = self._asked is not None and now - self._asked >= _SILENT_SECONDS
        if is_silent and worker.stack is None and worker.stack_file and self._backend.local:
            assert worker.pid is not None
            with suppress(OSError):
                self._follow_dump(worker.pid, worker.stack_file)
        return worker.stack is not None or now >= self.deadline

    def _follow_dump(self, pid: int, descriptor: int) -> None:
        path = f"/proc/{pid}/fd/{descriptor}"
        if self._start is None:
            self._start = os.stat(path).st_size
            os.kill(pid, STACK_SIGNAL)
            return
        with open(path, "rb") as file:
            before, self._text = self._text, file.read()[self._start :]
        if self._text == before and before.endswith(_ENDS):
            self._worker.stack = _parse(before.decode("unicode_escape"))


def _parse(dump: str) -> Stack:
    frames = [(file, int(line), function) for file, line, function in _FRAME.findall(dump)]
    return {"MainThread": frames[::-1]}
