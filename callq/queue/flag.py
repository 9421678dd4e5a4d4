"""An event that survives Ctrl-C.

`threading.Event` takes a lock in Python code, so an exception from a signal handler can leave it
held, and whichever of the queue's threads sets the event next would then wait for ever.
"""

from _thread import LockType, allocate_lock
from contextlib import suppress


class Flag:
    def __init__(self) -> None:
        self.is_set = False
        self._sleepers: set[LockType] = set()

    def set(self) -> None:
        self.is_set = True
        for gate in self._sleepers.copy() if self._sleepers else ():
            with suppress(RuntimeError):  # it has been opened already
                gate.release()

    def clear(self) -> None:
        self.is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        gate = allocate_lock()
        gate.acquire()
        try:
            self._sleepers.add(gate)
            return self.is_set or pass_gate(gate, timeout)
        finally:
            self._sleepers.discard(gate)


def pass_gate(gate: LockType, timeout: float | None) -> bool:
    """Takes any timeout, even one that has passed or is infinite."""
    return gate.acquire(True, -1 if timeout is None else min(max(timeout, 0), 1e9))
