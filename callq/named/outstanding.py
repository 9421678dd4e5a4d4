"""What a client has asked and its pool has not answered, so that nobody waits for a dead pool."""

from typing import Any

from callq.wire import requests
from callq.wire.notices import Aborted, Answer, Ended, Notice
from callq.wire.requests import Submit


class Outstanding:
    def __init__(self) -> None:
        self.tasks: dict[int, int] = {}  # by id: 1, or how many of a map's items are left
        self._questions: dict[int, Any] = {}  # by id: the answer if there is no pool to give one

    def note_task(self, task: Submit) -> None:
        self.tasks[task.id] = 1 if task.items is None else task.items.size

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
        """Returns the notices that end it all."""
        tasks, questions, self.tasks, self._questions = self.tasks, self._questions, {}, {}
        aborted = [Aborted(0, list(tasks), error)] if tasks or error is not None else []
        return [*aborted, *(Answer(0, id, value) for id, value in questions.items())]
