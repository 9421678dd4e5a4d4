"""The scheduler under one lock, and the carrying out of what it decides.

Any thread may tell the scheduler a fact and act on the plan, so a task for an idle worker is
written by the thread that submits it. The driver does the waiting.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, TypeVar

from callq.backend import Backend, Event, Launch, Lost
from callq.errors import CallqError, QueueFull, Unsupported
from callq.queue import environment, signals
from callq.queue.interpreter import Interpreter
from callq.queue.jobs import ForgetJob, Job, SettingsJob
from callq.queue.lanes import Lane, WideningLane
from callq.queue.links import Link
from callq.queue.reports import Warner
from callq.scheduler import Scheduler
from callq.scheduler.model import (
    ENDED,
    LEAVING,
    NEVER,
    SENT,
    SETUP,
    USER,
    Action,
    Cause,
    Dismiss,
    End,
    Interrupt,
    Kill,
    Revoke,
    Send,
    Start,
    Worker,
)
from callq.wire.messages import SIGNAL, STOP, STREAM, encode
from callq.worker import context
from callq.worker.control import uninterruptible

UNLIMITED = 1 << 62
_MOST_ARRIVALS = 1000  # so that admitting them never holds the driver up for long

T = TypeVar("T")
Work = tuple[Callable[..., object], tuple[Any, ...]]


class Engine:
    scheduler: Scheduler
    max_pending = UNLIMITED
    forked = False  # this is a copy, in a child of the process that made the queue
    broken: BaseException | None = None
    asleep_until = 0.0  # when the driver will next look by itself
    # With no driver thread, this runs the tasks after each change.
    drive: Callable[[], None] | None = None
    poll_for: Callable[[Job], None] | None = None
    polling: int | None = None  # the thread whose turn it is
    # No new ordinary task could start now, and the driver will hear from a worker before one can.
    saturated = False
    coasting = False
    inside_poll: int | None = None  # the thread, which may hold the backend's own lock

    def __init__(self, backend: Backend, interpreter: Interpreter, output: str) -> None:
        self.backend, self.interpreter = backend, interpreter
        self.show_output, self._capture = output != "discard", output != "inherit"
        self.lock = threading.RLock()
        self.links: dict[int, Link] = {}
        self.variables: list[dict[str, str]] = []  # the user's, by index
        self.reports = Lane("callq-reports")
        self.completions = WideningLane("callq-completions", backend.wake)
        self.warner = Warner()
        self.afterwards: list[Work] = []  # for the same thread, once it has let go of the lock
        self.errands: deque[Work] = deque()  # for the driver
        self.arrivals: deque[Job] = deque()  # submitted while saturated, without the lock
        self.before_closing: dict[object, Callable[[], None]] = {}
        self.changing = False

    def change(self, fact: Callable[..., T], *args: Any) -> T:
        """Tell the scheduler something, and do what follows."""
        result = self.change_only(fact, *args)
        if self.drive is not None:
            self.drive()
        return result

    def change_only(self, fact: Callable[..., T], *args: Any) -> T:
        if self.forked:
            raise CallqError(
                "this queue belongs to the parent process; make a new one after a fork"
            )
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
        if not self.forked:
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
                    self._carry_out(action)

    def _carry_out(self, action: Action) -> None:
        backend = self.backend
        match action:
            case Revoke(worker):
                self.scheduler.revoked(worker, backend.revoke(worker.identity))
            case End(Job() as job, Cause.CANCELLED, _):
                job.mark_cancelled()
                self.afterwards.append((self._after_cancelling, (job,)))
            case End(Job() as job, cause, detail):
                self.afterwards.append((self._end, (job, cause, detail)))
            case Start(worker):
                self.links[worker.identity] = Link(self, worker)
                self.errands.append((self._launch, (worker,)))
            case Interrupt(worker, number):
                backend.signal(worker.identity, SIGNAL.pack(number, 0))
            case Dismiss(worker, number):
                head = encode((STOP, 0, None, None, False, None))
                backend.send(worker.identity, [(number, head, ())])
            case Kill(worker, gently):
                self.errands.append((backend.kill, (worker.identity, gently)))

    def _after_cancelling(self, job: Job) -> None:
        if threading.get_ident() == self.polling:
            self.completions.put(job.after_cancelling)
        else:
            job.after_cancelling()

    def _end(self, job: Job, cause: Cause | None, detail: Any) -> None:
        if self.reports.submitted > self.reports.finished and cause is not Cause.TIMED_OUT:
            self.reports.put(self.completions.put, job.end, cause, detail)
        else:
            self.completions.put(job.end, cause, detail)

    def _launch(self, worker: Worker) -> None:
        try:
            if worker.state == LEAVING:
                raise CallqError("it is no longer wanted")
            variables = self.variables[worker.index]
            if self.backend.local and not self.backend.in_process:
                variables = environment.with_thread_caps(variables, self.scheduler.roster.size)
            launch = Launch(worker.identity, worker.index, variables, self._capture)
            self.backend.launch(launch._replace(pool_size=self.scheduler.roster.size))
        except Exception as error:
            lost = Lost(worker.identity, reason=f"could not be launched: {error}")
            self.change_only(self.absorb, [lost])

    # Facts: these run under the lock.

    def absorb(self, events: Sequence[Event]) -> None:
        for event in events:
            if link := self.links.get(event[0]):
                link.absorb(event)

    def admit(self, job: Job) -> None:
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
        scheduler.submit(job)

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

    def cancel_backlog(self) -> None:
        spared = self.scheduler.first_for_booting_workers()
        self.cancel_where(lambda job: job not in spared)

    # What a future asks.

    def cancel(self, job: Job) -> None:
        if job.role is not SETUP and not self.forked:
            self.change(self.scheduler.withdraw, job, Cause.CANCELLED)

    def interrupt(self, job: Job) -> bool:
        return bool(self.change(self.stop, job))

    def stop(self, job: Job) -> bool:
        if job.state is ENDED:
            return False
        if job.role is SETUP:
            raise Unsupported("a set-up cannot be interrupted")
        can_stop = self.backend.can_interrupt or job.kind == STREAM or job.state is not SENT
        self.scheduler.withdraw(job, Cause.INTERRUPTED if can_stop else Cause.CANCELLED)
        self.carry_out_plan()
        if job.state is SENT and not can_stop:
            raise Unsupported(f"{type(self.backend).__name__} cannot interrupt a running task")
        return job.state is ENDED or job.stopping is not None

    def has_started(self, job: Job) -> bool:
        return not self.forked and bool(self.change_only(self._find_out_if_started, job))

    def _find_out_if_started(self, job: Job) -> bool:
        if job.worker is not None and job.worker.sent[0] is not job:
            number = job.number
            self.scheduler.recall(job.worker)  # only the tokens know
            self.carry_out_plan()
            return job.state is SENT and job.number == number
        return job.state in (SENT, ENDED) or job.attempt > 1 or job.role is SETUP

    def seconds_until_due(self) -> float | None:
        """The driver is about to wait."""
        with self.lock:
            self.asleep_until = due = self.scheduler.timers.next
            if self.errands:
                return 0.0
            return None if due == NEVER else min(max(due - monotonic(), 0.0), 86400.0)
