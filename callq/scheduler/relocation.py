"""Moves waiting tasks away from a worker that may never come, if nothing ties them to it.

Those are the tasks with an affinity, and the tasks of keyed sessions that have no state yet.
"""

from dataclasses import replace

from callq.scheduler.dispatch import Dispatcher
from callq.scheduler.roster import is_going
from callq.scheduler.sessions import Sessions
from callq.scheduler.stages import Home
from callq.scheduler.state import State


class Relocation:
    def __init__(self, state: State, dispatcher: Dispatcher, sessions: Sessions) -> None:
        _, _, self._stages, self._tasks, self._roster, _ = state
        self._dispatcher, self._sessions = dispatcher, sessions

    def review(self) -> None:
        if self._stages.last.lanes:
            self._move_affinities()
        if self._roster.unbound:
            self._move_sessions()

    def _move_affinities(self) -> None:
        """An earlier stage needs no move, since its set-up makes other workers take its tasks."""
        roster, stage = self._roster, self._stages.last
        homes = (owner for owner in stage.lanes if type(owner) is Home)
        if not any(roster.is_doubtful(home.worker) for home in homes) or not roster.serving():
            return
        for request in (task.request for task in stage.waiting()):
            if request.home is not None and (key := request.terms.affinity) is not None:
                request.home = self._dispatcher.affinities.home_of(key)
        stage.sort_again()
        self._dispatcher.touch_all()

    def _move_sessions(self) -> None:
        """A worker that is past a set-up cannot take a session, whose tasks may come before it."""
        roster, workers = self._roster, self._stages.first.workers
        doubtful = [index for index in roster.unbound if roster.is_doubtful(index)]
        indices = sorted(w.index for w in workers if w.index < roster.size and not is_going(w))
        if not indices:
            return
        stranded = [each for index in doubtful for each in roster.unbound[index] if each.key]
        if not stranded:
            return
        for session in sorted(stranded, key=lambda session: session.id):
            roster.drop_session(session)
            session.index = self._sessions.choose_index(indices, session.needs)
            roster.place_session(session)
        for stage in self._stages.values():
            for request in (task.request for task in (*stage.waiting(), *stage.delayed)):
                if (id := request.terms.session) is not None:
                    request.terms = replace(request.terms, pin=self._tasks.sessions[id].index)
            stage.sort_again()
        self._dispatcher.touch_all()
