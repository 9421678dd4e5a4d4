"""What follows when workers are sent SIGTERM from outside.

A signal to one worker asks for it to be replaced. A signal to all is how systemd stops a service,
whose accepted requests must then drain on the workers that have the model, with no new one loading
it. So a signalled worker serves on for a moment, until it is clear which of the two this is.
"""

from callq.backend import Leaving
from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.model import LAUNCHING, READY, STARTING
from callq.scheduler.state import State
from callq.scheduler.timers import Alarm
from callq.wire.requests import Stopping

# The signals of one stop all arrive within this time.
SPREAD_SECONDS = 0.5
_WHY = "it was sent SIGTERM"


class Sigterms:
    def __init__(self, state: State, dispatcher: Dispatcher) -> None:
        self._policy, self._timers, self._stages, self._tasks, self._roster, self._actions = state
        self._dispatcher = dispatcher
        self._last = 0.0  # when a worker was last signalled
        self._is_stopping = False  # the pool's own process was signalled too

    def stopping(self, _: Stopping) -> None:
        self._is_stopping = True

    def leaving(self, event: Leaving) -> None:
        if (worker := self._roster.workers[event.identity]).state == LAUNCHING:
            self._dispatcher.stop(worker, "")
        elif not self._policy.prompt:  # its machine or its allocation is going, not our service
            self._dispatcher.drain(worker, _WHY)
        elif worker.state in (STARTING, READY):
            worker.signalled, self._last = True, self._timers.now
            self._timers.set(self, Alarm.SIGNALLED, SPREAD_SECONDS)

    def decide(self, _: object) -> None:
        roster, timers, grace = self._roster, self._timers, self._policy.grace
        joined = [worker for worker in roster.workers.values() if worker.state in (STARTING, READY)]
        signalled = [worker for worker in joined if worker.signalled]
        if signalled and all(worker.signalled or worker not in roster.ready for worker in joined):
            timers.set(roster, Alarm.STOP, max(grace, 2 * SPREAD_SECONDS))
            # More tasks may come, from requests that the program has yet to finish. The signal of a
            # lone worker is too little evidence to wait for those.
            is_early = len(signalled) > 1 and timers.now - self._last < grace
            has_tasks = any(stage.has_tasks for stage in self._stages.values())
            if self._is_stopping or is_early or has_tasks or self._dispatcher.ahead:
                timers.set(self, Alarm.SIGNALLED, SPREAD_SECONDS)
                return
        for worker in signalled:
            self._dispatcher.drain(worker, _WHY)
