"""One process's use of a queue: its open store, and the jobs that it holds.

Each take has a new token, and the store accepts the job's end only with that token. The token is
kept alive while the job is held. If this process dies, the lease lapses and the job goes back.
"""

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
    # Why the job's result could not be stored. Its work is done, so a retry would not help.
    unstorable: BaseException | None = None


class StoreClient:
    """An open store, and the jobs held through it. A fork needs a new client.

    The store is closed once nothing refers to the client and the client holds no job.
    """

    def __init__(self, address: StoreAddress, queue: str) -> None:
        self.queue = queue
        self.store = open_store(address)
        self.closed = False
        self.subscriptions: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        # By job id, then by thread. A thread that lost a job must not finish it with the token of a
        # thread that took it later.
        self._holds: dict[str, dict[int, Hold]] = {}
        # The tokens of takes that raised. The store may have given each of them a job.
        self._unconfirmed_tokens: list[str] = []
        self._has_warned_of_lock = False
        self._close_store = weakref.finalize(self, _close_if_owner, self._pid, self.store.close)
        self._close_store.atexit = False
        _open_clients.add(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the client."""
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
                waiter.record_take(found=False)
                left = deadline - time.monotonic()
                if left <= 0 or not (waiter.sleep(min(left, *reply)) or min(reply) < left):
                    break
        return None

    def try_take(self, lease: float, attempts: int | None) -> tuple[Hold, bytes] | NoJob:
        """Hold the next job, or return how long to wait before trying again."""
        self._release_unconfirmed()
        token = new_token()
        try:
            # The token is kept alive first, so the job is never held without renewal.
            self.store.keep_alive(self.queue, token, lease)
            reply = self._take_unless_locked(Take(self.queue, token, lease, attempts))
        except BaseException:
            # The store may have given a job. Releasing it now could delay a Ctrl-C.
            self._unconfirmed_tokens.append(token)
            self.store.drop(token)
            raise
        if isinstance(reply, NoJob):
            self.store.drop(token)
            return reply
        hold = self._hold(reply.id, token)
        if self.closed:  # Another thread closed the client, and may have missed this job.
            self.put_back(hold)
            return NoJob(0, 0)
        return hold, reply.payload

    def has(self, hold: Hold) -> bool:
        return self.usable and self._holds.get(hold.job_id, {}).get(hold.thread) == hold

    def find(self, job_id: str | None) -> Hold:
        """This thread's hold on the job, else the newest hold. With no id, the only job held."""
        thread = threading.get_ident()
        with self._lock:
            takes = self._holds.get(self._only_job(thread) if job_id is None else job_id)
            if not takes:
                raise LeaseLost(f"job {job_id!r} is not held through this JobQueue")
            return takes.get(thread) or next(reversed(takes.values()))

    def finish(self, hold: Hold, result: bytes | None, lifetime: float) -> None:
        finish = Finish(self.queue, hold.job_id, hold.token, result, lifetime)
        self._end_hold(hold, self.store.run(finish))

    def fail(self, hold: Hold, error: str | BaseException) -> None:
        failure, final = FailedAttempt.of(hold.unstorable or error), hold.unstorable is not None
        fail = Fail(
            self.queue, hold.job_id, hold.token, failure.text, failure.type, failure.message, final
        )
        try:
            accepted = self.store.run(fail)
        except StoreFull:  # A traceback must not keep a full store from draining.
            accepted = self.store.run(replace(fail, text=failure.headline))
        self._end_hold(hold, accepted)

    def release(self, hold: Hold) -> None:
        self._end_hold(hold, self.store.run(Release(self.queue, hold.token)))

    def put_back(self, hold: Hold, cause: str | BaseException | None = None) -> None:
        """Release or fail a job without raising. If the store is away, the lease will lapse."""
        try:
            with suppress(LeaseLost, StoreError):
                # Ctrl-C is no fault of the job's, so it costs no attempt.
                if cause is None or isinstance(cause, KeyboardInterrupt):
                    self.release(hold)
                else:
                    self.fail(hold, cause)
        finally:
            self._drop_hold(hold)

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
            self._release_unconfirmed()
        self._close_store()

    def abandon(self) -> None:
        """Make no more requests, even at exit. Held jobs go back when their leases lapse."""
        self.closed = True

    def _take_unless_locked(self, take: Take) -> Taken | NoJob:
        try:
            reply = self.store.run(take)
        except StoreLocked as error:
            if not self._has_warned_of_lock:
                logging.getLogger("callq").warning("No job can be taken: %s", error)
            self._has_warned_of_lock = True
            return NoJob(_LOCK_RETRY, _LOCK_RETRY)
        self._has_warned_of_lock = False
        return reply

    def _release_unconfirmed(self) -> None:
        while self._unconfirmed_tokens:
            with suppress(IndexError):  # Another thread got there first.
                self.store.run(Release(self.queue, self._unconfirmed_tokens.pop()))

    def _hold(self, job_id: str, token: str) -> Hold:
        hold = Hold(job_id, token, threading.get_ident())
        with self._lock:
            if earlier := self._holds.get(job_id, {}).get(hold.thread):
                self._drop_hold(earlier)
            self._holds.setdefault(job_id, {})[hold.thread] = hold
            _clients_with_holds.add(self)
        return hold

    def _end_hold(self, hold: Hold, accepted: bool) -> None:
        """Drop a hold once the store has replied. Until then, the caller can try again."""
        self._drop_hold(hold)
        if not accepted:
            raise LeaseLost(f"job {hold.job_id!r} was cleared, or went back when its lease lapsed")

    def _drop_hold(self, hold: Hold) -> None:
        """Forget a hold, and stop keeping its token alive."""
        with self._lock:
            takes = self._holds.get(hold.job_id, {})
            if takes.get(hold.thread) != hold:
                return
            del takes[hold.thread]
            if not takes:
                del self._holds[hold.job_id]
            if not self._holds:
                _clients_with_holds.discard(self)
        self.store.drop(hold.token)

    def _only_job(self, thread: int) -> str:
        ids = [job_id for job_id, takes in self._holds.items() if thread in takes] or [*self._holds]
        if not ids:
            raise LeaseLost("no job is held through this JobQueue")
        if len(ids) > 1:
            raise ValueError(f"{len(ids)} jobs are held, so the job's id is needed")
        return ids[0]


def _close_if_owner(pid: int, close: Callable[[], None]) -> None:
    """A fork shares its parent's connections, and must not shut them down."""
    if os.getpid() == pid:
        close()


_open_clients: weakref.WeakSet[StoreClient] = weakref.WeakSet()
# A consumer keeps its job even if it drops the JobQueue.
_clients_with_holds: set[StoreClient] = set()


@atexit.register
def _close_all() -> None:
    for client in list(_open_clients):
        client.close(getattr(sys, "last_value", None))
