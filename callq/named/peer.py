"""One client's socket, in the pool's process.

A thread reads its requests and posts them, just as a caller's thread would. The pool's thread
writes the notices, and leaves what does not fit to another, so that a client who has stopped
reading delays nobody else.

Results wait for such a client without limit, and of a task's progress only the latest does. Once
too much output waits, the client counts as congested, and says so again each time that it reads.

A client of `callq pool` may have another monotonic clock, so its tasks' times are moved to ours.
Each `Tick` that comes back shows the difference to within a round trip. The estimate changes only
when it falls outside that range. So a stall at either end leaves the estimate alone, and it is
exactly 0 if both ends have the same clock. A client that leaves a `Tick` unanswered for long is
reported as `Silent` once a second, until it is `Back`.
"""

import itertools
import select
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any, cast

from callq.named.endpoint import Endpoint
from callq.named.messages import Back, Hello, Refusal, Silent, Tick, encode
from callq.named.slow_readers import STUCK_SECONDS
from callq.pool import Mailbox
from callq.wire import requests
from callq.wire.messages import LOG, PROGRESS, WARNING
from callq.wire.notices import Notice, Output, Reported
from callq.wire.requests import Submit

_HIGH_WATER = 1 << 22  # bytes of output that wait for a client, above which its tasks are paused
_MOST_NOTICES = 64  # how many held notices are encoded at a time
_TICK_SECONDS = 2.0


def in_thread(target: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=target, args=args, name="callq-socket", daemon=True).start()


class Peer:
    def __init__(
        self, endpoint: Endpoint, mailbox: Mailbox, admits: Callable[[Hello], bool]
    ) -> None:
        endpoint.socket.setblocking(False)  # macOS has no way to ask that of a single write
        self._endpoint, self._mailbox, self._admits = endpoint, mailbox, admits
        self._submit: Callable[[Submit], None] = mailbox.submit
        self._lock = threading.Lock()
        self._is_draining = False
        self._held: dict[Hashable, Notice] = {}  # notices that wait behind `unsent`, in order
        self._serials = itertools.count()
        self._output_bytes = 0  # bytes of output among the held notices
        self._reasons: set[str] = set()  # why the client counts as congested
        self._offset, self._tick_at = 0.0, inf  # our clock less the client's; the next `Tick`
        self._silent_at = inf  # when to report the client, if it has not answered the last `Tick`
        self._is_silent = False

    def read(self) -> None:
        """Post the client's requests until the socket ends, which raises."""
        (readable := select.poll()).register(self._endpoint.socket, select.POLLIN)
        while True:
            if (now := monotonic()) >= self._tick_at:
                self._tick_at, self._silent_at = inf, now + STUCK_SECONDS
                self.send([Tick(self._endpoint.client, now)])
            due = min(self._tick_at, self._silent_at)
            if readable.poll(None if due == inf else max(due - now, 0) * 1000):
                # No local holds the requests, which may be large, during the next wait.
                self._pass_on(self._endpoint.read())
            elif monotonic() >= self._silent_at:
                self._silent_at, self._is_silent = monotonic() + 1, True
                self._mailbox.post(cast(Any, Silent(self._endpoint.client)))

    def _pass_on(self, incoming: list[Any]) -> None:
        for request in incoming:
            if self._offset and type(task := getattr(request, "task", request)) is Submit:
                task.at += self._offset
                task.expires = task.expires and task.expires + self._offset
            if type(request) is Submit:
                self._submit(request)
            elif type(request) is Tick:
                least, most = request.pools - request.clients, monotonic() - request.clients
                self._offset = min(max(self._offset, least), most)
                self._tick_at, self._silent_at = monotonic() + _TICK_SECONDS, inf
                if self._is_silent:
                    self._is_silent = False
                    self._mailbox.post(cast(Any, Back(request.client)))
            elif type(request) is requests.Congested:
                with self._lock:
                    self._set_congested("its streams", request.congested)
            elif type(request) is Hello and not self._admits(request):
                self.send([Refusal(request.client)])
            else:
                if type(request) in (requests.Close, requests.Leave):
                    self._submit = self._mailbox.post  # so that the scheduler can refuse a late one
                self._mailbox.post(request)

    def send(self, notices: list[Any]) -> None:
        with self._lock:
            if self._is_draining:
                self._hold(notices)
                return
            self._endpoint.unsent += encode(notices)
            self._endpoint.flush()
            if self._endpoint.unsent:
                self._is_draining = True
                in_thread(self._drain)

    def _hold(self, notices: list[Notice]) -> None:
        for notice in notices:
            key: Hashable = next(self._serials)
            if type(notice) is Reported and notice.kind == PROGRESS:
                self._held.pop(key := ("progress", notice.id), None)
            self._held[key] = notice
            self._output_bytes += _output_bytes(notice)
        if self._output_bytes > _HIGH_WATER and "its socket" not in self._reasons:
            self._set_congested("its socket", True)

    def _drain(self) -> None:
        endpoint, posted_at = self._endpoint, monotonic()
        while True:
            with suppress(ValueError):  # the socket has been closed
                (writable := select.poll()).register(endpoint.socket, select.POLLOUT)
                if not writable.poll(1000):
                    continue
            with self._lock:
                if not endpoint.unsent:
                    keys = list(itertools.islice(self._held, _MOST_NOTICES))
                    notices = [self._held.pop(key) for key in keys]
                    self._output_bytes -= sum(map(_output_bytes, notices))
                    endpoint.unsent += encode(notices)
                endpoint.flush()
                is_done = not (endpoint.unsent or self._held)
                if "its socket" in self._reasons and (is_done or monotonic() > posted_at + 1):
                    posted_at = monotonic()
                    self._set_congested("its socket", not is_done)
                if is_done:
                    self._is_draining = False
                    return

    def _set_congested(self, reason: str, is_so: bool) -> None:
        (self._reasons.add if is_so else self._reasons.discard)(reason)
        self._mailbox.post(requests.Congested(self._endpoint.client, bool(self._reasons)))

    def close(self) -> None:
        self._mailbox.post(requests.Leave(self._endpoint.client))
        with self._lock:
            self._held.clear()
            self._reasons.clear()
            self._set_congested("its streams", False)
            self._endpoint.socket.close()


def _output_bytes(notice: Notice) -> int:
    if type(notice) is Output:
        return len(notice.data)
    return notice.size if type(notice) is Reported and notice.kind in (LOG, WARNING) else 0
