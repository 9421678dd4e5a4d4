"""Deleting the outcomes that a program has collected.

A thread deletes them in batches, so that neither an event loop nor a program that has its result
waits for an unreachable store. A caller may wait for the deletions, but only while the store is
answering. An outcome that could not be deleted expires by itself.
"""

import atexit
import threading
import time
from contextlib import suppress

from callq.jobs.client import StoreClient
from callq.jobs.errors import StoreError
from callq.jobs.operations import Forget
from callq.jobs.rules import BATCH_ITEMS

_STALL_SECONDS = 1


class Deleter:
    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._changed = threading.Condition()
        self._pending: list[tuple[str, int]] = []  # Job ids and stamps, oldest first.
        self._deleted = 0
        self._last_batch_at = 0.0

    def delete(self, job_id: str, stamp: int) -> None:
        """Queue a deletion.

        The client may be closed, since a result can be collected after that.
        """
        if self._client.is_inherited:
            return
        with self._changed:
            if not self._pending:
                try:
                    threading.Thread(target=self._run, name="callq-deletions", daemon=True).start()
                except RuntimeError:  # Python is exiting. The caller must still get its result.
                    return
                self._last_batch_at = time.monotonic()
                _busy.add(self)
            self._pending.append((job_id, stamp))

    def wait(self) -> None:
        """Wait for the deletions that were asked for so far."""
        if self._client.is_inherited:
            return
        with self._changed:
            wanted = self._deleted + len(self._pending)
            while self._deleted < wanted:
                if not self._changed.wait(self._last_batch_at + _STALL_SECONDS - time.monotonic()):
                    return

    def _run(self) -> None:
        while True:
            with self._changed:
                ids, stamps = zip(*self._pending[:BATCH_ITEMS], strict=True)
            with suppress(StoreError):
                self._client.store.run(Forget(self._client.queue, list(ids), list(stamps)))
            with self._changed:
                del self._pending[: len(ids)]
                self._deleted, self._last_batch_at = self._deleted + len(ids), time.monotonic()
                self._changed.notify_all()
                if not self._pending:
                    _busy.discard(self)
                    return


_busy: set[Deleter] = set()


@atexit.register
def finish_deleting() -> None:
    """Wait until the outcomes that this process has collected are gone from their stores."""
    for deleter in list(_busy):
        deleter.wait()
