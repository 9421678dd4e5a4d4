"""Tasks that have futures among their arguments, and wait in the client for those to end.

Such a task is packed at `submit` like any other, with a mark in the place of each future, and gets
its seed and its deadline then. Only its request is held back. Each input's result is packed as it
comes (`inputs.py`), once for all that await it, and the request is posted with the last. The pool
sees an ordinary task.

One thread does the posting, and keeps the deadlines. An input that ends only appends to its queue,
so a chain needs no recursion. A caller's part is to add a task, or to take one away. A lock keeps
both from happening in the middle of a posting.

What must not overtake a held task waits here too: the later tasks of its session, and the closing
of that session or of the queue.
"""

import heapq
import threading
from collections import deque
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any
from weakref import proxy

from callq.locks import holding
from callq.queue.executors import run_quietly
from callq.queue.inputs import Input, outcome_of, refusal_of
from callq.shipping import resources
from callq.wire import messages, requests
from callq.wire.notices import Cause, Ended
from callq.wire.requests import Request, Submit, Terms

if TYPE_CHECKING:
    from callq.queue.calls import Call
    from callq.queue.client import Client
    from callq.shipping.calls import Packed


class Dependent:
    """One task, from its `submit` until its request is posted."""

    is_hurried = False

    def __init__(self, call: "Call", request: Submit, inputs: Iterable[Any], view: object) -> None:
        self.call, self.request = call, request
        self.awaited: dict[int, Future[Any]] = {id(each): each for each in inputs}
        self.results: dict[int, Any] = dict.fromkeys(self.awaited)  # in the order of their marks
        self.view = view  # keeps the queue or session open until this is posted

    def take(self, future: Future[Any], result: "Packed") -> None:
        del self.awaited[id(future)]
        self.results[id(future)] = result

    def fail(self, error: BaseException | None) -> None:
        self.call.fail(error, monotonic() - self.request.at)

    def expire(self) -> None:
        request, waited = self.request, monotonic() - self.request.at
        items = request.items and range(request.items.size)
        self.call.on_end(Ended(request.client, request.id, Cause.EXPIRED, None, items, waited))

    def complete(self) -> Submit:
        """The finished request, with the inputs' results after its own frames."""
        request, results = self.request, self.results.values()
        if not results:
            return request
        inputs = [(body, len(frames)) for body, frames, _, _ in results]
        if request.kind == messages.BATCH:
            request.call = *request.call[:2], (request.call[2], inputs)
        else:
            request.call = request.call, inputs
        request.frames = [*request.frames, *(x for _, frames, _, _ in results for x in frames)]
        request.shared = [*request.shared, *(x for _, _, shared, _ in results for x in shared)]
        self.call.kept = [*self.call.kept, *(x for *_, kept in results for x in kept)]
        request.uses = resources.keys_among(self.call.kept)
        return request


class Dependents:
    """The tasks of one client that wait for futures, or behind such a task in a session.

    Attributes:
        held: By the id of each task whose request is still to be posted.
        by_session: For each session with such a task: what is to be posted for it, in order.
    """

    def __init__(self, client: "Client") -> None:
        self._client: Client = proxy(client)  # so that a closed queue is freed at once
        self.held: dict[int, Dependent] = {}
        self.by_session: dict[Hashable, deque[Dependent | Request]] = {}
        self.threads: list[threading.Thread] = []
        self._inputs: dict[int, Input] = {}  # by the id of the input's future
        self._closing: list[Request] = []
        self._lock, self._serving_lock = threading.RLock(), threading.Lock()
        self._events: SimpleQueue[Dependent | Input | None] = SimpleQueue()
        self._is_closed = False
        # Only the posting thread uses these.
        self._deadlines: list[tuple[float, int]] = []  # a heap, with stale entries
        self._has_posted = False

    # In the caller's threads.

    def submit(self, call: "Call", request: Submit, inputs: Iterable[Any], view: object) -> None:
        """Post or hold a task. Results that exist already are copied now, like any argument."""
        task = Dependent(call, request, inputs, view)
        for future in list(task.awaited.values()):
            if not future.done():
                if (refusal := refusal_of(future)) is not None:
                    return task.fail(refusal)
            elif isinstance(outcome := outcome_of(future, self._client.sender), tuple):
                task.take(future, outcome)
            else:
                return task.fail(outcome)
        if not task.awaited and not self.is_session_blocked(request.terms):
            return call.post(task.complete())
        if request.terms.refusable and request.items is None:
            self._client.refuse_if_full()
        return call.post(request, partial(self._hold, task))

    def is_session_blocked(self, terms: Terms) -> bool:
        return _session_of(terms) in self.by_session

    def _hold(self, task: Dependent) -> None:
        for each in holding(self._lock, self._add, task):
            each.catch_up()

    def _add(self, task: Dependent) -> list[Input]:
        if self._is_closed:  # the client has ended, and aborts every registered call
            return []
        if not any(map(threading.Thread.is_alive, self.threads)):
            serve = partial(self._serve, task.call.client)
            self.threads.append(threading.Thread(target=serve, name="callq-inputs", daemon=True))
            self.threads[-1].start()
        self._events.put(task)  # first, so that the thread sees a task that is half added
        self.held[task.call.id] = task
        if (session := _session_of(task.request.terms)) is not None:
            self.by_session.setdefault(session, deque()).append(task)
        for key, future in task.awaited.items():
            if key not in self._inputs:
                self._inputs[key] = Input(future, self._client.sender, self._events.put)
            self._inputs[key].task_ids[task.call.id] = None
        return [self._inputs[key] for key in task.awaited]

    def delays(self, request: Request) -> bool:
        """Apply a request to the held tasks. Returns whether it has to wait for them."""
        return holding(self._lock, self._delays, request)

    def _delays(self, request: Request) -> bool:
        match request:
            case requests.Withdraw(_, ids):
                self._withdraw(ids)
            case requests.Abandon(_, id):
                self._withdraw([id])
            case requests.Hurry(_, ids):
                for task in filter(None, map(self.held.get, ids)):
                    task.is_hurried = True
            # After an error, the code that was to end an input may never run.
            case requests.Terminate() | requests.Close(cancel=True) | requests.Close(failed=True):
                self._withdraw(list(self.held))
            case requests.Close() if self.held:
                self._closing.append(request)
                return True
            case requests.CloseSession(_, name) | requests.CloseKey(_, name) if (
                name in self.by_session
            ):
                self.by_session[name].append(request)
                return True
        return False

    def _withdraw(self, ids: Iterable[int]) -> None:
        """Drop held tasks. The pool ends an abandoned id that it does not know as cancelled."""
        for task in filter(None, map(self.held.get, ids)):
            self._events.put(task)
            self._client.mailbox.post_quietly(requests.Abandon(self._client.id, task.call.id))
            del self.held[task.call.id]

    def close(self) -> None:
        """Stop the posting thread, since the client has ended."""
        with self._lock:
            self._is_closed = True
        self._events.put(None)
        for thread in filter(threading.Thread.is_alive, self.threads):
            if thread is not threading.current_thread():
                thread.join()

    # In the posting thread.

    def _serve(self, client: "Client") -> None:
        if not self._serving_lock.acquire(blocking=False):  # a Ctrl-C hid a thread's start
            return
        while not self._is_closed:
            run_quietly(self._step)
            run_quietly(client.catch_up)
        self.held.clear()
        self.by_session.clear()
        while self._inputs:
            self._inputs.popitem()[1].close()

    def _step(self) -> None:
        seconds = self._deadlines[0][0] - monotonic() if self._deadlines else 3600
        with suppress(Empty):
            event = self._events.get(timeout=min(max(seconds, 0), 3600))
            if isinstance(event, Dependent):
                self._review(event)
            elif event is not None and event.future is not None:
                self._deliver_input(event)
        while self._deadlines and self._deadlines[0][0] <= monotonic():
            task = self.held.get(heapq.heappop(self._deadlines)[1])
            if task is not None and self._remove(task):
                task.expire()
        if self._closing and not self.held:
            self._post(self._closing.pop())
        if self._has_posted:
            self._has_posted = False
            # This withdraws nothing, and only wakes the pool. That must happen outside the lock,
            # since an inline queue then runs its tasks in this thread.
            self._client.post(requests.Withdraw(self._client.id, ()))

    def _review(self, task: Dependent) -> None:
        """Handle a task that was just added, or was withdrawn."""
        with self._lock:
            is_held = task.call.id in self.held
        if not is_held:
            self._remove(task)
            return
        if (expires := task.request.expires) is not None:
            if len(self._deadlines) > 2 * len(self.held):
                self._deadlines = sorted(each for each in self._deadlines if each[1] in self.held)
            heapq.heappush(self._deadlines, (expires, task.call.id))
        if (key := task.request.terms.key) is not None:
            self._post(requests.KeepKey(self._client.id, key.name, True))
        self._advance(task)

    def _deliver_input(self, ended: Input) -> None:
        future, outcome = ended.future, ended.outcome()
        with self._lock:
            tasks = list(filter(None, map(self.held.get, ended.task_ids)))
            if self._inputs.get(id(future)) is ended:
                del self._inputs[id(future)]
        ended.close()
        for task in tasks:
            if isinstance(outcome, tuple):
                task.take(future, outcome)
                self._advance(task)
            elif self._remove(task):
                task.fail(outcome)

    def _remove(self, task: Dependent) -> bool:
        """Drop a task that will never be posted. Returns whether its call must still be ended."""
        unwanted = []
        with self._lock:
            was_held = self.held.pop(task.call.id, None) is not None
            for key in task.awaited.keys() & self._inputs.keys():
                self._inputs[key].task_ids.pop(task.call.id, None)
                unwanted += [] if self._inputs[key].task_ids else [self._inputs.pop(key)]
        for each in unwanted:
            each.close()
        task.awaited.clear()
        task.results.clear()
        self._advance(task)
        return was_held

    def _advance(self, task: Dependent) -> None:
        """Post the task if nothing keeps it back, and then what has waited behind it."""
        terms = task.request.terms
        with self._lock:
            backlog = self.by_session.get(_session_of(terms)) or deque([task])
            while backlog and not (isinstance(backlog[0], Dependent) and backlog[0].awaited):
                self._post(backlog.popleft())
            if (
                not backlog
                and self.by_session.pop(_session_of(terms), None) is not None
                and terms.key
            ):
                self._post(requests.KeepKey(self._client.id, terms.key.name, False))

    def _post(self, item: Dependent | Request) -> None:
        client, self._has_posted = self._client, True
        if not isinstance(item, Dependent):
            client.mailbox.post_quietly(item)
        elif item.call.id in self.held:
            if client.max_pending is not None:  # the task was admitted at `submit`
                item.request.terms = replace(item.request.terms, refusable=False)
            client.mailbox.post_quietly(item.complete())
            # The pool ignored these requests if they came before the task, so repeat them.
            if item.is_hurried:
                self._post(requests.Hurry(client.id, [item.call.id]))
            for watch in item.call.watches:
                if watch() is None:
                    self._post(watch.request)
            del self.held[item.call.id]


def _session_of(terms: Terms) -> Hashable:
    return terms.session if terms.key is None else terms.key.name
