"""Showing the pool where a worker is. `pool/stacks.py` says how the two ways fit together."""

import faulthandler
import sys
import threading
from contextlib import suppress
from traceback import walk_stack
from typing import TYPE_CHECKING

from callq.wire.buffers import new_memfd
from callq.wire.messages import STACK_SIGNAL

if TYPE_CHECKING:
    from callq.wire.notices import Stack


def of_threads() -> "Stack":
    frames = sys._current_frames()
    return {
        thread.name: [
            (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
            for frame, line in walk_stack(frames[thread.ident])
        ][::-1]
        for thread in threading.enumerate()
        if thread.ident in frames and not thread.name.startswith("callq-")
    }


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
