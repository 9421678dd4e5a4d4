"""Every unfinished task of the clients', from its admission to the one place where it ends."""

from collections.abc import Collection, Iterable

from callq.errors import ResourceError, SerializationError, TaskTimeout, WorkerCrashed
from callq.scheduler.backlog import PRIORITY_STEP
from callq.scheduler.events import Action
from callq.scheduler.model import (
    DELAYED,
    ENDED,
    SENT,
    USER,
    WAITING,
    Map,
    Policy,
    SessionRecord,
    StreamRecord,
    Task,
)
from callq.scheduler.stages import Stages
from callq.scheduler.timers import Alarm, Timers
from callq.wire.messages import CALL, STREAM, class_names
from callq.wire.notices import Cause, Ended, Reply, WorkerExit
from callq.wire.requests import NO_TERMS, Items, Submit

# The causes that stop a running task when it is withdrawn. Cancelling does not.
STOPS = Cause.INTERRUPTED, Cause.EXPIRED
FAILURES = {Cause.TIMED_OUT: class_names(TaskTimeout), Cause.CRASHED: class_names(WorkerCrashed)}
# A task with this error would fail in the same way again, perhaps after repeating all its work.
_NEVER_RETRIED = class_names(SerializationError)[0]
_LACKED_A_RESOURCE = class_names(ResourceError)[0]


class Tasks:
    def __init__(self, policy: Policy, stages: Stages, timers: Timers, actions: list[Action]):
        self._policy, self._stages, self._timers, self._actions = policy, stages, timers, actions
        self.by_id: dict[int, Task] = {}  # for a map, any one of its parts
        self.maps: set[Map] = set()
        self.sessions: dict[int, SessionRecord] = {}
        self.sessions_by_key: dict[str, SessionRecord] = {}  # the newest session for each key
        self.emptied_sessions: list[SessionRecord] = []  # closed, and their last task has ended
        self._places = 0

    def add(self, request: Submit, role: str = USER) -> Task:
        terms = request.terms
        task = self.by_id[request.id] = Task(request, self._stages.last.number, self._places, role)
        self._places += 1
        if terms is NO_TERMS and request.kind == CALL and not request.frames:
            return task
        if terms.priority:
            task.place -= terms.priority * PRIORITY_STEP
        if terms.session is not None:
            self._add_to_session(request, self.sessions[terms.session])
        # Not sent ahead: large data is costly to resend, and the rest need the pool's attention.
        if request.frames or request.kind == STREAM or terms.timeout or terms.batching:
            task.exclusive = True
        if request.expires is not None:
            task.exclusive = True
            self._timers.set(request, Alarm.DEADLINE, request.expires - self._timers.now)
        if request.items is not None:
            self._add_map(task, request.items)
        elif request.kind == STREAM:
            task.stream = StreamRecord()
        return task

    def _add_to_session(self, request: Submit, session: SessionRecord) -> None:
        """Count a session's task. It inherits earlier tasks' needs, so it cannot overtake them."""
        session.unfinished += 1
        self._timers.clear(session)
        request.uses = [*request.uses, *session.needs]
        session.needs = self._stages.last.needs_of(request)

    def _add_map(self, task: Task, items: Items) -> None:
        terms, policy, size = task.request.terms, self._policy, items.chunksize
        if terms.timeout or terms.deadline or terms.retry or policy.most_tasks:
            size = 1  # these options apply to each item
        task.map, task.items = Map(size, items.most, items.seconds, {task}), range(items.size)
        # A chunk that is sized by time makes up for a local round trip only. It may hand items
        # back, which in a pinned map no later chunk may overtake.
        task.exclusive |= size is None and (not policy.distant or terms.pin is not None)
        # Chunks that were sent ahead would count against `max_pending`.
        task.exclusive |= bool(items.frames) or policy.most_pending is not None
        self.maps.add(task.map)
        self._places += items.size

    def parts(self, client: int, ids: Iterable[int]) -> list[Task]:
        """A client's unfinished tasks with these ids, with every unfinished part of a map."""
        found = (
            task for id in ids if (task := self.by_id.get(id)) and task.request.client == client
        )
        return [part for task in found for part in (task.map.parts if task.map else (task,))]

    def of_client(self, client: int) -> list[Task]:
        return self.parts(client, self.by_id)

    def is_lost(self, task: Task) -> bool:
        """Whether the task belongs to a session whose worker has gone."""
        session = task.request.terms.session
        return session is not None and self.sessions[session].lost

    def retry_delay(self, task: Task, failure: Collection[str]) -> float | None:
        """How long to wait after this attempt's failure, or None if that was the last."""
        retry = task.request.terms.retry
        if retry is None or task.attempt > retry.retries or task.withdrawn in STOPS:
            return None
        if retry.on.isdisjoint(failure) or _NEVER_RETRIED in failure or self.is_lost(task):
            return None
        return min(retry.backoff * 2.0 ** min(task.attempt - 1, 64), retry.max_backoff)

    def reject(self, request: Submit, cause: Cause) -> None:
        """Answer a request that is not admitted, and so never becomes a task."""
        items = request.items and range(request.items.size)
        self._actions.append(Ended(request.client, request.id, cause, None, items))

    def end(
        self, task: Task, cause: Cause | None, detail: Reply | WorkerExit | None = None
    ) -> None:
        """The one way for a task to end. No worker may hold it, except in a carrier."""
        if task.started and cause is Cause.CANCELLED:
            cause = Cause.INTERRUPTED
        state, request, waited = task.state, task.request, task.note_wait(self._timers.now)
        task.move(ENDED)
        task.worker = None
        if state is WAITING:
            stage = self._stages[task.stage]
            backlog = stage.backlog_of(request)
            assert backlog is not None
            backlog.remove(task)
            stage.drop_if_empty(task, backlog)
        elif state is DELAYED:
            self._stages[task.stage].delayed.remove(task)
        if task in self._timers.by_subject:
            self._timers.clear(task)
        self._actions.append(
            Ended(
                request.client,
                request.id,
                cause,
                detail,
                task.items,
                waited,
                task.attempt,
                task.batch_size,
            )
        )
        session = request.terms.session and self.sessions[request.terms.session]
        if session and state is SENT:
            failure = detail.failure if isinstance(detail, Reply) else None
            session.has_state |= _LACKED_A_RESOURCE not in (failure or ())
        if task.map is not None:
            task.map.parts.remove(task)
            if task.map.parts:
                return
            self.maps.remove(task.map)
        del self.by_id[request.id]
        if request.expires is not None:
            self._timers.clear(request)
        if session:
            session.unfinished -= 1
            self.note_if_unused(session)

    def note_if_unused(self, session: SessionRecord) -> None:
        if session.closed and not session.unfinished:
            self.emptied_sessions.append(session)
        elif session.key is not None and not session.unfinished:
            self._timers.set(session, Alarm.UNUSED, session.key.ttl)
