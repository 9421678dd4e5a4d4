"""The scheduler under one lock.

Any thread may tell the scheduler a fact and act on the plan, so a task for an idle worker is
written by the thread that submits it. The driver does the waiting.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from callq.backend import Backend, Event
from callq.errors import CallqError, QueueFull
from callq.queue import actions, signals
from callq.queue.interpreter import Interpreter
from callq.queue.jobs import ForgetJob, Job, SettingsJob
from callq.queue.lanes import Lane, WideningLane
from callq.queue.links import Link
from callq.queue.reports import Warner
from callq.scheduler import Scheduler
from callq.scheduler.model import NEVER, SETUP, USER, Cause, Revoke, Send
from callq.worker import context
from callq.worker.control import uninterruptible

if TYPE_CHECKING:
    from callq.queue.map import MapRun

UNLIMITED = 1 << 62
_MOST_ARRIVALS = 1000  # so that admitting them never holds the driver up for long

T = TypeVar("T")
Work = tuple[Callable[..., object], tuple[Any, ...]]


class Engine:
    scheduler: Scheduler
    clear_caches: Callable[[], None]
    max_pending = UNLIMITED
    cpu_share: int | None = None  # of each worker, if they are processes on this machine
    forked = False  # this is a copy, in a child of the process that made the queue
    broken: BaseException | None = None
    asleep_until = 0.0  # when the driver will next look by itself
    # With no driver thread, this runs the tasks after each change.
    drive: Callable[[], None] | None = None
    poll_for: Callable[[Job], None] | None = None  # what a caller does before it waits
    polling: int | None = None  # the thread whose turn it is
    # No new ordinary task could start now, and the driver will hear from a worker before one can.
    saturated = False
    coasting = False  # every worker holds enough to go unheard for a moment
    inside_poll: int | None = None  # the thread, which may hold the backend's own lock

    def __init__(self, backend: Backend, interpreter: Interpreter, output: str) -> None:
        self.backend, self.interpreter, self.output = backend, interpreter, output
        self.lock = threading.RLock()
        self.links: dict[int, Link] = {}
        self.variables: list[dict[str, str]] = []  # the user's, by index
        self.reports = Lane("callq-reports")
        self.last_report: dict[int, int] = {}  # by worker's index: its latest place in that lane
        self.completions = WideningLane("callq-completions", backend.wake)
        self.warner = Warner()
        self.afterwards: list[Work] = []  # for the same thread, once it has let go of the lock
        self.errands: deque[Work] = deque()  # for the driver
        self.arrivals: deque[Job] = deque()  # submitted while saturated, without the lock
        self.unread_maps: dict[MapRun, None] = {}  # paced ones, whose input must still run
        self.changing = False

    def change(self, fact: Callable[..., T], *args: Any) -> T:
        """Tell the scheduler something, and do what follows."""
        result = self.change_only(fact, *args)
        if (drive := self.drive) is not None:
            drive()
        return result

    def change_only(self, fact: Callable[..., T], *args: Any) -> T:
        if self.forked:
            _refuse_the_fork()
        held = signals.hold()
        afterwards: Sequence[Work] = ()
        result: T
        try:
            result, afterwards = self.under_lock(fact, args)
        finally:
            try:
                if held:
                    signals.release(held)
            finally:
                for work, arguments in afterwards:
                    work(*arguments)
        return result

    @uninterruptible
    def under_lock(
        self, fact: Callable[..., Any], args: tuple[Any, ...]
    ) -> tuple[Any, Sequence[Work]]:
        with self.lock:
            if self.changing or (self.inside_poll and self.inside_poll == threading.get_ident()):
                self.later(fact, *args)  # from a finalizer or a signal handler, at a bad moment
                return None, ()
            scheduler = self.scheduler
            self.changing = True
            try:
                scheduler.now = monotonic()
                self._admit_arrivals()
                try:
                    result = fact(*args)
                finally:
                    self.carry_out_plan()
                    self._note_saturation()
            except (CallqError, RuntimeError):
                raise  # a refusal, before anything changed
            except BaseException as error:
                self.broken = self.broken or error  # nothing can be trusted half changed
                self.backend.wake()
                raise
            finally:
                self.changing = False
            if self.asleep_until and (scheduler.timers.next < self.asleep_until or self.errands):
                self.asleep_until = 0.0
                self.backend.wake()
            if not (afterwards := self.afterwards):
                return result, ()
            self.afterwards = []
            return result, afterwards

    def submit_ordinary(self, job: Job) -> None:
        """A task with no options. A burst of them needs neither the lock nor a plan for each."""
        if not self.saturated or len(self.arrivals) > _MOST_ARRIVALS:
            self.change(self.admit, job)
            return
        self.arrivals.append(job)
        if not self.saturated:  # it has just changed, perhaps too soon to see this one
            self.change(self._admit_if_missed, job)

    def _admit_if_missed(self, job: Job) -> None:
        if job in self.arrivals:
            self.arrivals.remove(job)
            self.admit(job)

    def _admit_arrivals(self) -> None:
        arrivals, scheduler = self.arrivals, self.scheduler
        while arrivals and not scheduler.closing:
            scheduler.submit(arrivals.popleft())

    def _note_saturation(self) -> None:
        """Clear the flag first and look second; a submitter appends first and looks second."""
        limited = self.max_pending != UNLIMITED or self.drive is not None
        self.saturated = not limited and self.scheduler.is_saturated()
        self.coasting = self.saturated and self.scheduler.can_coast()
        if self.arrivals and not self.saturated and not self.scheduler.closing:
            self._admit_arrivals()
            self.carry_out_plan()

    def later(self, fact: Callable[..., object], *args: Any) -> None:
        """A change that the driver makes soon. Safe in a finalizer, since it takes no lock."""
        if not self.forked and not self.scheduler.closed:
            self.errands.append((self.change_only, (fact, *args)))
            self.backend.wake()

    def carry_out_plan(self) -> None:
        again = True
        while again:
            again = False
            for action in self.scheduler.plan():
                if type(action) is Send:
                    self.links[action[0].identity].send(action[1])
                else:
                    again |= type(action) is Revoke
                    actions.carry_out(self, action)

    def poll(self, timeout: float | None) -> None:
        """For the thread whose turn it is."""
        self.inside_poll = threading.get_ident()
        try:
            events = self.backend.poll(timeout)
        finally:
            self.inside_poll = None
        self.asleep_until = 0.0
        for work, args in self.under_lock(self.absorb, (events,))[1]:
            work(*args)

    def seconds_until_due(self) -> float | None:
        """The driver is about to wait."""
        with self.lock:
            self.asleep_until = due = self.scheduler.timers.next
            if self.errands:
                return 0.0
            return None if due == NEVER else min(max(due - monotonic(), 0.0), 86400.0)

    def waits_for_this_thread(self) -> bool:
        """Whether this is a callback or a finalizer, which must not wait for a shutdown."""
        me = threading.current_thread()
        with self.lock:
            inside = self.changing or self.polling == me.ident
        return inside or me in self.reports.threads or me in self.completions.threads

    def disown(self) -> None:
        """This is the child of a fork, where no thread will ever finish a task."""
        self.forked, self.saturated, self.poll_for = True, False, _refuse_the_fork

    # Facts: these run under the lock.

    def absorb(self, events: Sequence[Event]) -> None:
        for event in events:
            if link := self.links.get(event[0]):
                link.absorb(event)

    def admit(self, job: Job) -> None:
        try:
            self._check_admission(job)
        except Exception:
            job.release()  # or it and its future would keep each other, and the arguments
            raise
        self.scheduler.submit(job)

    def _check_admission(self, job: Job) -> None:
        scheduler = self.scheduler
        if scheduler.closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if scheduler.dormant and job.role is not SETUP:
            self._wake_up()
        limit = self.max_pending
        crowded = scheduler.unfinished >= limit and job.counts_as_pending and job.role is USER
        if crowded and scheduler.count_pending() >= limit:
            raise QueueFull(f"max_pending tasks ({limit}) are already waiting")
        if job.scope is not None:
            job.scope.enter(1 if job.items is None else len(job.items))

    def _wake_up(self) -> None:
        """A worker that imports an app's module makes its queue too, but must not start it."""
        if context.is_loading():
            raise CallqError(
                "a module uses a TaskQueue while a worker imports it, which would start workers "
                "without end; move its tasks to a module of their own, or that use into a function"
            )
        self.scheduler.dormant = False

    def follow_interpreter(self) -> None:
        chore = SettingsJob(self)
        for worker in self.scheduler.roster.workers.values():
            self.scheduler.add_chore(worker, chore)

    def forget_parcel(self, key: int) -> None:
        for link in self.links.values():
            if key in link.parcels:
                link.parcels.remove(key)
                self.scheduler.add_chore(link.worker, ForgetJob(self, (None, key)))

    def cancel_where(self, chosen: Callable[[Any], bool]) -> None:
        for job in filter(chosen, [*self.scheduler.in_flight(), *self.scheduler.waiting()]):
            self.scheduler.withdraw(job, Cause.CANCELLED)

    def close(self, cancel: bool) -> None:
        self._take_last_arrivals()
        if cancel:
            spared = self.scheduler.first_for_booting_workers()
            self.cancel_where(lambda job: job not in spared)
        self.scheduler.close()

    def terminate(self, gently: bool) -> None:
        self._take_last_arrivals()
        self.scheduler.terminate(gently)

    def _take_last_arrivals(self) -> None:
        """Whoever submits one after these finds the flag clear, and is refused under the lock."""
        self.saturated = False
        self._admit_arrivals()


def _refuse_the_fork(job: Job | None = None) -> NoReturn:
    raise CallqError("this queue belongs to the parent process; make a new one after a fork")
