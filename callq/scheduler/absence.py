"""Logs a warning while tasks wait with no worker, on a backend whose workers may never come."""

import logging

from callq.scheduler.model import STARTING
from callq.scheduler.state import State
from callq.scheduler.timers import Alarm
from callq.wire.notices import Logged

# Each pause is as long as the wait so far, within these bounds.
FIRST_PAUSE, LONGEST_PAUSE = 5.0, 3600.0


class Absence:
    def __init__(self, state: State) -> None:
        self._policy, self._timers, _, self._tasks, self._roster, self._actions = state
        self._since: float | None = None

    def review(self) -> None:
        if not self._is_absent():
            self._since = None
            self._timers.clear(self)
        elif self._since is None:
            self._since = self._timers.now
            self._timers.set(self, Alarm.ABSENT, FIRST_PAUSE)

    def _is_absent(self) -> bool:
        if self._roster.ready or not self._tasks.by_id:
            return False
        return not any(worker.state is STARTING for worker in self._roster.coming)

    def report(self, _: object) -> None:
        if self._since is None or not self._is_absent():
            return
        seconds = self._timers.now - self._since
        self._timers.set(self, Alarm.ABSENT, min(seconds, LONGEST_PAUSE))
        launches = self._policy.launches
        advice = "None that it launched has come" if launches else "Start one with `callq worker`"
        message = f"the queue has had tasks waiting and no worker for {seconds:.0f} s. {advice}"
        for client in {task.request.client for task in self._tasks.by_id.values()}:
            self._actions.append(Logged(client, 0, logging.WARNING, message))
