"""One task's progress values on their way to its future, in order, and in no other task's way."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from callq.backend import Frame
from callq.queue.future import Future
from callq.queue.lanes import run_quietly
from callq.wire.replies import unseal

# A slow callback misses older values, so that it does not fall ever further behind the task.
_MOST_BEHIND = 3


class Progress:
    def __init__(self, future: Future[Any]) -> None:
        self._future = future
        self.unseen: deque[tuple[Any, Sequence[Frame]]] = deque(maxlen=_MOST_BEHIND)
        self._turn = threading.RLock()

    def show(self, wait: bool = False) -> None:
        """If another thread is showing values, it shows these too; `wait` is to wait for that."""
        while (wait or self.unseen) and self._turn.acquire(wait):
            wait = False
            try:
                while self.unseen:
                    run_quietly(self._show, self.unseen.popleft())
            finally:
                self._turn.release()

    def _show(self, sealed: Any, frames: Sequence[Frame]) -> None:
        self._future._show_progress(unseal(sealed, frames, "the progress value"))
