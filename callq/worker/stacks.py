"""Showing the pool where a worker is. `pool/stacks.py` says how the two ways fit together."""

import faulthandler
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from traceback import walk_stack
from types import FrameType
from typing import TYPE_CHECKING, Any

from callq.wire.buffers import new_memfd
from callq.wire.messages import STACK_SIGNAL

if TYPE_CHECKING:
    from callq.wire.notices import Stack


def of_threads() -> "Stack":
    """The stack of each thread, and of each coroutine that waits in a thread's event loop."""
    tops, stack = sys._current_frames(), dict[str, Any]()
    for thread in threading.enumerate():
        if thread.ident in tops and not thread.name.startswith("callq-"):
            frames = [frame for frame, _ in walk_stack(tops[thread.ident])][::-1]
            stack[thread.name] = [*map(_place, frames)]
            with suppress(Exception):  # the loop goes on meanwhile, and may still be importing
                stack |= _of_coroutines(frames)
    return stack


def _place(frame: FrameType) -> tuple[str, int, str]:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def _of_coroutines(frames: list[FrameType]) -> "Stack":
    if (asyncio := sys.modules.get("asyncio")) is None:
        return {}
    running = asyncio.BaseEventLoop.run_forever.__code__
    loops = [frame.f_locals["self"] for frame in frames if frame.f_code is running]
    tasks = [task for loop in loops for task in asyncio.all_tasks(loop)]
    places = {task.get_name(): [*map(_place, _awaiting(task.get_coro()))] for task in tasks}
    libraries = os.path.dirname(__file__), *asyncio.__path__
    return {
        f"asyncio's {name}": own
        for name, own in sorted(places.items())
        if any(not file.startswith(libraries) for file, _, _ in own)
    }


def _awaiting(awaited: Any) -> Iterator[FrameType]:
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        yield frame
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)


def open_dump_file() -> int | None:
    """Returns the descriptor that `STACK_SIGNAL` now writes to, where the pool can read one."""
    if sys.platform == "linux":
        with suppress(OSError, RuntimeError):
            # One thread only: reading the frames of others that are running could crash.
            faulthandler.register(
                STACK_SIGNAL, descriptor := new_memfd("stacks"), all_threads=False
            )
            return descriptor
    return None
