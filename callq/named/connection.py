"""A client's mailbox, when its pool is in another process.

Callers post as they always do. One thread owns everything else: it finds or starts the pool, writes
the requests, and reads the notices. It connects when a request first needs the pool, which is at
once in the process that made the queue, and at the next use after a fork or the pool's death.
"""

import logging
import selectors
import socket
import threading
from collections import deque
from typing import Any, get_args

from callq.errors import CallqError, WorkerCrashed, WorkerStartError, describe
from callq.named import folders, joining
from callq.named.history import History
from callq.named.messages import Hello, Line, Plan, Welcome, encode
from callq.pool import BackgroundMailbox
from callq.wire import notices, requests
from callq.wire.notices import Ended, Notice
from callq.wire.requests import Submit

_MOST_REQUESTS = 2000  # in one message
_ENDINGS = requests.Close, requests.Terminate
_QUESTIONS = get_args(requests.Question)
# No pool is started just to hear one of these.
_IDLE = {
    *_ENDINGS,
    *(
        requests.Share,
        requests.Unshare,
        requests.Release,
        requests.CloseSession,
        requests.Congested,
    ),
    *(requests.Withdraw, requests.Abandon, requests.Taken, requests.Hurry, requests.GetTask),
}


class Connection(BackgroundMailbox):
    def __init__(self, plan: Plan, initializer: bytes) -> None:
        """`initializer` is the signature of that call."""
        super().__init__(self._rouse)
        self._name, self._history = plan.name, History()
        self._membership = joining.Membership(plan, initializer)
        self._begin()

    def _begin(self) -> None:
        self.is_running, self._asleep, self._threads = False, True, []
        self._only_one = threading.Lock()
        self._line: Line | None = None
        self._mask = 0  # what the selector waits for on it
        self._pid = self._crashes = 0  # the pool's
        self._unfinished: dict[int, int] = {}  # what the pool has: how many tasks or items, by id
        self._questions: set[int] = set()
        self._is_closing = False

    def open(self) -> None:
        folders.check(folders.users_folder())

    def after_fork(self) -> bool:
        for request in self._requests:
            self._history.note(request)
        self._requests = deque()
        if self.is_running:
            self._close_descriptors()
        self._begin()
        return True

    def _rouse(self) -> None:
        if not self.is_running:  # a fork starts no thread until it uses the queue
            self.start()
            return
        try:  # noqa: SIM105, which costs as much as the write
            self._bell.send(b"\0")
        except OSError:  # it is full, or closed
            pass

    def join(self) -> None:
        for thread in self._threads if not self._receivers else ():
            thread.join()

    # In its own thread.

    def _run(self) -> None:
        if not self._only_one.acquire(blocking=False):
            return
        error = None
        try:
            self._bell, self._ringing = socket.socketpair()
            self._bell.setblocking(False)
            self._selector = selectors.DefaultSelector()
            self._selector.register(self._ringing, selectors.EVENT_READ)
            self.is_running = True
            self._start("callq-finalizers", self._post_for_the_dropped)
            while self._line is not None or not self._is_closing:
                self._step()
        except BaseException as fault:
            logging.getLogger("callq").error("a queue stopped on an internal error", exc_info=True)
            error = fault
        self._dropped.put(None)
        try:
            self._close_descriptors()
            self._membership.leave()
        finally:
            self._watches.clear()
            self._history = History()
            self._tell(notices.Closed(0, self._crashes, error))
            self._receivers.clear()

    def _close_descriptors(self) -> None:
        for each in (self._selector, self._bell, self._ringing):
            each.close()
        if self._line is not None:
            self._line.socket.close()

    def _step(self) -> None:
        # The flag first and the deque second; a caller does the two the other way round.
        self._asleep = True
        ready = self._selector.select(0 if self._requests else None)
        self._asleep = False
        try:
            for key, mask in ready:  # first, so that nothing is written to a pool that has died
                if key.fileobj is self._ringing:
                    self._ringing.recv(4096)
                elif self._line is not None:
                    if mask & selectors.EVENT_WRITE:
                        self._flush(self._line)
                    if mask & selectors.EVENT_READ:
                        self._hear(self._line.read())
            if self._requests:
                self._send()
        except (EOFError, ConnectionError):
            self._lose(WorkerCrashed(self._membership.describe_death(self._pid), pid=self._pid))

    # Out.

    def _send(self) -> None:
        waiting, unfinished, batch = self._requests, self._unfinished, list[Any]()
        error = None
        for _ in range(min(len(waiting), _MOST_REQUESTS)):
            request = waiting[0]  # left there until it is noted, in case of a fork
            if (
                self._line is None
                and not error
                and not self._is_closing
                and type(request) not in _IDLE
            ):
                batch, error = self._connect(request)
            if type(request) is Submit:
                unfinished[request.id] = 1 if request.items is None else request.items.size
                batch.append(request)
            else:
                batch += self._note(request)
            waiting.popleft()
        if self._line is None:
            self._lose(error)
        elif batch:
            self._line.unsent += encode(batch)
            self._flush(self._line)

    def _note(self, request: Any) -> list[Any]:
        """Returns what the pool should hear of it."""
        self._history.note(request)
        self._is_closing |= type(request) in _ENDINGS
        match request:
            case requests.SetUp() | requests.Swap():
                self._unfinished[request.task.id] = 1
                self._membership.note_imports()
            case requests.AwaitReady() | requests.GetStack() | requests.Abandon():
                self._unfinished.setdefault(request.id, 1)
            case requests.Release():
                self._tell(notices.Released(0, request.id))
                return [] if self._history.holds(request.key) else [request]
            case requests.Terminate():
                return [requests.Leave(0)]
            case requests.Join():
                return []
            case _ if isinstance(request, _QUESTIONS):
                self._questions.add(request.id)
        return [request]

    def _flush(self, line: Line) -> None:
        line.flush()
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if line.unsent else 0)
        if wanted != self._mask:
            self._mask = self._selector.modify(line.socket, wanted).events

    def _connect(self, request: Any) -> tuple[list[Any], BaseException | None]:
        """Returns what to send first, or why there is no pool."""
        history = self._history
        if type(request) is requests.Join:
            history.note(request)
            self._membership.failure = request.failure
        try:
            hello = Hello(0, history.settings, list(history.shares))
            line, said = self._membership.join(history.first_step, hello)
        except (CallqError, OSError) as cause:
            error = WorkerStartError(f"the pool {self._name!r} could not start: {describe(cause)}")
            error.__cause__ = cause
            return [], error
        self._line, self._mask = line, selectors.EVENT_READ
        line.socket.setblocking(False)
        self._selector.register(line.socket, self._mask)
        welcome: Welcome = said[0]
        self._pid = welcome.pid
        self._hear([notices.Resized(0, welcome.size), *said[1:]])
        return [*(history.shares[id] for id in welcome.missing), *history.setups.values()], None

    # In.

    def _hear(self, said: list[Any]) -> None:
        (receiver,), unfinished = self._receivers.values(), self._unfinished
        for notice in said:
            if type(notice) is Ended:
                left = unfinished.pop(notice.id, 0)
                if notice.items is not None and left > len(notice.items):
                    unfinished[notice.id] = left - len(notice.items)
                if self._history.setups:
                    self._history.note_end(notice.id, notice.cause is not None)
            elif type(notice) is notices.Answer:
                self._questions.discard(notice.id)
            elif type(notice) is notices.Released:
                self._history.forget(notice.id)
            elif type(notice) is notices.Closed:
                self._crashes, self._is_closing = notice.crashes, True
                self._lose(None)
                return
            receiver.receive(notice)

    def _lose(self, error: BaseException | None) -> None:
        """There is no pool any more, so nothing that it was asked will be answered."""
        if (line := self._line) is not None:
            self._line = None
            self._selector.unregister(line.socket)
            line.socket.close()
        if error is not None or self._unfinished:
            self._tell(notices.Aborted(0, list(self._unfinished), error))
        for id in self._unfinished:
            self._history.forget(id)
        for id in self._questions:
            self._tell(notices.Answer(0, id, None))
        self._unfinished, self._questions = {}, set()

    def _tell(self, notice: Notice) -> None:
        for receiver in self._receivers.values():
            receiver.receive(notice)
