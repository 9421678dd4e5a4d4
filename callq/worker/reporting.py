"""What a worker tells the queue while a task runs: progress and warnings."""

import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from types import FrameType
from typing import Any

from callq import shipping
from callq.backend import Channel, Frame
from callq.errors import SerializationError
from callq.wire.messages import LOG, PROGRESS, WARNING, encode
from callq.worker.control import Control, uninterruptible

_PROGRESS_INTERVAL = 0.05
_MOST_REPEATS = 100  # how often one task may send the same warning
_NOTHING = object()


class Reporter:
    """Sends one task's reports. A worker's reporters share one lock, as any thread may send."""

    def __init__(self, channel: Channel, control: Control, lock: Any) -> None:
        self.channel, self.wait_while_paused = channel, control.wait_while_paused
        self._control = control
        self.number = 0  # the number of the order that it reports on
        self.lock = lock
        self.muted = False  # in the child of a fork, which must leave the channel to its parent
        self.used = False  # whether `flush` has anything to do
        self._progress: Any = _NOTHING
        self._quiet_until = 0.0
        self._timer: threading.Timer | None = None
        self._warnings: Counter[tuple[Any, ...]] = Counter()

    @uninterruptible
    def report(self, kind: int, content: Any, frames: Sequence[Frame] = ()) -> None:
        head = encode((kind, content))
        with self.lock:
            self.channel.send((self.number, head, frames), False)
            if kind in (LOG, WARNING):
                self._control.reported += len(head)

    def progress(self, value: Any) -> None:
        if self.muted:
            return
        self._progress = value
        if self._timer is None:
            self._offer_progress()

    @uninterruptible
    def _offer_progress(self) -> None:
        with self.lock:
            self.used = True
            wait = self._quiet_until - time.monotonic()
            if wait <= 0 or sys.platform == "emscripten":
                self._send_progress()
            elif self._timer is None:
                # The last value of a burst must arrive even if the task then works for an hour.
                self._timer = threading.Timer(wait, self._send_late_progress)
                self._timer.name, self._timer.daemon = "callq-progress", True
                self._timer.start()

    def _send_late_progress(self) -> None:
        with self.lock:
            self._timer = None
            try:
                self._send_progress()
            except SerializationError:
                logging.getLogger("callq").exception("a progress value was dropped")

    def _send_progress(self) -> None:
        value, self._progress = self._progress, _NOTHING
        if value is not _NOTHING:
            self._quiet_until = time.monotonic() + _PROGRESS_INTERVAL
            self.report(PROGRESS, *shipping.replies.encode_result(value, "the progress value"))

    def flush(self) -> None:
        """Send the last progress value and reset, since the task has ended."""
        with self.lock:
            if self._timer is not None:
                self._timer.cancel()
            self._send_late_progress()
            self._quiet_until = 0.0
            self._warnings.clear()
            self.used = False

    def show_warning(
        self, message: Warning | str, category: type[Warning], file: str, line: int, *_: Any
    ) -> None:
        """Stands in for `warnings.showwarning`, so that the caller's filters decide."""
        key = str(message), category, file, line
        self.used = True
        self._warnings[key] += 1
        if self._warnings[key] <= _MOST_REPEATS:
            self.wait_while_paused()
            plain = UserWarning(f"{category.__name__}: {message}")
            self.report(
                WARNING,
                (
                    shipping.replies.pickled(message),
                    shipping.replies.pickled(plain),
                    file,
                    line,
                    _module(file),
                ),
            )


def _module(file: str) -> str | None:
    """The module that a warning is blamed on, which filters match against."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != file:
        frame = frame.f_back
    return None if frame is None else str(frame.f_globals.get("__name__"))
