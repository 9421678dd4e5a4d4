"""What a client has asked and its pool has not answered, so that nobody waits for a dead pool.

Nor does a deadline wait for a pool that has stalled. The pool enforces deadlines, and the client
does too, `LATE_SECONDS` later.
"""

import heapq
from math import inf
from typing import Any

from callq.errors import TaskTimeout
from callq.wire import requests
from callq.wire.notices import Aborted, Answer, Ended, Notice
from callq.wire.requests import Submit

LATE_SECONDS = 0.25


def overdue(task: Submit) -> Aborted:
    return _missed(task.id, task.terms.deadline)


def _missed(id: int, deadline: float | None) -> Aborted:
    message = f"the task missed its deadline of {deadline:g} s, and the pool did not answer"
    return Aborted(0, [id], TaskTimeout(message))


class Outstanding:
    def __init__(self) -> None:
        self.tasks: dict[int, int] = {}  # by id: 1, or how many of a map's items are left
        self._questions: dict[int, Any] = {}  # by id: the answer if there is no pool to give one
        self._deadlines: list[tuple[float, int, float | None]] = []  # a heap; some tasks have ended

    def note_task(self, task: Submit) -> None:
        self.tasks[task.id] = 1 if task.items is None else task.items.size
        if task.expires is not None:
            if len(self._deadlines) > 2 * len(self.tasks) + 64:
                self._deadlines = sorted(each for each in self._deadlines if each[1] in self.tasks)
            heapq.heappush(self._deadlines, (task.expires, task.id, task.terms.deadline))

    def next_overdue(self) -> float:
        """Ended tasks count too, so a new task seldom brings this time forward."""
        return self._deadlines[0][0] + LATE_SECONDS if self._deadlines else inf

    def take_overdue(self, now: float) -> list[Notice]:
        """The tasks stay outstanding, since the pool will still end them if it goes on."""
        late: list[Notice] = []
        while self.next_overdue() <= now:
            _, id, deadline = heapq.heappop(self._deadlines)
            late += [_missed(id, deadline)] if id in self.tasks else []
        return late

    def note(self, request: Any) -> None:
        match request:
            case requests.SetUp() | requests.Swap():
                self.note_task(request.task)
            case requests.AwaitReady() | requests.GetStack() | requests.Abandon():
                self.tasks.setdefault(request.id, 1)
            case requests.GetTask() | requests.GetStatus():
                self._questions[request.id] = None
            # With these answers a broadcast or a session goes on, and its tasks say what is wrong.
            case requests.ListWorkers():
                self._questions[request.id] = [0]
            case requests.OpenSession():
                self._questions[request.id] = 0

    def note_end(self, ended: Ended) -> None:
        left = self.tasks.pop(ended.id, 0)
        if ended.items is not None and left > len(ended.items):
            self.tasks[ended.id] = left - len(ended.items)

    def note_answer(self, answer: Answer) -> None:
        self._questions.pop(answer.id, None)

    def give_up(self, error: BaseException | None) -> list[Notice]:
        """Returns the notices that end every outstanding task and question."""
        tasks, questions, self.tasks, self._questions = self.tasks, self._questions, {}, {}
        aborted = [Aborted(0, list(tasks), error)] if tasks or error is not None else []
        return [*aborted, *(Answer(0, id, value) for id, value in questions.items())]
