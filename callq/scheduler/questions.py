"""Answering clients' questions, once everything that came before them has taken effect."""

from typing import Any, Literal

from callq.errors import crash_error
from callq.scheduler import events
from callq.scheduler.admission import Admission
from callq.scheduler.builds import Builds
from callq.scheduler.model import LEAVING, SENT, SETUP, STARTING, SWAP, Task, Worker
from callq.scheduler.sessions import Sessions
from callq.scheduler.state import State
from callq.wire import requests
from callq.wire.notices import Answer, Reply, Started, Status, WorkerExit, WorkerStatus


class Questions:
    def __init__(
        self, state: State, admission: Admission, builds: Builds, sessions: Sessions
    ) -> None:
        self._policy, self._timers = state.policy, state.timers
        self._tasks, self._roster, self._actions = state.tasks, state.roster, state.actions
        self._admission, self._builds, self._sessions = admission, builds, sessions
        self.unanswered: list[requests.Question] = []
        self.probing: set[Worker] = set()

    def answer(self) -> None:
        questions = self.unanswered.copy()
        self.unanswered.clear()
        for question in questions:
            value: Any
            match question:
                case requests.GetTask(client, _, id, probe):
                    task = self._tasks.by_id.get(id)
                    if self._policy.distant and task and task.state is SENT:
                        task.count_as_started()  # finding out would take a round trip
                    if probe and task and task.state is SENT and task.worker and not task.started:
                        self._probe(task.worker, question)
                        continue
                    if task is not None and (task.started or task.role in (SETUP, SWAP)):
                        self._actions.append(self._started(task))
                    value = task is not None and task.stopping is not None
                case requests.GetStatus():
                    value = self._status()
                case requests.ListWorkers():
                    value = self._roster.present()
                case requests.OpenSession(client, id):
                    value = self._sessions.open(client, id)
            self._actions.append(Answer(question.client, question.id, value))

    def _started(self, task: Task) -> Started:
        request, worker = task.request, task.worker
        if worker is None:
            return Started(request.client, request.id, None, task.waited)
        return Started(request.client, request.id, worker.index, task.note_wait(self._timers.now))

    def _probe(self, worker: Worker, question: requests.GetTask) -> None:
        self.unanswered.append(question._replace(probe=False))
        if worker not in self.probing:
            self.probing.add(worker)
            self._actions.append(events.Probe(worker.identity, worker.last_number))

    def probed(self, event: events.Probed) -> None:
        worker = self._roster.workers[event.identity]
        self.probing.remove(worker)
        for number, order in worker.sent.items():
            if event.last_started is None or number <= event.last_started:
                for task in order.live():
                    task.started |= task.map is None

    def _status(self) -> Status:
        roster = self._roster
        joined = {worker.index: worker for worker in roster.workers.values() if worker.pid}
        indices = joined.keys() | {index for index in roster.last_errors if index < roster.size}
        resources = self._builds.describe()
        return Status(
            pending=self._admission.count_pending(),
            running=sum(len(worker.running()) for worker in joined.values()),
            crashes=roster.crashes,
            workers=[self._describe(index, joined.get(index)) for index in sorted(indices)],
            finished=roster.finished + sum(worker.finished for worker in joined.values()),
            ready=any(not w.draining for w in roster.ready) and all(r.workers for r in resources),
            resources=resources,
        )

    def _describe(self, index: int, worker: Worker | None) -> WorkerStatus:
        error = _summary(self._roster.last_errors.get(index))
        if worker is None or worker.failure is not None:
            return WorkerStatus(index, None, "failed", 0, error=error)
        name = since = None
        if worker.sent:
            name, since = worker.first.request.name or None, self._timers.now - worker.since
        elif running := worker.running():  # coroutines, of which this is the oldest
            request, waited = running[0].request, running[0].note_wait(self._timers.now)
            name, since = request.name, self._timers.now - request.at - waited
        details = name, since if name else None, None, error
        return WorkerStatus(index, worker.pid, _state(worker), worker.finished, *details)


def _summary(why: Reply | WorkerExit | None) -> str | None:
    if isinstance(why, WorkerExit):
        return str(crash_error(why))
    return None if why is None else str(why.outcome["summary"])


def _state(worker: Worker) -> Literal["starting", "idle", "busy", "stopping"]:
    if worker.state == STARTING:
        return "starting"
    if worker.state == LEAVING or worker.draining:
        return "stopping"
    return "idle" if worker.is_free else "busy"
