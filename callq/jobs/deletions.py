"""Deleting the outcomes that a program has collected.

A thread does it, in batches, so that neither an event loop nor a program that has its result waits
out a store that is away. Whoever needs a deletion to be over waits for it, but only while the store
is answering. An outcome that could not be deleted expires by itself.
"""

import atexit
import threading
import time
from contextlib import suppress

from callq.jobs.client import StoreClient
from callq.jobs.errors import StoreError
from callq.jobs.operations import Forget
from callq.jobs.rules import BATCH_ITEMS

_PATIENCE = 1


class Deleter:
    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._changed = threading.Condition()
        self._left: list[tuple[str, int]] = []  # each one's id and stamp, oldest first
        self._deleted = 0
        self._last_step = 0.0

    def delete(self, job_id: str, stamp: int) -> None:
        """This works on a closed client too, since a future's result can be taken after that."""
        if self._client.is_inherited:
            return
        with self._changed:
            if not self._left:
                try:
                    threading.Thread(target=self._run, name="callq-deletions", daemon=True).start()
                except RuntimeError:  # Python is exiting. The caller must still get its result.
                    return
                self._last_step = time.monotonic()
                _busy.add(self)
            self._left.append((job_id, stamp))

    def wait(self) -> None:
        """Wait for the deletions that were asked for so far."""
        if self._client.is_inherited:
            return
        with self._changed:
            wanted = self._deleted + len(self._left)
            while self._deleted < wanted:
                if not self._changed.wait(self._last_step + _PATIENCE - time.monotonic()):
                    return

    def _run(self) -> None:
        while True:
            with self._changed:
                ids, stamps = zip(*self._left[:BATCH_ITEMS], strict=True)
            with suppress(StoreError):
                self._client.store.run(Forget(self._client.queue, list(ids), list(stamps)))
            with self._changed:
                del self._left[: len(ids)]
                self._deleted, self._last_step = self._deleted + len(ids), time.monotonic()
                self._changed.notify_all()
                if not self._left:
                    _busy.discard(self)
                    return


_busy: set[Deleter] = set()


@atexit.register
def finish_deleting() -> None:
    """Wait for every deleter, so that what this process has collected is no longer there."""
    for deleter in list(_busy):
        deleter.wait()
