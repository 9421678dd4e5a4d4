"""Sessions: which worker has each one's state, and when that is freed or lost.

A session with no key is one client's, and keeps its worker until it is closed. One with a key is
opened by its first task, from any client, and freed once it has been unused for its `ttl`. It never
keeps a worker. If that worker goes, one task fails with `StateLost`, and the key then starts
afresh.
"""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace

from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.lifecycle import Lifecycle
from callq.scheduler.model import SessionRecord, Task, Worker
from callq.scheduler.state import State
from callq.wire import requests
from callq.wire.messages import FORGET
from callq.wire.notices import KeyChanged
from callq.wire.requests import SessionKey, Submit


class Sessions:
    def __init__(self, state: State, dispatcher: Dispatcher, lifecycle: Lifecycle) -> None:
        _, self._timers, self._stages, self._tasks, self._roster, self._actions = state
        self._dispatcher, self._lifecycle = dispatcher, lifecycle

    def open(self, client: int, id: int) -> int:
        """Open a session with no key, and return the index of its worker."""
        index = self._add(client, id, None, self._stages.resources).index
        self._lifecycle.review()
        return index

    def join(self, request: Submit, key: SessionKey) -> None:
        """Put a task in the session that has this key, opening one if there is none."""
        session = self._tasks.sessions_by_key.get(key.name)
        is_evicted = session and not session.closed and session.index >= self._roster.size
        # A busy key must not keep a worker that is to leave, nor an unused one a broken worker.
        if session and (is_evicted or _is_misplaced(session, request)):
            self.free(session)
        if session is None or session.closed:
            session = self._add(request.client, request.id, key, request.uses)
            session.lost = bool(is_evicted)
            self._set_key(session, key)
        elif session.key != key:
            self._set_key(session, key)
        if (batching := request.terms.batching) is not None:  # a batch has one session's state
            batching = batching._replace(key=b"%x %b" % (session.id, batching.key))
        terms = replace(request.terms, pin=session.index, session=session.id, batching=batching)
        request.terms = terms

    def restore_as_lost(self, request: requests.LostKeys) -> None:
        for id in request.closed:
            if (session := self._tasks.sessions.get(id)) and session.lost:
                self.free(session)
        for name, (id, ttl) in request.keys.items():
            if name not in self._tasks.sessions_by_key:
                self._tasks.sessions[id] = session = SessionRecord(request.client, id, 0, lost=True)
                self._set_key(session, SessionKey(name, ttl))

    def _set_key(self, session: SessionRecord, key: SessionKey) -> None:
        session.key, self._tasks.sessions_by_key[key.name] = key, session
        self._tasks.note_if_unused(session)  # the task that follows may be refused
        self._actions.append(KeyChanged(0, key.name, (session.id, key.ttl)))

    def _add(
        self, client: int, id: int, key: SessionKey | None, uses: Collection[Hashable]
    ) -> SessionRecord:
        index = self.choose_index(range(self._roster.size), uses)
        self._tasks.sessions[id] = session = SessionRecord(client, id, index, key)
        self._roster.place_session(session)
        return session

    def choose_index(self, indices: Iterable[int], uses: Collection[Hashable]) -> int:
        def load(index: int) -> tuple[bool, bool, int, bool]:
            lanes = self._stages.last.lanes.get(index, {}).values()
            return self._roster.load(index, sum(lane.count_orders() for lane in lanes), uses)

        return min(indices, key=load)

    # The end of a session.

    def close(self, request: requests.CloseSession) -> None:
        if (session := self._tasks.sessions.get(request.id)) and session.client == request.client:
            self.free(session)

    def close_key(self, request: requests.CloseKey) -> None:
        if session := self._tasks.sessions_by_key.get(request.name):
            self.free(session)

    def keep_key(self, request: requests.KeepKey) -> None:
        if session := self._tasks.sessions_by_key.get(request.name):
            others = session.keepers - {request.client}
            session.keepers = others | {request.client} if request.is_kept else others

    def expire(self, session: SessionRecord) -> None:
        if any(client in self._lifecycle.clients for client in session.keepers):
            self._tasks.note_if_unused(session)  # for another `ttl`
        else:
            self.free(session)

    def free(self, session: SessionRecord) -> None:
        """Close a session, and free its state now or once its tasks have ended."""
        session.closed, by_key = True, self._tasks.sessions_by_key
        if session.key and by_key.get(session.key.name) is session:
            del by_key[session.key.name]
            self._actions.append(KeyChanged(0, session.key.name, None))
        if session.unfinished or not self._tasks.sessions.pop(session.id, None):
            return
        self._timers.clear(session)
        self._roster.drop_session(session)
        if (worker := session.worker) is None:
            return
        if session.key is None:
            self._dispatcher.idle.pop(worker, None)  # so that its idle time starts now
        step = worker.steps[-1].request if worker.steps else None
        if step is not None and step.kind == FORGET and step.call[0] == "sessions":
            step.call[1].append(session.id)  # thousands of keys may expire together
        else:
            forget = Submit(session.client, 0, ("sessions", [session.id]), kind=FORGET)
            self._dispatcher.add_step(worker, forget)

    def lose(self, worker: Worker, running: list[Task]) -> None:
        """Mark a dead worker's sessions as lost, except keyed ones that had no state there yet."""
        reached = {task.request.terms.session for task in running}
        for session in (*worker.sessions, *worker.keyed):
            session.worker = None
            session.lost = session.key is None or session.has_state or session.id in reached
            if not session.lost and session.unfinished:
                self._roster.place_session(session)
            elif not session.lost:
                self.free(session)

    def fail_waiting(self, worker: Worker) -> None:
        """Fail the waiting tasks of lost sessions. Call this after the running tasks have ended."""
        for stage in self._stages.values() if worker.sessions or worker.keyed else ():
            for task in sorted(stage.waiting(worker.index), key=lambda task: task.place):
                if self._tasks.is_lost(task):
                    self._dispatcher.end_for_lost_state(task)
        worker.sessions.clear()
        worker.keyed.clear()


def _is_misplaced(session: SessionRecord, request: Submit) -> bool:
    """Whether nothing ties a session to its worker, where a factory that the task needs failed."""
    if session.has_state or session.unfinished or session.worker is None:
        return False
    return not session.worker.failed.keys().isdisjoint(request.uses)
