"""One process's use of a queue: its open store, and the jobs that it holds."""

import atexit
import os
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from callq.jobs.errors import LeaseLost, StoreError
from callq.jobs.stores import Address, open_store

_ABANDONED = "its consumer closed the queue or exited without finishing it"


class Hold(NamedTuple):
    """One take of one job."""

    job_id: str
    token: str
    thread: int


class Link:
    """Closes its store when nothing refers to it and it holds no job. A fork needs a new one."""

    def __init__(self, address: Address, queue: str) -> None:
        self.queue = queue
        self.store = open_store(address)
        self.closed = False
        self.subscriptions: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        # A thread that lost a job must not finish it with the token of a thread that took it later.
        self._holds: dict[str, dict[int, Hold]] = {}
        self._close_store = weakref.finalize(self, self.store.close)
        self._close_store.atexit = False
        _open.add(self)
        try:
            self.call("create")
        except BaseException:
            self.close()
            raise

    @property
    def usable(self) -> bool:
        return not self.closed and self._pid == os.getpid()

    def call(self, operation: str, *arguments: Any) -> Any:
        return self.store.call(operation, self.queue, *arguments)

    def hold(self, job_id: str, token: str) -> Hold:
        hold = Hold(job_id, token, threading.get_ident())
        with self._lock:
            if earlier := self._holds.get(job_id, {}).get(hold.thread):
                self.let_go(earlier)
            self._holds.setdefault(job_id, {})[hold.thread] = hold
            _holding.add(self)
        return hold

    def has(self, hold: Hold) -> bool:
        return self.usable and self._holds.get(hold.job_id, {}).get(hold.thread) == hold

    def find(self, job_id: str | None) -> Hold:
        """This thread's take of the job, else the latest. With no id, the only job held."""
        thread = threading.get_ident()
        with self._lock:
            takes = self._holds.get(self._only_job(thread) if job_id is None else job_id)
            if not takes:
                raise LeaseLost(f"job {job_id!r} is not held through this JobQueue")
            return takes.get(thread) or next(reversed(takes.values()))

    def settle(self, hold: Hold, operation: str, *arguments: Any) -> None:
        """End a take. If the store fails, the job stays held so that the caller can try again."""
        accepted = self.call(operation, hold.job_id, hold.token, *arguments)
        self.let_go(hold)
        if not accepted:
            raise LeaseLost(
                f"job {hold.job_id!r} was cleared, or its lease lapsed and it went back"
            )

    def put_back(self, hold: Hold, failure: str | None = None) -> None:
        """For a caller that is giving up. If the store cannot be told, the lease will lapse."""
        try:
            with suppress(LeaseLost, StoreError):
                self.settle(hold, *(("fail", failure) if failure else ("release",)))
        finally:
            self.let_go(hold)

    def let_go(self, hold: Hold) -> None:
        """Stop showing life for a take."""
        with self._lock:
            takes = self._holds.get(hold.job_id, {})
            if takes.get(hold.thread) != hold:
                return
            del takes[hold.thread]
            if not takes:
                del self._holds[hold.job_id]
            if not self._holds:
                _holding.discard(self)
        self.store.drop(hold.token)

    def close(self, cause: BaseException | None = None) -> None:
        if not self.usable:
            return
        self.store.stop_waiting()
        for subscription in list(self.subscriptions):
            subscription.close()
        self.closed = True
        with self._lock:
            holds = [hold for takes in self._holds.values() for hold in takes.values()]
        for hold in holds:
            self.put_back(hold, None if isinstance(cause, KeyboardInterrupt) else _ABANDONED)
        self._close_store()

    def _only_job(self, thread: int) -> str:
        ids = [job_id for job_id, takes in self._holds.items() if thread in takes] or [*self._holds]
        if not ids:
            raise LeaseLost("no job is held through this JobQueue")
        if len(ids) > 1:
            raise ValueError(f"{len(ids)} jobs are held, so the job's id is needed")
        return ids[0]


_open: weakref.WeakSet[Link] = weakref.WeakSet()
_holding: set[Link] = set()  # A consumer keeps its job even if it drops the JobQueue.


@atexit.register
def _close_all() -> None:
    for link in list(_open):
        link.close(getattr(sys, "last_value", None))
