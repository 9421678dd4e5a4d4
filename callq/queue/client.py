"""The client: it owns the futures, the pickles and everything that runs the user's code.

Any of the caller's threads may use it. Such a thread pickles the call, registers a `Call` under a
new id, and posts a request. It changes nothing else and takes no lock that the pool needs, which is
why a Ctrl-C at any instruction is harmless, and why callq never touches a signal handler. What must
be known at once, such as whether `cancel` was in time, is a question that the pool answers.

Notices come back through `receive`, on the pool's thread, which must never wait. It ends a future
itself only if the result is plain data. Anything that may run the user's code goes to an executor,
and there is one for each kind, so that no kind can hold up another:

    reports    output, log records and warnings, in order
    loads      unpickling results and errors
    stops      ending tasks that timed out or were interrupted
    callbacks  futures' callbacks, progress, and the ends of spans

Observers have a thread of their own too, and so do tasks that await futures (`dependents.py`).

An inline queue has no threads, so there the posting thread runs all that before `post` returns.
"""

import copy
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from callq import forks, shipping
from callq.backend import Backend
from callq.errors import CallqError, QueueFull, TaskTimeout
from callq.locks import holding
from callq.pool import Mailbox
from callq.queue import observers, reports
from callq.queue.dependents import Dependents
from callq.queue.executors import DeferredExecutor, ElasticExecutor, SerialExecutor
from callq.queue.interpreter import Interpreter
from callq.queue.start_methods import Inheritance
from callq.queue.waiting import SignalSafeEvent, run_shielded
from callq.wire import messages, notices, requests
from callq.wire.notices import Ended, Notice, Reported
from callq.wire.requests import Question, Request
from callq.worker import context

if TYPE_CHECKING:
    from callq.shipping.calls import Sender
    from callq.shipping.objects.shared import SharedObject

CLOSED = "cannot schedule new futures after shutdown"


class Pending(Protocol):
    """Something that was submitted, and awaits the pool's notices. See `calls.py`."""

    name: str

    def count_unfinished(self) -> int: ...

    def leave_to(self, client: "Client") -> None: ...

    def on_started(self, started: notices.Started) -> None: ...

    def on_report(self, report: Reported) -> None: ...

    def on_end(self, ended: Ended) -> None: ...

    def abort(self, error: BaseException | None) -> None: ...


class Client:
    def __init__(
        self,
        mailbox: Mailbox,
        backend: Backend,
        ship: Iterable[ModuleType | str] = (),
        output: str = "prefix",
        script: Hashable = None,
        start_method: str | None = None,
    ) -> None:
        """Clients with the same `script` share its globals in each worker."""
        self.id = next(ids := _new_ids())
        self.ids = ids
        self.mailbox, self.backend, self.output = mailbox, backend, output
        self.name: str | None = None
        self.size = 1  # the pool's size, as last set
        self.indices = 1  # how many `worker=` may name. Inline, all mean the one worker
        self.max_pending: int | None = None
        self.sends_module_changes = not backend.in_process
        self.dormant = False  # the pool launches no worker until the first task
        self.closing = False  # no more may be submitted
        self.closed: notices.Closed | None = None
        self._forked = False
        self.calls: dict[int, Pending] = {}
        self.kept: dict[int, Sequence[Any]] = {}  # by set-up: the objects that its replay needs
        self.unread_maps: dict[Any, Sequence[object]] = {}  # paced maps, with their views' scopes
        self.over = SignalSafeEvent()
        self._answers: dict[int, _Answer] = {}
        self.interpreter = Interpreter(
            backend.local and not backend.in_process, ship, script or self.id, start_method
        )
        self.inheritance = Inheritance(start_method, backend)
        self.before_launch: list[Callable[[], None]] = []  # what `wake` has yet to do
        self._waking = threading.RLock()
        self._senders: dict[None, Sender] = {}  # `setdefault` keeps one, if threads race to make it
        self._make_executors([])

    @property
    def forked(self) -> bool:
        """Whether this is a useless copy, in a child of the process that made the queue."""
        forks.notice()
        return self._forked

    @property
    def sender(self) -> "Sender":
        """Made on first use, so that importing its code does not delay the workers' launch."""
        if not self._senders:
            if self.backend.needs_driver and not self.mailbox.is_deferred:
                run_shielded(self._make_sender)
            if not self._senders:  # the queue is inline, or that failed and its error must be seen
                self._make_sender()
        return self._senders[None]

    def _make_sender(self) -> None:
        shipping.load()
        publish, interpreter = partial(_publish, self.mailbox, self.id), self.interpreter
        baselines = interpreter.module_baselines if self.sends_module_changes else None
        followed = interpreter.reloaded, interpreter.baseline, baselines
        made = shipping.calls.Sender(self.backend.local, self.ids, publish, *followed)
        made.script.start_method = interpreter.start_method
        made.script.first_classes = interpreter.first_classes
        self._senders.setdefault(None, made)

    def _make_executors(self, watching: list[Any]) -> None:
        backend, mailbox = self.backend, self.mailbox
        ordered = self.loads = self.stops = self.callbacks = self._deferred = DeferredExecutor()
        if backend.needs_driver:
            ordered = SerialExecutor("callq-reports")
            self.loads, self.stops, self.callbacks = (
                ElasticExecutor(f"callq-{name}") for name in ("loads", "stops", "callbacks")
            )
        self.reports = reports.Reports(ordered, partial(_congested, mailbox, self.id))
        self.observers = observers.Observers(
            watching, None if backend.needs_driver else self._deferred
        )
        self.dependents = Dependents(self)
        self._executors = (
            self.stops, self.loads, self.callbacks, ordered, self.observers, self.dependents
        )  # fmt: skip

    def join(self, initializer: requests.SetUp | None, failure: notices.Reply | None) -> None:
        self.mailbox.connect(self.id, self)
        settings = self.interpreter.settings
        self.mailbox.post_quietly(requests.Join(self.id, settings, initializer, failure))
        if not self.backend.in_process:
            self.interpreter.watch()

    def after_fork(self) -> None:
        """In a fork, which has none of the queue's threads: no submitted task will end here.

        A client of a named pool goes on as a new one, and leaves those tasks to a copy of itself.
        """
        if self.mailbox.is_deferred:  # nothing has begun, so the fork keeps the waiting requests
            self.ids = _new_ids()
            for sender in self._senders.values():
                sender.after_fork(self.ids)
            return
        if self.closing or not self.mailbox.after_fork():
            self._forked = self.closing = True
            return
        parent = copy.copy(self)
        parent._forked = parent.closing = True
        self.calls, self.unread_maps, self._answers, self.ids = {}, {}, {}, _new_ids()
        for call in parent.calls.values():
            call.leave_to(parent)
        for sender in self._senders.values():
            sender.after_fork(self.ids)
        self.interpreter.after_fork()
        self._make_executors(self.observers.functions)

    # In the caller's threads.

    def post(self, request: Request, quietly: bool = False) -> None:
        """With `quietly`, the pool is not woken, and takes the request at its next step."""
        self.refuse_a_fork()
        if self.closed is None and not (self.dependents.held and self.dependents.delays(request)):
            self.mailbox.post_quietly(request) if quietly else self.mailbox.post(request)

    def ask(self, question: Question, timeout: float | None = None, patient: bool = True) -> Any:
        """Wait for the pool's answer. None if the queue has ended, or the answer is too late.

        Unless it is `patient`, it also gives up on a named pool that has stalled.
        """
        self.refuse_a_fork()
        if self.mailbox.is_own_thread():
            raise CallqError("a finalizer or a log handler on the queue's own thread cannot use it")
        answer = _Answer()
        try:
            self._answers[question.id] = answer
            self.post(question)
            if self.closed is None and (patient or self.name is None):
                answer.wait(timeout)
            elif self.closed is None:
                asked_at = monotonic()
                while not (answer.wait(0.1) or self.mailbox.is_stalled(asked_at)):
                    pass
        finally:
            self._answers.pop(question.id, None)
        return answer.value

    def full(self) -> QueueFull:
        return QueueFull(f"max_pending tasks ({self.max_pending}) are already waiting")

    def status(self, timeout: float | None = None) -> notices.Status | None:
        """The pool's status, plus the tasks that await inputs here. None if it does not answer."""
        question = requests.GetStatus(self.id, next(self.ids))
        status: notices.Status | None = self.ask(question, timeout, patient=timeout is not None)
        return status and replace(status, pending=status.pending + len(self.dependents.held))

    def refuse_if_full(self) -> None:
        """Apply `max_pending` to a task that is held here, where the pool cannot refuse it."""
        if self.max_pending and (status := self.status()) and status.pending >= self.max_pending:
            raise self.full()

    def refuse_if_stalled_and_full(self) -> None:
        """A pool that has stalled can refuse nothing, and its tasks must not pile up here."""
        if len(self.calls) >= (self.max_pending or 0) + self.size and self.mailbox.is_stalled(inf):
            raise self.full()

    def refuse_a_fork(self) -> None:
        if self.forked:
            raise CallqError(
                "this queue belongs to the parent process; make a new one after a fork"
            )

    def settle(self, timeout: float | None = None, patient: bool = True) -> None:
        """Wait until all requests have taken effect, except on the pool's own thread."""
        if not self.mailbox.is_own_thread():
            self.ask(requests.GetTask(self.id, next(self.ids), 0), timeout, patient)

    def withdraw(self, ids: Sequence[int], wait: bool, interrupt: bool = False) -> None:
        """A finalizer must not wait: it may have stopped a thread that the pool is waiting for."""
        self.post(requests.Withdraw(self.id, ids, interrupt))
        if wait:
            self.settle()

    def close(self, request: requests.Close | requests.Terminate) -> None:
        self.closing = True
        self.post(request)
        self.settle(patient=False)

    def feed_unread_maps(self, scope: object) -> None:
        """Before a shutdown, submit the rest of each paced map that nobody has begun to read."""
        for run, scopes in list(self.unread_maps.items()):
            if scope is None or scope in scopes:
                run.feed_rows(None)

    def prepare(self) -> None:
        """Before a task: wake a dormant queue, and pass on changes to the caller's interpreter."""
        if self.dormant and context.is_in_script():
            raise CallqError(
                "the script uses a TaskQueue while a worker imports it, as mp_context asks, which "
                'would start workers without end; put that use under `if __name__ == "__main__":`'
            )
        if self.dormant and context.is_loading():
            raise CallqError(
                "a module uses a TaskQueue while a worker imports it, which would start workers "
                "without end; move its tasks to a module of their own, or that use into a function"
            )
        if self.dormant:
            holding(self._waking, self.wake)
        self.follow_interpreter()

    def wake(self) -> None:
        """Workers may be launched from now on."""
        while self.before_launch:
            self.before_launch.pop()()
        self.dormant = False

    def follow_interpreter(self) -> None:
        self.interpreter.update(lambda *changes: self.post(requests.Configure(self.id, *changes)))

    def waits_for_this_thread(self) -> bool:
        """Whether this is a callback or a finalizer, which must not wait for a shutdown."""
        me = threading.current_thread()
        return self.mailbox.is_busy_here() or any(me in each.threads for each in self._executors)

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the queue and its threads have ended."""
        if self.forked or self.waits_for_this_thread():
            return
        self.post(requests.Hurry(self.id, list(self.calls)))
        # Python misses a Ctrl-C that comes just as a wait begins, so wait in short slices.
        while timeout is None and not self.over.wait(0.25):
            pass
        if self.over.wait(timeout):
            for thread in list(self.reports.executor.threads):
                thread.join()
            self.mailbox.join()

    # In the pool's thread.

    def receive(self, notice: Notice) -> None:
        if type(notice) is Ended:
            if (call := self.calls.get(notice.id)) is not None:
                call.on_end(notice)
            return
        match notice:
            case Reported():
                self._on_report(notice)
            case notices.Output(_, worker, stream, data):
                write = reports.write_raw if self.output == "inherit" else reports.write
                self.reports.add(worker, len(data), write, stream, worker, data)
            case notices.Answer(_, id, value):
                if answer := self._answers.get(id):
                    answer.value = value
                    answer.set()
            case notices.Started(id=id) if id in self.calls:
                self.calls[id].on_started(notice)
            case notices.Released(_, id):
                self.kept.pop(id, None)
            case notices.Logged(_, worker, level, message):
                self.reports.add(worker, 0, observers.log.log, level, "%s", message)
            case notices.Retrying():
                self.reports.add(notice.worker, 0, observers.log_retry, notice)
            case notices.WorkerChanged():
                self._on_worker_changed(notice)
            case notices.Resized(_, size):
                self.size = self.indices = size
            case notices.Aborted(_, ids, TaskTimeout() as late):  # waits for no output
                self.stops.put(self._abort, ids, late)
            case notices.Aborted(_, ids, error):
                if error is not None:
                    self.reports.executor.put(observers.log.warning, "%s", error)
                self.reports.executor.put(self._abort, ids, error)
            case notices.Reset():
                self.reports.pending.clear()
                self.dependents.delays(requests.Withdraw(self.id, list(self.calls)))
                self._abort(list(self.calls), None)
            case notices.Closed():
                self.closing, self.closed = True, notice
                self.reports.executor.put(self._tear_down, notice.error)
                for answer in list(self._answers.values()):
                    answer.set()

    def _on_report(self, report: Reported) -> None:
        _, id, worker, kind, content, _, size = report
        if (call := self.calls.get(id)) is not None:
            call.on_report(report)
        elif kind in (messages.LOG, messages.WARNING):  # from a control task, or a stray thread
            show = self.log if kind == messages.LOG else self.reports.show_warning
            self.reports.add(worker, size, show, worker, content)

    def log(self, worker: int, content: Any) -> None:
        reports.log(worker, content, self.output != "discard")

    def _on_worker_changed(self, change: notices.WorkerChanged) -> None:
        event = observers.worker_event(change)
        if self.observers.functions:
            self.observers.publish(event)
        # Stopping a task kills its processes, including the workers of a queue that it opened.
        is_expected = change.why == "" or context.is_being_stopped()
        if change.is_first and change.worker_exit is not None and not is_expected:
            self.reports.add(change.worker, 0, observers.log_departure, event)

    def catch_up(self) -> None:
        self._deferred.catch_up()

    def _abort(self, ids: Sequence[int], error: BaseException | None) -> None:
        for call in filter(None, map(self.calls.get, ids)):
            call.abort(error)

    def _tear_down(self, cause: BaseException | None) -> None:
        """Runs after the last report. Each executor passes work only to ones that close later."""
        try:
            self.dependents.close()
            self.stops.close()
            self.loads.close()
            error = cause and CallqError(f"the queue stopped on an internal error: {cause!r}")
            if error is not None:
                error.__cause__ = cause
            # Abort calls that were submitted just too late as well. A callback may await one.
            self._abort([id for id, x in self.calls.copy().items() if x.count_unfinished()], error)
            self.callbacks.close()  # where results wait behind their tasks' progress callbacks
            self._abort(list(self.calls), error)
            self.observers.close()
            self.reports.executor.close()
        finally:
            self.interpreter.unwatch()
            for sender in self._senders.values():
                sender.clear()
            self.kept.clear()
            self.inheritance.close()
            self.unread_maps.clear()
            self.over.set()


class _Answer(SignalSafeEvent):
    value: Any = None


def _new_ids() -> Iterator[int]:
    """Ids count from a random start, so that clients in different processes never collide."""
    return itertools.count(int.from_bytes(os.urandom(6)) << 40)


def _publish(mailbox: Mailbox, client: int, shared: "SharedObject") -> None:
    mailbox.post_when_dropped(shared, requests.Unshare(client, shared.id))
    mailbox.post_quietly(requests.Share(client, shared.id, shared.body, shared.frames))


def _congested(mailbox: Mailbox, client: int, congested: bool) -> None:
    mailbox.post(requests.Congested(client, congested))
