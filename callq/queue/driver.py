"""The thread that waits on the backend, or, for the inline backend, the caller doing its work."""

import logging
import threading
from time import monotonic, sleep

from callq.errors import CallqError
from callq.queue.engine import Engine
from callq.queue.flag import Flag
from callq.queue.jobs import Job
from callq.queue.lanes import PATIENCE, run_quietly
from callq.queue.standby import Standby
from callq.queue.stream import wait_past_unread_streams

# After an error has ended the program or the `with` block, tasks wait this long for a worker.
LAST_CALL_SECONDS = 5.0
# While workers are well supplied, replies gather for this long, and are not woken for one by one.
_COAST_SECONDS = 0.0003


class Driver:
    give_up_at: float | None = None

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.over = Flag()
        self._thread: threading.Thread | None = None
        self._turn = threading.Lock()
        self._called_again = False
        self._standby = Standby(engine)

    def start(self) -> None:
        engine = self.engine
        if engine.backend.needs_driver:
            engine.reports.start()
            engine.completions.start()
            self._thread = threading.Thread(target=self._run, name="callq-driver", daemon=True)
            self._thread.start()
        else:
            engine.drive = self._take_turn
            self._take_turn()

    def wait(self, timeout: float | None = None) -> None:
        """Until the queue has ended, unless this very thread is what it is waiting for."""
        if self.engine.waits_for_this_thread() or threading.current_thread() is self._thread:
            return
        if timeout is None:
            wait_past_unread_streams(self.engine, self.over)
        if self.over.wait(timeout) and self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        engine = self.engine
        self._standby.turn.acquire()
        engine.polling = threading.get_ident()
        if engine.backend.polls_anywhere:
            engine.poll_for = self._standby.poll_for
        try:
            engine.poll(0.0)
            while not engine.scheduler.closed and engine.broken is None:
                engine.poll(self._timeout())
                if engine.errands:
                    self._run_errands()
                elif engine.coasting:
                    sleep(_COAST_SECONDS)
                self._standby.stand_by_if_wanted()
        except BaseException as error:
            engine.broken = engine.broken or error
        self._finish()

    def _timeout(self) -> float | None:
        engine = self.engine
        look_again = engine.completions.watch(monotonic())
        if self.give_up_at is not None and engine.scheduler.closing:
            look_again |= engine.change_only(self._give_up_on_absent_workers, self.give_up_at)
        timeout = engine.seconds_until_due()
        if engine.scheduler.closed:
            return 0.0
        return PATIENCE if look_again and (timeout is None or timeout > PATIENCE) else timeout

    def _run_errands(self) -> None:
        """For a while only: launching many workers must not hold up the results of others."""
        errands, until = self.engine.errands, monotonic() + PATIENCE
        while errands and monotonic() < until:
            run_quietly(*errands.popleft())

    def _give_up_on_absent_workers(self, when: float) -> bool:
        """Returns whether to look again soon."""
        scheduler = self.engine.scheduler
        if not scheduler.unfinished or scheduler.policy.prompt:
            return False
        if any(worker.sent for worker in scheduler.roster.at.values()):
            self.give_up_at = monotonic() + LAST_CALL_SECONDS
        elif monotonic() > when:
            scheduler.halt()
        return True

    def _take_turn(self) -> None:
        """Run what is waiting. If another thread or an outer call is doing so, leave it to them."""
        engine = self.engine
        self._called_again = True
        while self._called_again and not self.over.is_set and self._turn.acquire(False):
            self._called_again = False
            try:
                engine.polling = threading.get_ident()
                self._run_errands()
                backing_off = bool(engine.scheduler.delayed)
                events = engine.backend.poll(engine.seconds_until_due() if backing_off else 0.0)
                afterwards = engine.under_lock(engine.absorb, (events,))[1]
                self._called_again |= bool(events or engine.errands or backing_off)
                if ended := engine.scheduler.closed or engine.broken is not None:
                    self.over.set()
            finally:
                engine.polling = None
                self._turn.release()
            for work, args in afterwards:  # a callback may submit, and wait for the result
                work(*args)
            if ended:
                self._finish()

    def _finish(self) -> None:
        engine = self.engine
        try:
            if engine.broken is not None:
                self._fail_everything(engine.broken)
            engine.backend.close()
        finally:
            engine.reports.close()
            engine.completions.close()
            with engine.lock:
                engine.scheduler.setups.replay.clear()
                engine.errands.clear()
                engine.unread_maps.clear()
                engine.poll_for = engine.drive = None
            engine.clear_caches()
            self.over.set()

    def _fail_everything(self, cause: BaseException) -> None:
        engine, scheduler = self.engine, self.engine.scheduler
        logging.getLogger("callq").error("a queue stopped on an internal error", exc_info=cause)
        with engine.lock:
            scheduler.closing = scheduler.halted = True
            engine.saturated = False
            jobs = [*scheduler.waiting(), *scheduler.in_flight(), *scheduler.awaiting_ready]
            jobs += engine.arrivals
            jobs += [scheduler.setups.pending, *scheduler.setups.held]  # type: ignore[list-item]
        for job in dict.fromkeys(jobs):
            if isinstance(job, Job) and not job.future.done():
                error = CallqError(f"the queue stopped on an internal error: {cause!r}")
                error.__cause__ = cause
                engine.completions.put(job.settle, None, error)
