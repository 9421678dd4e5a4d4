"""One process's use of a queue: its open store, and the jobs that it holds."""

import atexit
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from callq.jobs.errors import LeaseLost, StoreError, StoreFull, StoreLocked
from callq.jobs.failures import FailedAttempt
from callq.jobs.ids import new_token
from callq.jobs.operations import Fail, Finish, NoJob, Release, Take, Taken
from callq.jobs.stores import StoreAddress, open_store
from callq.jobs.waiting import Waiter

_ABANDONED = "its consumer closed the queue or exited without finishing it"
_LOCK_RETRY = 0.05


@dataclass(eq=False)
class Hold:
    """One take of one job."""

    job_id: str
    token: str
    thread: int
    # Why its result could not be stored. The work is done, so another attempt would not help.
    unstorable: BaseException | None = None


class StoreClient:
    """Closes its store when nothing refers to it and it holds no job. A fork needs a new one."""

    def __init__(self, address: StoreAddress, queue: str) -> None:
        self.queue = queue
        self.store = open_store(address)
        self.closed = False
        self.subscriptions: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        # A thread that lost a job must not finish it with the token of a thread that took it later.
        self._holds: dict[str, dict[int, Hold]] = {}
        self._unanswered: list[str] = []
        self._locked_out = False
        self._close_store = weakref.finalize(self, _close_in, self._pid, self.store.close)
        self._close_store.atexit = False
        _open.add(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened it."""
        return self._pid != os.getpid()

    @property
    def usable(self) -> bool:
        return not (self.closed or self.is_inherited)

    def take(self, lease: float, attempts: int | None, timeout: float) -> tuple[Hold, bytes] | None:
        """Hold the next job, waiting up to `timeout` seconds for one."""
        if not timeout:
            return None if isinstance(reply := self.try_take(lease, attempts), NoJob) else reply
        deadline = time.monotonic() + timeout
        with Waiter() as waiter:
            waiter.watch(self.store, self.queue, "jobs")
            while not self.closed:
                if not isinstance(reply := self.try_take(lease, attempts), NoJob):
                    return reply
                waiter.looked_for_job(found=False)
                left = deadline - time.monotonic()
                if left <= 0 or not (waiter.sleep(min(left, *reply)) or min(reply) < left):
                    break
        return None

    def try_take(self, lease: float, attempts: int | None) -> tuple[Hold, bytes] | NoJob:
        """Hold the next job, or say when to look again."""
        self._release_unanswered()
        token = new_token()
        try:
            # Life is shown first, so there is no moment in which the job is held without it.
            self.store.keep(self.queue, token, lease)
            reply = self._unless_locked(Take(self.queue, token, lease, attempts))
        except BaseException:
            # The store may have given a job. It is not asked now, which could delay a Ctrl-C.
            self._unanswered.append(token)
            self.store.drop(token)
            raise
        if isinstance(reply, NoJob):
            self.store.drop(token)
            return reply
        hold = self._hold(reply.id, token)
        if self.closed:  # by another thread, which may have missed this job
            self.put_back(hold)
            return NoJob(0, 0)
        return hold, reply.payload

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
        finish = Finish(self.queue, hold.job_id, hold.token, result, lifetime)
        self._settled(hold, self.store.run(finish))

    def fail(self, hold: Hold, error: str | BaseException) -> None:
        failure, final = FailedAttempt.of(hold.unstorable or error), hold.unstorable is not None
        fail = Fail(
            self.queue, hold.job_id, hold.token, failure.text, failure.type, failure.message, final
        )
        try:
            accepted = self.store.run(fail)
        except StoreFull:  # A traceback must not keep a full store from draining.
            accepted = self.store.run(replace(fail, text=failure.headline))
        self._settled(hold, accepted)

    def release(self, hold: Hold) -> None:
        self._settled(hold, self.store.run(Release(self.queue, hold.token)))

    def put_back(self, hold: Hold, cause: str | BaseException | None = None) -> None:
        """For a caller that is giving up. If the store cannot be told, the lease will lapse."""
        try:
            with suppress(LeaseLost, StoreError):
                if cause is None or isinstance(cause, KeyboardInterrupt):  # no fault of the job's
                    self.release(hold)
                else:
                    self.fail(hold, cause)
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

    def abandon(self) -> None:
        """Ask the store nothing more, even at exit. The leases will bring back what is held."""
        self.closed = True

    def _unless_locked(self, take: Take) -> Taken | NoJob:
        try:
            reply = self.store.run(take)
        except StoreLocked as error:
            if not self._locked_out:
                logging.getLogger("callq").warning("No job can be taken: %s", error)
            self._locked_out = True
            return NoJob(_LOCK_RETRY, _LOCK_RETRY)
        self._locked_out = False
        return reply

    def _release_unanswered(self) -> None:
        while self._unanswered:
            with suppress(IndexError):  # Another thread got there first.
                self.store.run(Release(self.queue, self._unanswered.pop()))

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


def _close_in(pid: int, close: Callable[[], None]) -> None:
    """A fork shares its parent's connections, and must not shut them down."""
    if os.getpid() == pid:
        close()


_open: weakref.WeakSet[StoreClient] = weakref.WeakSet()
_holding: set[StoreClient] = set()  # A consumer keeps its job even if it drops the JobQueue.


@atexit.register
def _close_all() -> None:
    for client in list(_open):
        client.close(getattr(sys, "last_value", None))
