"""How requests reach a pool in the same process, and how its notices get back.

A caller's whole part is to append a request to a deque and wake the backend. That takes no lock and
changes nothing else, so it is right in a signal handler, and wherever a Ctrl-C lands.

Dropping a queue, a session, a stream or a shared object must post a request too. A finalizer
written in Python would lose it to a Ctrl-C at its first instruction, so the weak reference's
callback is `SimpleQueue.put` itself, which is C, and the thread that reads that queue posts the
request.
"""

import logging
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from queue import SimpleQueue
from time import sleep
from typing import Any, Protocol

from callq import forks
from callq.backend import Event
from callq.locks import holding
from callq.pool.loan import Loan
from callq.pool.pool import Pool
from callq.wire.messages import BUILD
from callq.wire.notices import Closed, Notice, Reset
from callq.wire.requests import (
    NO_TERMS,
    Configure,
    Join,
    Request,
    Resize,
    SetUp,
    Share,
    Submit,
    Withdraw,
)

_MOST_REQUESTS = 2000  # in one step, so that a burst never holds up results for long
# While workers have plenty of tasks, the pool sleeps this long, to handle replies in batches.
_GATHER_SECONDS = 0.0003


class Receiver(Protocol):
    def receive(self, notice: Notice) -> None:
        """Must not block, or run the user's code."""

    def catch_up(self) -> None:
        """Run the work that `receive` deferred, in a queue that has no thread for it."""


class Watch(weakref.ref[Any]):
    """A weak reference whose request is posted once its object has been dropped."""

    request: Request
    prompt: "weakref.ref[Any]"


class Mailbox(ABC):
    is_running = True  # false while deferred, and in a fork that has not used the mailbox
    is_deferred = False

    def __init__(self) -> None:
        self._requests: deque[Request] = deque()
        self._receivers: dict[int, Receiver] = {}
        self._watches: dict[int, Watch] = {}
        self._dropped: SimpleQueue[Watch | None] = SimpleQueue()

    def connect(self, client: int, receiver: Receiver) -> None:
        """The client's first request must then be `Join`."""
        self._receivers[client] = receiver

    @abstractmethod
    def open(self) -> None:
        """Acquire what the mailbox needs. An error here reaches the code that made the queue."""

    def defer(self) -> bool:
        """Put off `open` and `start` until they are needed. False if this mailbox cannot."""
        return False

    def after_fork(self) -> bool:
        """Call in the child of a fork. Returns whether the mailbox can still be used."""
        return False

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def post(self, request: Request) -> None: ...

    def submit(self, request: Submit) -> None:
        self.post(request)

    def post_quietly(self, request: Request) -> None:
        """Add a request without waking the pool, which takes it at its next step."""
        if self._receivers:
            self._requests.append(request)

    def post_when_dropped(self, watched: object, request: Request) -> Watch:
        watch = Watch(watched, self._dropped.put)
        watch.request = request
        self._watches[id(watch)] = watch
        return watch

    @abstractmethod
    def is_own_thread(self) -> bool:
        """Whether this call comes from the pool's own thread, so that the pool cannot answer."""

    def is_stalled(self, asked_at: float) -> bool:
        """Whether a pool in another process has been silent too long for a caller to wait on."""
        return False

    def is_busy_here(self) -> bool:
        """Whether the pool cannot end until this thread has returned to it."""
        return self.is_own_thread()

    def join(self) -> None:  # noqa: B027
        """Wait for the pool's threads, if it has ended."""

    def _take_requests(self, most: int = _MOST_REQUESTS) -> list[Request]:
        return [self._requests.popleft() for _ in range(min(len(self._requests), most))]

    def _deliver(self, notices: Iterable[Notice]) -> None:
        receivers = self._receivers
        for notice in notices:
            if (receiver := receivers.get(notice.client)) is not None:
                receiver.receive(notice)
                if type(notice) is Closed:
                    del receivers[notice.client]

    def _close(self, pool: Pool, error: BaseException | None = None) -> None:
        try:
            pool.close()
        finally:
            self._deliver([Closed(client, pool.crashes, error) for client in self._receivers])
            self._requests.clear()
            self._watches.clear()


class BackgroundMailbox(Mailbox):
    """Has one thread that takes the requests, and one that posts those of dropped objects."""

    def __init__(self, wake: Callable[[], None]) -> None:
        super().__init__()
        self._asleep, self._wake = False, wake
        self._is_urgent = False  # some waiting request may be other than a task with no options
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        self._start("callq-pool", self._run)

    def defer(self) -> bool:
        """A server that is about to fork then has no thread, and each fork starts its own."""
        self._wake = partial(holding, threading.RLock(), self._start_if_needed, self._wake)
        self.is_deferred, self.is_running, self._asleep = True, False, True
        return True

    def _start_if_needed(self, wake: Callable[[], None]) -> None:
        if not self.is_deferred:  # another thread was first
            return wake()
        self._asleep = True
        if not (forks.is_imminent() and all(map(can_wait, self._requests.copy()))):
            self.open()
            self._wake, self.is_deferred, self.is_running = wake, False, True
            self.start()
        return None

    @abstractmethod
    def _run(self) -> None: ...

    def _start(self, name: str, target: Callable[[], None]) -> None:
        self._threads.append(thread := threading.Thread(target=target, name=name, daemon=True))
        thread.start()

    def post(self, request: Request, is_urgent: bool = True) -> None:
        try:
            self._requests.append(request)
            if is_urgent:
                self._is_urgent = True
            if self._asleep:
                self._asleep = False  # so that a burst wakes the pool only once
                self._wake()
        except BaseException:
            self._is_urgent = True
            self._wake()
            raise

    def is_own_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def _post_for_the_dropped(self) -> None:
        while (watch := self._dropped.get()) is not None:
            if id(watch) in self._watches:
                self.post(watch.request)
                self._watches.pop(id(watch), None)


class ThreadMailbox(BackgroundMailbox):
    """Runs the pool on a thread of its own. This is the one loop that polls a backend.

    A task with no options can only go to the end of the backlog. While that is long, such tasks are
    left here, where they cost less to keep, until a request of another kind arrives behind them.
    """

    is_shared = False  # whether several clients take turns on the pool

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.backend.wake)
        self._pool = pool
        self._loan: Loan | None = None

    def open(self) -> None:
        self._pool.backend.open()

    def submit(self, request: Submit) -> None:
        # The task must not overtake a request. The pool ends a loan before it takes any.
        if (loan := self._loan) is None or self._requests or not loan.take(request):
            self.post(request, request.terms is not NO_TERMS)

    def join(self) -> None:
        for thread in self._threads if self._pool.is_over else ():
            thread.join()

    def _count_due(self) -> int:
        if self._is_urgent or self.is_shared or len(self._receivers) != 1:
            return _MOST_REQUESTS
        return min(self._pool.count_wanted(), _MOST_REQUESTS)

    def _take_due(self) -> list[Request]:
        count, was_urgent = self._count_due(), self._is_urgent
        if was_urgent:
            self._is_urgent = False  # clear it first: a caller appends, and then sets it
        taken = self._take_requests(count)
        if was_urgent and self._requests:
            self._is_urgent = True
        return taken

    def _run(self) -> None:
        pool, requests, may_gather, error = self._pool, self._requests, False, None
        try:
            self._start("callq-finalizers", self._post_for_the_dropped)
            notices: list[Notice] = []
            while not pool.is_over:
                # Set the flag, then read the deque. A caller appends, then reads the flag.
                self._asleep, self._loan = True, (loan := pool.lend())
                timeout = 0.0 if requests and self._count_due() else pool.seconds_until_due()
                # Deliver just before waiting, so that a woken caller finds the GIL free.
                self._deliver(notices)
                notices.clear()
                if timeout != 0 and may_gather and pool.is_well_supplied():
                    sleep(_GATHER_SECONDS)
                events = pool.backend.poll(timeout)
                self._asleep, self._loan = False, None
                if loan is not None:
                    pool.end_loan(loan)
                taken = self._take_due() if requests else ()
                # After any other request, a caller may be waiting for an answer.
                may_gather = not taken or type(taken[-1]) is Submit
                notices = pool.step(events, taken)
                del events, taken, loan  # or a large value would stay alive until the next step
            self._deliver(notices)
        except BaseException as fault:
            logging.getLogger("callq").error("a queue stopped on an internal error", exc_info=True)
            error = fault
        self._dropped.put(None)
        self._close(pool, error)


class InlineMailbox(Mailbox):
    """Runs the pool, and so the tasks, in whichever thread posts. It starts no thread.

    Here a Ctrl-C can land in the pool's own code. The pool then forgets its tasks and keeps its
    worker, and the clients end whatever they were waiting for.
    """

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool
        self._lock = threading.RLock()
        self._stepping: int | None = None  # the id of the thread that is in `_step`
        self._poller: dict[None, list[int]] = {}  # the polling call's ticket, set by `setdefault`
        self._posted = False
        self._closed = False

    def open(self) -> None:
        self._pool.backend.open()

    def start(self) -> None:
        self.post(self._requests.pop())

    def post(self, request: Request) -> None:
        if self._stepping == threading.get_ident():  # a signal handler, or a finalizer
            self.post_quietly(request)
            return
        ticket = [threading.get_ident()]
        try:
            self.post_quietly(request)
            self._drive(ticket)
        except BaseException:
            self._recover(ticket)
            raise

    def post_when_dropped(self, watched: object, request: Request) -> Watch:
        watch = super().post_when_dropped(watched, request)
        if type(request) is Withdraw:  # or a stream that was left would wait for the next request
            watch.prompt = weakref.ref(watched, lambda _: self.post(request))
        return watch

    def is_own_thread(self) -> bool:
        return self._stepping == threading.get_ident()

    def is_busy_here(self) -> bool:
        return self.is_own_thread() or self._poller.get(None) == [threading.get_ident()]

    def _drive(self, ticket: list[int]) -> None:
        """Poll and step until nothing is left, unless another thread or an outer call does."""
        receivers = list(self._receivers.values())
        holding(self._lock, self._step, ())
        self._posted = True
        while self._posted and not self._closed and self._poller.setdefault(None, ticket) is ticket:
            self._posted = False
            wait = self._pool.seconds_until_due()  # until a retry, since nothing else wakes us
            events = self._pool.backend.poll(wait or 0.0)
            holding(self._lock, self._step, events)
            self._posted |= bool(events or self._requests) or wait is not None
            del self._poller[None]
            _catch_up(receivers)  # a callback may submit, and wait for the result
        _catch_up(receivers)

    def _step(self, events: Sequence[Event]) -> None:
        """Call with the lock held."""
        self._stepping = threading.get_ident()
        while not self._dropped.empty():
            if (watch := self._watches.pop(id(self._dropped.get()), None)) is not None:
                self._requests.append(watch.request)
        if not self._closed:
            self._deliver(self._pool.step(events, self._take_requests()))
        if self._pool.is_over and self._receivers:
            self._closed = True
            self._close(self._pool)
        self._stepping = None

    def _recover(self, ticket: list[int]) -> None:
        with self._lock:
            self._stepping = None
            if self._poller.get(None) is ticket:
                del self._poller[None]
            if not self._closed:
                self._deliver([*self._pool.recover(), *map(Reset, self._receivers)])
        self._drive(ticket)


def can_wait(request: Request) -> bool:
    """Whether no future and no caller awaits the request's outcome."""
    is_resource = type(request) is SetUp and request.task.kind == BUILD
    return is_resource or type(request) in (Join, Configure, Share, Resize)


def _catch_up(receivers: list[Receiver]) -> None:
    for receiver in receivers:
        receiver.catch_up()
