"""One process's use of a queue: its open store, and the jobs that it holds."""

import atexit
import os
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from callq.jobs.errors import LeaseLost, StoreError
from callq.jobs.ids import new_token
from callq.jobs.polling import poll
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
        self._unanswered: list[str] = []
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

    def take(self, lease: float, attempts: int | None, timeout: float) -> tuple[Hold, bytes] | None:
        self._release_unanswered()
        token = new_token()
        try:
            # Life is shown first, so there is no moment in which the job is held without it.
            self.store.keep(self.queue, token, lease)
            taken = poll(lambda: self.closed or self.call("take", token, lease, attempts), timeout)
        except BaseException:
            # The store may have given a job. It is not asked now, which could delay a Ctrl-C.
            self._unanswered.append(token)
            self.store.drop(token)
            raise
        if not isinstance(taken, list):
            self.store.drop(token)
            return None
        hold = self._hold(taken[0], token)
        if self.closed:  # by another thread, which may have missed this job
            self.put_back(hold)
            return None
        return hold, taken[1]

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

    def finish(self, hold: Hold, result: bytes | None, lifetime: float) -> None:
        self._settled(hold, self.call("finish", hold.job_id, hold.token, result, lifetime))

    def fail(self, hold: Hold, error: str) -> None:
        self._settled(hold, self.call("fail", hold.job_id, hold.token, error))

    def release(self, hold: Hold) -> None:
        self._settled(hold, self.call("release", hold.token))

    def put_back(self, hold: Hold, failure: str | None = None) -> None:
        """For a caller that is giving up. If the store cannot be told, the lease will lapse."""
        try:
            with suppress(LeaseLost, StoreError):
                if failure:
                    self.fail(hold, failure)
                else:
                    self.release(hold)
        finally:
            self._let_go(hold)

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
        with suppress(StoreError):
            self._release_unanswered()
        self._close_store()

    def _release_unanswered(self) -> None:
        while self._unanswered:
            with suppress(IndexError):  # Another thread got there first.
                self.call("release", self._unanswered.pop())

    def _hold(self, job_id: str, token: str) -> Hold:
        hold = Hold(job_id, token, threading.get_ident())
        with self._lock:
            if earlier := self._holds.get(job_id, {}).get(hold.thread):
                self._let_go(earlier)
            self._holds.setdefault(job_id, {})[hold.thread] = hold
            _holding.add(self)
        return hold

    def _settled(self, hold: Hold, accepted: bool) -> None:
        """Not reached if the store fails: the job stays held, so the caller can try again."""
        self._let_go(hold)
        if not accepted:
            raise LeaseLost(f"job {hold.job_id!r} was cleared, or went back when its lease lapsed")

    def _let_go(self, hold: Hold) -> None:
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
