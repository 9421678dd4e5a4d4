"""The scheduler: events go in, actions come out.

`Scheduler.handle` is the only way in. It is given a list of events and the time, and does three
things in order:

1. Each event updates the records, through the handler that `_HANDLERS` names for its type.
2. Alarms that are due go off, and the parts decide what follows from the new state.
3. Questions are answered, so that an answer reflects everything that was asked before it.

It returns what should now happen. It does none of that itself, and reads no clock, so the same
events always give the same actions. That is what lets a test drive it through thousands of orders
of events, and what lets a pool run it in any thread or process.

Some decisions need a fact that only the backend has: which of the tasks sent to a worker have
started. The scheduler then returns `Revoke` or `Probe`, and waits for the answer in the next call.

Its parts each own one piece of the state, and each uses only those listed before it:

    Timers      the time and the alarms
    Stages      the waiting tasks, and the set-ups between them
    Tasks       every unfinished task, and the one way for it to end
    Roster      the workers
    Dispatcher  which worker holds which task
    Lifecycle   launching, settling set-ups, readiness and closing

`model.py` has the records, and the table of the states that each may pass through.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

from callq.backend import Joined, Leaving
from callq.scheduler import events
from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.events import Action, Event
from callq.scheduler.lifecycle import Lifecycle
from callq.scheduler.model import (
    GONE,
    LAUNCHING,
    LEAVING,
    READINESS,
    READY,
    REPLAY,
    SENT,
    SETUP,
    STARTING,
    USER,
    Policy,
    SessionRecord,
    StreamRecord,
    Task,
    Worker,
)
from callq.scheduler.roster import Roster
from callq.scheduler.stages import Stages
from callq.scheduler.tasks import Tasks
from callq.scheduler.timers import Alarm, Timers
from callq.wire import notices, requests
from callq.wire.messages import CONFIGURE, FORGET, STREAM_WINDOW
from callq.wire.notices import Cause, Loss, Reply, Status, WorkerStatus
from callq.wire.requests import Submit

# A stream that holds up a shutdown is stopped once its reader has taken nothing for this long.
UNREAD_SECONDS = 1.0
# After an error has ended the program, tasks wait this long for workers that may never come.
LAST_CALL_SECONDS = 5.0


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._assemble([])

    def _assemble(self, replay: list[requests.SetUp]) -> None:
        policy = self._policy
        self._actions: list[Action] = []
        self._questions: list[requests.Question] = []
        self._probing: set[Worker] = set()
        timers = self._timers = Timers()
        stages = self._stages = Stages(replay)
        tasks = self._tasks = Tasks(policy, stages, timers, self._actions)
        roster = self._roster = Roster(policy, timers, self._actions)
        self._dispatcher = Dispatcher(policy, tasks, stages, roster, timers, self._actions)
        parts = tasks, stages, roster, self._dispatcher, timers
        self._lifecycle = Lifecycle(policy, *parts, self._actions)

    def handle(self, happened: Iterable[Event], now: float) -> list[Action]:
        """If the actions include a `Revoke` or a `Probe`, call again with the answers alone."""
        self._timers.now = now
        for event in happened:
            _HANDLERS[type(event)](self, event)
        dispatcher = self._dispatcher
        if self._timers.next <= now:
            for alarm, subject in self._timers.expired():
                self._on_alarm(alarm, subject)
        while self._tasks.emptied_sessions:
            self._free_session(self._tasks.emptied_sessions.pop())
        dispatcher.dispatch()
        if not dispatcher.revoking and self._lifecycle.needs_review():
            self._lifecycle.review()
        if not dispatcher.revoking:
            dispatcher.send_ahead()
            if self._questions and not self._probing:
                self._answer_questions()
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    # What the pool may read.

    @property
    def next_alarm(self) -> float:
        """When to call `handle` even if nothing has happened."""
        return self._timers.now if self._tasks.emptied_sessions else self._timers.next

    @property
    def is_over(self) -> bool:
        return self._lifecycle.over

    @property
    def crashes(self) -> int:
        return self._roster.crashes

    def is_well_supplied(self) -> bool:
        return bool(self._dispatcher.ahead) and self._dispatcher.is_well_supplied()

    def next_taker(self) -> tuple[int, int] | None:
        """The worker that a task for the shared backlog would go to now, and its number there."""
        if not self._dispatcher.idle or self._lifecycle.closing:
            return None
        worker = next(reversed(self._dispatcher.idle))
        return worker.identity, worker.last_number + 1

    def request_of(self, identity: int, number: int | None = None) -> Submit | None:
        """What a worker was sent under this number, or else is running, if it has not ended."""
        worker = self._roster.workers[identity]
        task = worker.first if number is None and worker.sent else worker.sent.get(number or 0)
        return None if task is None else task.request

    # Clients' tasks.

    def _submit(self, request: Submit) -> None:
        lifecycle, session, limit = (
            self._lifecycle,
            request.terms.session,
            self._policy.most_pending,
        )
        refusal = None
        if not lifecycle.is_open(request.client) or (
            session and session not in self._tasks.sessions
        ):
            refusal = Cause.CANCELLED  # it lost a race with the closing of its queue or session
        elif limit and request.terms.refusable and request.items is None and self._is_full(limit):
            refusal = Cause.REFUSED
        if refusal is None:
            lifecycle.dormant = False
            self._dispatcher.enqueue(self._tasks.add(request))
        else:
            self._actions.append(notices.Ended(request.client, request.id, refusal))

    def _lent(self, event: events.Lent) -> None:
        worker = self._roster.workers[event.identity]
        del self._dispatcher.idle[worker]
        self._dispatcher.assign(worker, self._tasks.add(event.request))

    def _is_full(self, limit: int) -> bool:
        if len(self._tasks.by_id) < limit:
            return False
        self._dispatcher.dispatch()  # a task that a worker is free for does not wait
        return self._count_pending() >= limit

    def _set_up(self, request: requests.SetUp) -> None:
        self._tasks.add(request.task, SETUP)
        stage, dispatcher = self._stages.last, self._dispatcher
        self._stages.append(request)
        dispatcher.touched.update(dict.fromkeys(stage.workers))
        dispatcher.idle.clear()
        if dispatcher.halted:
            self._lifecycle.fail_setup(stage, Cause.CANCELLED, None)

    def _await_ready(self, request: requests.AwaitReady) -> None:
        task = self._tasks.add(Submit(request.client, request.id), READINESS)
        self._lifecycle.awaiting_ready[task] = None
        self._lifecycle.dormant = False
        if self._dispatcher.halted:
            self._lifecycle.end_readiness(Cause.CANCELLED)

    def _withdraw(self, request: requests.Withdraw) -> None:
        for task in self._tasks.parts(request.ids):
            self._withdraw_task(task, request.interrupt)

    def _abandon(self, request: requests.Abandon) -> None:
        if request.id not in self._tasks.by_id:
            self._actions.append(notices.Ended(request.client, request.id, Cause.CANCELLED))
        self._withdraw(requests.Withdraw(request.client, [request.id], interrupt=True))

    def _withdraw_task(self, task: Task, interrupt: bool) -> None:
        if task.role is SETUP:
            return
        if task.worker is not None:
            # Any backend can stop a stream, between two items.
            if interrupt and (self._policy.can_interrupt or task.stream is not None):
                task.withdrawn = Cause.INTERRUPTED
            elif task.started:
                return
            task.withdrawn = task.withdrawn or Cause.CANCELLED
            self._dispatcher.revoke(task.worker)  # `_revoked` takes it from there
        elif interrupt or not task.started:
            self._lifecycle.awaiting_ready.pop(task, None)
            self._tasks.end(task, Cause.CANCELLED)
            self._unpark()

    def _unpark(self) -> None:
        self._dispatcher.touched.update(dict.fromkeys(self._dispatcher.parked))

    # Streams.

    def _taken(self, request: requests.Taken) -> None:
        if (task := self._tasks.by_id.get(request.id)) and task.worker and (stream := task.stream):
            stream.taken = max(stream.taken, request.items)
            if stream.taken - stream.granted >= STREAM_WINDOW // 2:
                stream.granted, limit = stream.taken, stream.taken + STREAM_WINDOW
                self._actions.append(events.Allow(task.worker.identity, task.number, limit))
            self._watch_reader(task, stream)

    def _yielded(self, event: events.Yielded) -> None:
        task = self._roster.workers[event.identity].sent.get(event.number)
        if task is not None and task.stream is not None:
            task.stream.made += 1
            self._watch_reader(task, task.stream)

    def _hurry(self, request: requests.Hurry) -> None:
        for task in self._tasks.parts(request.ids):
            if task.stream is not None and not task.stream.hurried:
                task.stream.hurried = True
                self._watch_reader(task, task.stream)

    def _watch_reader(self, task: Task, stream: StreamRecord) -> None:
        if stream.hurried and stream.made >= stream.granted + STREAM_WINDOW:
            # An inline stream's reader can only be the thread that is waiting for it.
            self._timers.set(task, Alarm.UNREAD, 0.0 if self._policy.inline else UNREAD_SECONDS)
        elif stream.hurried:
            self._timers.clear(task, Alarm.UNREAD)

    # The pool as a whole.

    def _join(self, request: requests.Join) -> None:
        self._configure(requests.Configure(request.client, request.settings))
        if request.failure is not None:
            self._roster.fail_launches(request.failure)
        if request.initializer is not None:
            self._stages.replay.append(request.initializer)

    def _configure(self, request: requests.Configure) -> None:
        step = Submit(request.client, 0, (request.settings, ()), kind=CONFIGURE)
        self._lifecycle.clients[request.client] = step
        for worker in self._roster.workers.values():
            change = replace(step, call=(request.settings, request.reloaded))
            self._dispatcher.add_upkeep(worker, change)

    def _upkeep(self, event: events.Upkeep) -> None:
        if worker := self._roster.workers.get(event.identity):
            self._dispatcher.add_upkeep(worker, event.request)

    def _close_session(self, request: requests.CloseSession) -> None:
        if (session := self._tasks.sessions.get(request.id)) and not session.closed:
            session.closed = True
            if not session.unfinished:
                self._free_session(session)

    def _free_session(self, session: SessionRecord) -> None:
        if session.unfinished or not self._tasks.sessions.pop(session.id, None):
            return
        self._roster.drop_session(session)
        if session.worker is not None:
            forget = Submit(session.client, 0, (session.id, None), kind=FORGET)
            self._dispatcher.idle.pop(session.worker, None)  # so that its idle time starts now
            self._dispatcher.add_upkeep(session.worker, forget)

    def _resize(self, request: requests.Resize) -> None:
        self._roster.resize(1 if self._policy.inline else request.size)
        self._roster.reset_failures()
        for worker in list(self._roster.workers.values()):
            self._dispatcher.touched[worker] = None
            if worker.index >= request.size:
                self._dispatcher.revoke_ahead(worker)
                if worker.state == LAUNCHING and not self._lifecycle.is_named(worker.index):
                    self._dispatcher.stop(worker)

    def _restart(self, _: requests.Restart) -> None:
        self._roster.reset_failures()
        for worker in self._roster.workers.values():
            if worker.state != LAUNCHING:
                self._dispatcher.drain(worker)

    def _close(self, request: requests.Close) -> None:
        self._lifecycle.close(request.client)
        if request.cancel or not (self._policy.prompt or request.dropped):
            self._dispatcher.dispatch()
            spared = self._lifecycle.spared()
            for task in self._tasks.of_client(request.client):
                # Nobody waits for workers that may never come, just to hear that they are ready.
                unwanted = not self._policy.prompt if task.role is READINESS else request.cancel
                if unwanted and task not in spared:
                    self._withdraw_task(task, interrupt=False)
        if request.failed and not self._policy.prompt:
            self._timers.set(request.client, Alarm.GIVE_UP, LAST_CALL_SECONDS)

    def _terminate(self, request: requests.Terminate) -> None:
        self._lifecycle.halt()
        for worker in self._roster.workers.values():
            self._dispatcher.kill(worker, request.gently)

    def _recover(self, event: events.Recover) -> None:
        """Start again from the few records that are whole at every instruction."""
        roster, lifecycle, sessions = self._roster, self._lifecycle, self._tasks.sessions
        settled, halted = len(self._stages) == 1, self._dispatcher.halted
        now = self._timers.now
        self._assemble(self._stages.replay)
        self._timers.now, self._dispatcher.halted = now, halted
        self._lifecycle.clients, self._lifecycle.closing = lifecycle.clients, lifecycle.closing
        self._roster.identities, self._roster.failures = roster.identities, roster.failures
        self._roster.unbound, self._tasks.sessions = roster.unbound, sessions
        for session in sessions.values():
            session.unfinished = 0
        for worker in roster.workers.values():
            if worker.state == GONE or worker.identity not in event.launched:
                continue
            worker.sent.clear()
            self._roster.add(worker)
            self._stages.enter(worker, self._stages.first)
            self._dispatcher.touched[worker] = None
            self._actions.append(events.Interrupt(worker.identity, worker.last_number))
            if worker.state != READY or not settled:  # a set-up may be half done
                self._dispatcher.kill(worker)

    # Workers.

    def _joined(self, event: Joined) -> None:
        if (worker := self._roster.workers[event.identity]).state == LAUNCHING:
            self._lifecycle.welcome(worker, event.pid)

    def _leaving(self, event: Leaving) -> None:
        self._dispatcher.drain(self._roster.workers[event.identity])

    def _began(self, event: events.Began) -> None:
        task = self._roster.workers[event.identity].sent.get(event.number)
        if task is not None and task.stopping is None and task.request.terms.timeout is not None:
            self._timers.set(task, Alarm.TIMEOUT, task.request.terms.timeout)

    def _replied(self, reply: Reply) -> None:
        worker, dispatcher = self._roster.workers[reply.identity], self._dispatcher
        if (task := worker.sent.pop(reply.number, None)) is None:
            return
        worker.last_reply = self._timers.now
        dispatcher.touched[worker] = None
        if len(worker.sent) < 2:
            dispatcher.ahead.pop(worker, None)
        if task.role is USER:
            dispatcher.finish(worker, task, reply)
        elif reply.failure is not None:
            self._step_failed(worker, task, reply)
        elif task.role is SETUP and worker.state == READY and not worker.draining:
            self._stages[task.stage].proven = True
            self._stages.enter(worker, self._stages[task.stage + 1])

    def _step_failed(self, worker: Worker, step: Task, reply: Reply) -> None:
        if step.role is SETUP and step.stage in self._stages:
            self._lifecycle.fail_setup(self._stages[step.stage], Cause.SETUP_FAILED, reply)
        elif step.role is REPLAY and worker.state == STARTING:
            self._roster.failures[worker.index] = reply
            if self._roster.ready:
                self._actions.append(notices.StartFailed(step.request.client, reply))
        self._dispatcher.drain(worker)

    def _revoked(self, event: events.Revoked) -> None:
        if (worker := self._roster.workers.get(event.identity)) is None:
            return
        self._dispatcher.take_back(worker, event.last_started)
        for task in worker.sent.values():  # these have started, and all but the last have ended
            if task.withdrawn is Cause.INTERRUPTED and task is worker.last:
                self._dispatcher.interrupt(task, Cause.INTERRUPTED)
            elif task.withdrawn is Cause.CANCELLED and task.map is None:
                task.withdrawn = None  # whereas what a chunk hands back is still to be cancelled
            task.started |= task.map is None

    def _probed(self, event: events.Probed) -> None:
        worker = self._roster.workers[event.identity]
        self._probing.remove(worker)
        for number, task in worker.sent.items():
            if task.map is None and (event.last_started is None or number <= event.last_started):
                task.started = True

    def _lost(self, loss: Loss) -> None:
        worker, dispatcher = self._roster.workers[loss.identity], self._dispatcher
        dispatcher.forget(worker)
        self._roster.remove(worker, loss)
        self._stages.leave(worker)
        self._lose_sessions(worker)
        dispatcher.take_back(worker, loss.last_started)
        for task in worker.sent.values():
            if task.role is USER:
                dispatcher.fail(task, task.stopping or Cause.CRASHED, loss)
            elif task.role is SETUP and task.stage in self._stages:
                self._lifecycle.fail_setup(self._stages[task.stage], Cause.CRASHED, loss)
        worker.sent.clear()
        worker.steps.clear()

    def _lose_sessions(self, worker: Worker) -> None:
        for session in worker.sessions:
            session.lost, session.worker = True, None
        for stage in self._stages.values() if worker.sessions else ():
            for task in stage.pinned[worker.index].tasks() if worker.index in stage.pinned else ():
                if self._tasks.is_lost(task):
                    self._tasks.end(task, Cause.STATE_LOST)
        worker.sessions.clear()

    # Time.

    def _on_alarm(self, alarm: Alarm, subject: Any) -> None:
        dispatcher = self._dispatcher
        match alarm:
            case Alarm.RETRY:
                dispatcher.enqueue(subject)
                self._unpark()
            case Alarm.TIMEOUT:
                dispatcher.interrupt(subject, Cause.TIMED_OUT)
            case Alarm.UNREAD:
                dispatcher.interrupt(subject, Cause.INTERRUPTED)
            case Alarm.DEAF:
                dispatcher.kill(subject.worker)
            case Alarm.OVERDUE:
                dispatcher.kill(subject)
            case Alarm.STALL:
                dispatcher.check_stall(subject)
            case Alarm.IDLE:
                self._lifecycle.check_idle(subject)
            case Alarm.GIVE_UP if any(worker.sent for worker in self._roster.workers.values()):
                self._timers.set(subject, Alarm.GIVE_UP, LAST_CALL_SECONDS)
            case Alarm.GIVE_UP:
                self._lifecycle.halt()

    # Questions.

    def _ask(self, question: requests.Question) -> None:
        self._questions.append(question)

    def _answer_questions(self) -> None:
        questions, self._questions = self._questions, []
        for question in questions:
            match question:
                case requests.GetTask(client, _, id, probe):
                    task = self._tasks.by_id.get(id)
                    if probe and task is not None and task.state is SENT and not task.started:
                        self._probe(task, question)
                        continue
                    if task is not None and (task.started or task.role is SETUP):
                        self._actions.append(notices.Started(client, id))
                    value: Any = task is not None and task.stopping is not None
                case requests.GetStatus():
                    value = self._status()
                case requests.ListWorkers():
                    value = self._roster.present()
                case requests.OpenSession(client, id):
                    value = self._open_session(client, id)
            self._actions.append(notices.Answer(question.client, question.id, value))

    def _probe(self, task: Task, question: requests.GetTask) -> None:
        assert task.worker is not None
        self._questions.append(question._replace(probe=False))
        if task.worker not in self._probing:
            self._probing.add(task.worker)
            self._actions.append(events.Probe(task.worker.identity, task.worker.last_number))

    def _open_session(self, client: int, id: int) -> int:
        def load(index: int) -> tuple[bool, int, bool]:
            return self._roster.load(index, pinned[index].size if index in pinned else 0)

        pinned = self._stages.last.pinned
        index = min(range(self._roster.size), key=load)
        self._tasks.sessions[id] = session = SessionRecord(client, id, index)
        self._roster.place_session(session)
        self._lifecycle.review()
        return index

    def _count_pending(self) -> int:
        """The user's tasks that have not started. What is left of a map counts as one."""
        tasks, stages = self._tasks, self._stages
        chunks = sum(len(run.parts) - 1 for run in tasks.maps)
        setups = sum(stage.setup is not None for stage in stages.values())
        control = setups + len(self._lifecycle.awaiting_ready)
        running = sum(worker.busy for worker in self._roster.workers.values())
        return len(tasks.by_id) + chunks - control - running

    def _status(self) -> Status:
        joined = sorted((w for w in self._roster.workers.values() if w.pid), key=lambda w: w.index)
        return Status(
            pending=self._count_pending(),
            running=sum(worker.busy for worker in joined),
            crashes=self._roster.crashes,
            workers=[WorkerStatus(w.index, w.pid, _state(w), w.finished) for w in joined],
        )


def _state(worker: Worker) -> Literal["starting", "idle", "busy", "stopping"]:
    if worker.state == STARTING:
        return "starting"
    if worker.state == LEAVING or worker.draining:
        return "stopping"
    return "busy" if worker.sent else "idle"


_HANDLERS: dict[type, Callable[[Scheduler, Any], None]] = {
    Submit: Scheduler._submit,
    requests.SetUp: Scheduler._set_up,
    requests.AwaitReady: Scheduler._await_ready,
    requests.Withdraw: Scheduler._withdraw,
    requests.Abandon: Scheduler._abandon,
    requests.Taken: Scheduler._taken,
    requests.Hurry: Scheduler._hurry,
    requests.Join: Scheduler._join,
    requests.Configure: Scheduler._configure,
    requests.CloseSession: Scheduler._close_session,
    requests.Resize: Scheduler._resize,
    requests.Restart: Scheduler._restart,
    requests.Close: Scheduler._close,
    requests.Terminate: Scheduler._terminate,
    requests.GetTask: Scheduler._ask,
    requests.GetStatus: Scheduler._ask,
    requests.ListWorkers: Scheduler._ask,
    requests.OpenSession: Scheduler._ask,
    Joined: Scheduler._joined,
    Leaving: Scheduler._leaving,
    Reply: Scheduler._replied,
    Loss: Scheduler._lost,
    events.Began: Scheduler._began,
    events.Yielded: Scheduler._yielded,
    events.Revoked: Scheduler._revoked,
    events.Probed: Scheduler._probed,
    events.Lent: Scheduler._lent,
    events.Upkeep: Scheduler._upkeep,
    events.Recover: Scheduler._recover,
}
