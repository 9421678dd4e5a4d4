"""Answering clients' questions, once everything that came before them has taken effect."""

from typing import Any, Literal

from callq.scheduler import events
from callq.scheduler.admission import Admission
from callq.scheduler.model import LEAVING, SENT, SETUP, STARTING, SWAP, Worker
from callq.scheduler.records import Records
from callq.wire import requests
from callq.wire.notices import Answer, Started, Status, WorkerStatus


class Questions:
    def __init__(self, records: Records, admission: Admission) -> None:
        self._tasks, self._roster, self._actions = records.tasks, records.roster, records.actions
        self._admission = admission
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
                    if probe and task and task.state is SENT and task.worker and not task.started:
                        self._probe(task.worker, question)
                        continue
                    if task is not None and (task.started or task.role in (SETUP, SWAP)):
                        self._actions.append(Started(client, id))
                    value = task is not None and task.stopping is not None
                case requests.GetStatus():
                    value = self._status()
                case requests.ListWorkers():
                    value = self._roster.present()
                case requests.OpenSession(client, id):
                    value = self._admission.open_session(client, id)
            self._actions.append(Answer(question.client, question.id, value))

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
        joined = sorted((w for w in self._roster.workers.values() if w.pid), key=lambda w: w.index)
        return Status(
            pending=self._admission.count_pending(),
            running=sum(len(worker.running()) for worker in joined),
            crashes=self._roster.crashes,
            workers=[WorkerStatus(w.index, w.pid, _state(w), w.finished) for w in joined],
        )


def _state(worker: Worker) -> Literal["starting", "idle", "busy", "stopping"]:
    if worker.state == STARTING:
        return "starting"
    if worker.state == LEAVING or worker.draining:
        return "stopping"
    return "idle" if worker.is_free else "busy"
