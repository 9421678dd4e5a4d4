"""Ways to wait that survive Ctrl-C. Each can also stand among a future's waiters.

`threading.Event` takes a lock in Python code, so an exception from a signal handler can leave it
held, and whichever of the queue's threads set the event next would wait for ever.
"""

from _thread import LockType, allocate_lock, start_new_thread
from collections.abc import Callable
from contextlib import suppress

from callq.waits import slices


class SignalSafeEvent:
    def __init__(self) -> None:
        self.is_set = False
        self._waiting_locks: list[LockType] = []

    def set(self, _: object = None) -> None:
        self.is_set = True
        while self._waiting_locks:
            try:
                self._waiting_locks.pop().release()
            except IndexError:  # another thread took the last
                break

    add_result = add_exception = add_cancelled = set

    def clear(self) -> None:
        self.is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        """Takes any timeout, even one that has passed or is infinite."""
        lock = allocate_lock()
        lock.acquire()
        self._waiting_locks.append(lock)
        for left in slices(timeout):
            if self.is_set or lock.acquire(True, min(max(left, 0), 1e9)):
                return True
        with suppress(ValueError):
            self._waiting_locks.remove(lock)
        return False


def run_shielded(work: Callable[[], None]) -> None:
    """Run `work` on another thread, so that a Ctrl-C ends only the wait. Errors are dropped.

    An import that is cut short can leave its lock held, or turn the interrupt into another error.
    """
    ended = SignalSafeEvent()

    def run() -> None:
        with suppress(BaseException):
            work()
        ended.set()

    with suppress(RuntimeError):  # Python is shutting down
        start_new_thread(run, ())
        ended.wait()


class LoopWaker:
    """Wakes a coroutine, which awaits `woken`, from any thread."""

    def __init__(self) -> None:
        import asyncio

        self._loop = asyncio.get_running_loop()
        self.woken: asyncio.Future[None] = self._loop.create_future()

    def set(self, _: object = None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._wake)

    add_result = add_exception = add_cancelled = set

    def _wake(self) -> None:
        if not self.woken.done():
            self.woken.set_result(None)
