"""A caller that waits for one quick task after another reads the results itself.

That saves waking the driver, and then being woken by it: half of a round trip. The driver stands
by meanwhile, and takes over as soon as the pattern breaks.
"""

import threading
from time import monotonic

from callq.queue import signals
from callq.queue.engine import Engine
from callq.queue.flag import Flag
from callq.queue.jobs import Job
from callq.scheduler.model import SENT
from callq.worker.control import uninterruptible

_STREAK = 8  # lone tasks waited for in a row, before the driver stands by
_QUICK = 0.001  # the longest that a caller polls, and that nobody does


class Standby:
    def __init__(self, engine: Engine) -> None:
        self.turn = threading.Lock()  # to poll; the driver holds it unless it is standing by
        self._engine = engine
        self._streak = 0
        self._last_wait = 0.0
        self._relieve = Flag()

    @uninterruptible
    def poll_for(self, job: Job) -> None:
        """In the caller, before it goes to sleep on the job's future."""
        engine, now = self._engine, monotonic()
        lone = engine.scheduler.unfinished == 1 and not engine.arrivals
        self._streak = self._streak + 1 if lone and now - self._last_wait < _QUICK else 0
        self._last_wait = now
        if self.turn.locked() or engine.changing:
            return
        if not self._streak:
            self._relieve.set()
            return
        held = signals.hold()
        try:
            if self.turn.acquire(False):
                self._poll(job, now + _QUICK)
        finally:
            if job.state is SENT or engine.errands or engine.scheduler.unfinished:
                self._relieve.set()
            if held:
                signals.release(held)

    def _poll(self, job: Job, until: float) -> None:
        engine = self._engine
        engine.polling = threading.get_ident()
        try:
            while job.state is SENT and not engine.errands and monotonic() < until:
                engine.poll(_QUICK)
        except BaseException as error:
            engine.broken = engine.broken or error  # what had been read may be lost
            raise
        finally:
            engine.polling = None
            self.turn.release()

    def stand_by_if_wanted(self) -> None:
        """In the driver, which holds the turn."""
        engine = self._engine
        if self._streak < _STREAK:
            return
        self._relieve.clear()
        self.turn.release()
        while (
            not self._relieve.wait(_QUICK)
            and monotonic() - self._last_wait < _QUICK
            and not engine.completions.watch(monotonic())
        ):
            pass
        self._streak = 0
        self.turn.acquire()
        engine.polling = threading.get_ident()
