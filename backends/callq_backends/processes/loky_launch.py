"""Having loky start a worker, and the pipes that lead to it, on POSIX and on Windows.

The worker's ends are plain and blocking. The pool's reading ends never block, and orders go over a
socket except on Windows. Under gevent or eventlet, whose threads take turns, a wait on either then
lets the others run.
"""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from io import FileIO
from typing import Any

from loky.backend import get_context

from callq import _compat, children
from callq.backend import Frame, Launch
from callq.errors import Unsupported
from callq_backends.processes import loky_worker, system
from callq_backends.processes.loky_worker import Readable

_PIPE_BYTES = 1 << 16


class LokyProcess:
    def __init__(self, launch: Launch, handed_down: list[int]) -> None:
        self.output: dict[Readable, int] = {}
        with children.no_forks, ExitStack() as ours, ExitStack() as theirs:
            orders, self.write_some, self.stop_writing = _pipe_to_worker(ours)
            signals, self.signals = children.pipe()
            self.replies, replies = _pipe_from_worker(ours)
            ours.enter_context(children.private(self.signals))
            ends = [theirs.enter_context(end) for end in (orders, signals, replies)]
            for stream in (1, 2) if launch.capture else ():
                reading, writing = _pipe_from_worker(ours)
                self.output[reading] = stream
                ends.append(theirs.enter_context(writing))
            self._process = get_context("loky").Process(
                target=loky_worker.main,
                args=[_compat.Inherited(end.fileno()) for end in ends],
                kwargs={"handed_down": [*map(_compat.Inherited, handed_down)]},
                env={"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1", **launch.env},
            )
            with (
                _compat.loky_in_any_folder(),
                _compat.loky_with_command(python := children.python()),
                _compat.trackers_with_python(python),
            ):
                self._process.start()
            if system.has_green_threads():
                _compat.disown_trackers()
            self.pid: int = self._process.pid
            try:
                self._tether = children.Tether(self.pid)
                ours.callback(self._tether.close)
                # Readable once the worker has exited, even while its children hold its pipes.
                self.exited: Any = self._process.sentinel
                if sys.platform != "win32":
                    notice = system.exit_notice(self.pid, lambda: not self._process.is_alive())
                    self.exited = ours.enter_context(notice)
            except BaseException:
                children.kill_group(self.pid)
                self._process.join()
                raise
            self.close = ours.pop_all().close

    def end(self) -> int | None:
        """Kill what is left of the worker, and return its exit code."""
        children.kill_group(self.pid)
        self._tether.close()
        self._process.join()
        return self._process.exitcode  # type: ignore[no-any-return]


def refuse_if_unusable() -> None:
    children.python()  # raises if there is none to start
    if sys.platform == "win32" and system.has_green_threads():
        raise Unsupported(
            "on Windows, the threads of gevent and eventlet cannot wait for a worker's pipes; "
            'leave threading unpatched, or use backend="thread"'
        )


def _pipe_to_worker(ours: ExitStack) -> tuple[FileIO, Callable[[Frame], int], Callable[[], None]]:
    """The worker's end, a function that writes, and one that makes a waiting write fail."""
    if sys.platform == "win32":  # only the worker holds its end, so its death fails a write
        reading, writing = children.pipe()
        return reading, ours.enter_context(writing).write, lambda: None
    near, far = socket.socketpair()
    ours.enter_context(children.private(near)).settimeout(None)

    def stop_writing() -> None:
        with suppress(OSError):
            near.shutdown(socket.SHUT_RDWR)

    return FileIO(far.detach()), near.send, stop_writing


def _pipe_from_worker(ours: ExitStack) -> tuple[Readable, FileIO]:
    if sys.platform == "win32":
        from callq import _win32

        reading, writing = _win32.pipe(_PIPE_BYTES)
    else:
        reading, writing = children.pipe()
        os.set_blocking(reading.fileno(), False)
    return ours.enter_context(closing(reading)), writing
