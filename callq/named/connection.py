"""A client's mailbox, when its pool is in another process.

Callers post as they always do. One thread owns everything else: it connects to the pool, writes
the requests, and reads the notices. It connects when a request first needs the pool, which is at
once in the process that made the queue, and at the next use after a fork or the pool's death.

How it gets to its pool is in `joining.py` for a named queue, and in `dialling.py` for `connect`.

Under gevent its threads are greenlets, which come along into a fork. In the fork they share nothing
with the new threads, and the old connection thread stops as soon as it finds that it has been
replaced.
"""

import logging
import queue
import selectors
import socket
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from math import inf
from typing import Any

from callq import children
from callq.errors import CallqError, WorkerCrashed, WorkerStartError
from callq.named.endpoint import Endpoint, Handshake, Shortcut
from callq.named.history import History
from callq.named.messages import Welcome, encode
from callq.named.outstanding import LATE_SECONDS, Outstanding, overdue
from callq.pool import BackgroundMailbox
from callq.wire import notices, requests
from callq.wire.notices import Ended, Notice
from callq.wire.requests import Submit

_MOST_REQUESTS = 2000  # in one message
_STALL_SECONDS = 1.5  # without a sign of life from the pool, while a caller waits for an answer
# No pool is started just to receive one of these requests.
_NEED_NO_POOL = {
    requests.Abandon,
    requests.Close,
    requests.CloseSession,
    requests.Congested,
    requests.GetTask,
    requests.Hurry,
    requests.Release,
    requests.Share,
    requests.Taken,
    requests.Terminate,
    requests.Unshare,
    requests.Withdraw,
}


class Connection(BackgroundMailbox):
    def __init__(self) -> None:
        super().__init__(self._wake_thread)
        self._history = History()
        self._begin()

    def _begin(self) -> None:
        """Set the state that each process has for itself. A fork calls this again."""
        self.is_running, self._asleep, self._threads = False, True, []
        self._thread_lock = threading.Lock()
        self._wake_writer: socket.socket | None = None
        self._endpoint: Endpoint | None = None
        self._shortcut: Shortcut | None = None
        self._outstanding = Outstanding()
        self._mask = 0  # the events that the selector waits for on the endpoint
        self._pid = self._crashes = 0  # the pool's pid, and its count of crashed workers
        self._is_closing = False
        self._alive_at, self._is_stalled = 0.0, False  # the pool's last sign of life
        self._reconnect_at = inf  # when to reconnect even if no request needs the pool

    # What a subclass provides. All are called in the connection's thread.

    @abstractmethod
    def _join(self, on_wait: Callable[[], None]) -> Handshake:
        """Reach the pool, or raise CallqError or OSError. Call `on_wait` often; it may raise."""

    @abstractmethod
    def _explain(self, cause: Exception) -> str:
        """The message for a failure of `_join`."""

    @abstractmethod
    def _on_welcome(self, welcome: Welcome) -> list[Any]:
        """Returns the first requests to send."""

    @abstractmethod
    def _on_disconnect(self) -> str:
        """Returns a description of how the pool was lost."""

    @abstractmethod
    def _leave(self) -> None: ...

    def _needs_pool(self, request: Any) -> bool:
        return type(request) not in _NEED_NO_POOL

    def _on_other_notice(self, notice: Any) -> None:
        """Look at a notice. The client gets it next, and ignores kinds that it does not know."""

    # In the caller's threads.

    def start(self) -> None:
        try:
            if type(self._dropped) is not queue.SimpleQueue:  # our waits would stop every greenlet
                raise CallqError(
                    "gevent patched this process after callq was imported. Call "
                    "gevent.monkey.patch_all() first: with gunicorn --preload, in gunicorn.conf.py"
                )
            super().start()
            # A fork must meet no greenlet that is half started.
            while self._wake_writer is None and self._receivers and not self.is_own_thread():
                time.sleep(0.0005)
        except BaseException:
            self._asleep = True  # so that the next request tries again
            raise
        self.is_running = True

    def submit(self, request: Submit) -> None:
        # The task must not overtake a request. The thread ends a shortcut before it takes any.
        if (shortcut := self._shortcut) is None or self._requests or not shortcut.take(request):
            self.post(request)

    def is_stalled(self, asked_at: float) -> bool:
        if time.monotonic() > max(asked_at, self._alive_at) + _STALL_SECONDS:
            self._is_stalled = True  # so that later callers need not wait as long
        return self._is_stalled

    def _wake_thread(self) -> None:
        if self._wake_writer is None:  # a fork starts no thread until it uses the queue
            self.start()
            return
        try:  # noqa: SIM105, which costs as much as the write
            self._wake_writer.send(b"\0")
        except OSError:  # the socket is full, or closed
            pass

    def after_fork(self) -> bool:
        for request in self._requests:
            self._history.note(request)
        self._requests, watches = deque(), self._watches
        self._watches, self._dropped = {}, type(self._dropped)()
        for watch in watches.values():
            if (watched := watch()) is None:
                self._requests.append(watch.request)
            else:
                self.post_when_dropped(watched, watch.request)
        self._begin()
        return True

    def join(self) -> None:
        for thread in self._threads if not self._receivers else ():
            if thread.is_alive():
                thread.join()

    # In the connection's thread.

    def _run(self) -> None:
        if not self._thread_lock.acquire(blocking=False):
            return
        error = None
        try:
            self._start("callq-finalizers", self._post_for_the_dropped)
            self._open_descriptors()
            while self.is_own_thread() and (self._endpoint is not None or not self._is_closing):
                self._step()
        except BaseException as fault:
            error = fault
        if not self.is_own_thread():
            threading.Event().wait()  # in a fork, `threading` would fail at this greenlet's end
        self._end(error)

    def _open_descriptors(self) -> None:
        with children.no_forks:
            self._selector = children.private(selectors.DefaultSelector())
            writer, self._wake_reader = map(children.private, socket.socketpair())
        writer.setblocking(False)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._wake_writer = writer

    def _end(self, error: BaseException | None) -> None:
        self._dropped.put(None)
        try:
            if error is not None:
                log = logging.getLogger("callq")
                log.error("a queue stopped on an internal error", exc_info=error)
            self._hang_up()
            for each in (
                (self._selector, self._wake_writer, self._wake_reader) if self._wake_writer else ()
            ):
                each.close()
            self._leave()
        finally:
            self._watches.clear()
            self._requests.clear()
            self._history.clear()
            self._notify(notices.Closed(0, self._crashes, error))
            self._receivers.clear()

    def _step(self) -> None:
        endpoint, due = (
            self._endpoint,
            max(self._outstanding.next_overdue(), self._alive_at + LATE_SECONDS),
        )
        wake_at = min(due, self._reconnect_at)
        timeout = None if wake_at == inf else min(wake_at - time.monotonic(), 86400.0)
        shortcut = (
            None
            if endpoint is None or endpoint.unsent
            else Shortcut(endpoint.socket, self._wake_thread, due)
        )
        # Set the flag, then check the deque. A caller does the reverse, so no wake-up is missed.
        self._asleep, self._shortcut = True, shortcut
        ready = self._selector.select(0 if self._requests else timeout)
        self._asleep, self._shortcut = False, None
        if shortcut and (task := shortcut.end()):
            self._outstanding.note_task(task)
        else:
            task = None
        is_lost = not self._serve(ready)  # first, so that nothing is written to a dead pool
        # If the reply came before the caller returned from its write, there is no need to wait.
        if shortcut and task and task.id in self._outstanding.tasks and not shortcut.finish():
            del self._outstanding.tasks[task.id]
            self._requests.appendleft(task)
        if is_lost:
            self._disconnect(WorkerCrashed(self._on_disconnect(), pid=self._pid))
        # Check the socket again, since this process may be the one that was stopped.
        elif due <= time.monotonic() and not self._selector.select(0):
            self._end_overdue()
        if self._requests:
            self._send()
        elif (
            self._endpoint is None
            and not self._is_closing
            and self._reconnect_at <= time.monotonic()
        ):
            self._connect()

    def _end_overdue(self) -> None:
        if (now := time.monotonic()) >= self._alive_at + LATE_SECONDS:
            for notice in self._outstanding.take_overdue(now):
                self._notify(notice)

    def _mark_alive(self) -> None:
        self._alive_at, self._is_stalled = time.monotonic(), False

    def _serve(self, ready: list[tuple[selectors.SelectorKey, int]]) -> bool:
        """Returns False if the pool has gone."""
        for key, mask in ready:
            if key.fileobj is self._wake_reader:
                self._wake_reader.recv(4096)
            elif self._endpoint is not None:
                self._mark_alive()
                if mask & selectors.EVENT_WRITE:
                    self._flush(self._endpoint)
                try:
                    received = self._endpoint.read() if mask & selectors.EVENT_READ else []
                except (EOFError, ConnectionError):
                    return False
                if not self._receive(received):
                    return False
        return True

    # Sending.

    def _send(self) -> None:
        waiting, error = self._requests, None
        count = min(len(waiting), _MOST_REQUESTS)
        if self._endpoint is None and (self._is_closing or not self._needs_pool(waiting[0])):
            count = 1
        elif self._endpoint is None:
            error = self._connect()
        batch: list[Any] = []
        for _ in range(count):
            request = waiting[0]  # left there until it is noted, in case of a fork
            if type(request) is Submit:
                self._outstanding.note_task(request)
                batch.append(request)
            else:
                batch += self._note(request)
            waiting.popleft()
        if self._endpoint is None:
            self._disconnect(error)
        else:
            self._endpoint.unsent += encode(batch) if batch else ()
            self._flush(self._endpoint)
            # This client is behind, not the pool.
            if count == _MOST_REQUESTS and not self._endpoint.unsent:
                self._mark_alive()

    def _note(self, request: Any) -> list[Any]:
        """Record a request. Returns what to send to the pool for it."""
        self._history.note(request)
        self._outstanding.note(request)
        match request:
            case requests.Join():  # `Hello` carried its settings
                return []
            case requests.Swap():
                return [*self._note_releases(), request]
            case requests.Release():
                self._notify(notices.Released(0, request.id))
                return [] if self._history.holds(request.key) else [request]
            case requests.Close():
                self._is_closing = True
            case requests.Terminate():
                self._is_closing = True
                return [requests.Leave(0)]
        return [request]

    def _note_releases(self) -> list[Any]:
        """A resource that has been dropped must not stand in the way of a later swap."""
        dropped = [watch.request for watch in self._watches.copy().values() if watch() is None]
        # The deque is read second, since a request is posted before its watch is removed.
        releases = [x for x in (*dropped, *self._requests.copy()) if type(x) is requests.Release]
        return [sent for each in releases for sent in self._note(each)]  # the pool ignores repeats

    def _flush(self, endpoint: Endpoint) -> None:
        endpoint.flush()
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if endpoint.unsent else 0)
        if wanted != self._mask:
            self._mask = self._selector.modify(endpoint.socket, wanted).events

    def _connect(self) -> BaseException | None:
        """Returns why there is no pool, if there is none."""
        history, expired, self._reconnect_at = self._history, set[int](), inf

        def keep_deadlines() -> None:
            if not self.is_own_thread():
                raise SystemExit
            for request in self._requests.copy():
                task: Any = getattr(request, "task", request)
                is_late = type(task) is Submit and (task.expires or inf) < time.monotonic()
                if is_late and task.id not in expired:
                    expired.add(task.id)
                    self._notify(overdue(task))

        if self._requests and type(self._requests[0]) is requests.Join:
            history.note(self._requests[0])
        try:
            endpoint, received = self._join(keep_deadlines)
        except (CallqError, OSError) as cause:
            if not self.is_own_thread():
                raise SystemExit from None
            error = WorkerStartError(self._explain(cause))
            error.__cause__ = cause
            return error
        if not self.is_own_thread():
            endpoint.socket.close()
            raise SystemExit
        welcome: Welcome = received[0]
        endpoint.socket.setblocking(False)
        endpoint.unsent += encode([*self._on_welcome(welcome), *history.replay(welcome.missing)])
        self._mask = self._selector.register(endpoint.socket, selectors.EVENT_READ).events
        self._endpoint, self._pid = endpoint, welcome.pid
        self._mark_alive()
        self._flush(endpoint)
        if not any(type(each) is requests.Resize for each in self._requests.copy()):
            self._notify(notices.Resized(0, welcome.size))
        if not self._receive(received[1:]):
            self._hang_up()
            return WorkerStartError(self._on_disconnect())
        return None

    # Receiving.

    def _receive(self, received: list[Any]) -> bool:
        """Returns False if the pool has closed this client unasked."""
        (receiver,), history = self._receivers.values(), self._history
        for notice in received:
            if type(notice) is Ended:
                self._outstanding.note_end(notice)
                if history.swaps:
                    history.note_end(notice)
            elif type(notice) is notices.Answer:
                self._outstanding.note_answer(notice)
            elif type(notice) is notices.Released:
                history.forget(notice.id)
            elif type(notice) is notices.Closed:
                self._crashes = notice.crashes
                if self._is_closing:
                    self._disconnect(None)
                return self._is_closing
            else:
                self._on_other_notice(notice)
            receiver.receive(notice)
        return True

    def _disconnect(self, error: BaseException | None) -> None:
        """Hang up, and end every request that the pool has not answered."""
        self._hang_up()
        self._mark_alive()
        for id in self._outstanding.tasks:
            self._history.forget(id)
        for notice in self._outstanding.give_up(error):
            self._notify(notice)

    def _hang_up(self) -> None:
        if (endpoint := self._endpoint) is not None:
            self._endpoint = None
            self._selector.unregister(endpoint.socket)
            endpoint.socket.close()

    def _notify(self, notice: Notice) -> None:
        for receiver in self._receivers.values():
            receiver.receive(notice)
