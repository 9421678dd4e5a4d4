"""What becomes of open queues when the program exits or forks."""

import os
import sys
import threading
from time import monotonic
from typing import Any
from weakref import WeakSet

from callq.queue import signals
from callq.queue.driver import LAST_CALL_SECONDS, Driver
from callq.queue.engine import Engine
from callq.queue.map import feed_unread_maps

_drivers: WeakSet[Driver] = WeakSet()
_exiting = False


def start(engine: Engine) -> Driver:
    if _exiting:
        raise RuntimeError("cannot start a queue after interpreter shutdown")
    driver = Driver(engine)
    engine.backend.open()
    _drivers.add(driver)
    driver.start()
    return driver


def close(driver: Driver, cancel: bool = False) -> None:
    engine = driver.engine
    if engine.forked or driver.over.is_set:
        return
    if not cancel:
        feed_unread_maps(engine)
    engine.change(engine.close, cancel)
    engine.backend.wake()


def terminate(driver: Driver, gently: bool) -> None:
    if not driver.engine.forked and not driver.over.is_set:
        driver.engine.change(driver.engine.terminate, gently)
        driver.engine.backend.wake()


def finish(driver: Driver, error: BaseException | None) -> None:
    """End a queue because its `with` block or the program has ended, perhaps on `error`."""
    if driver.engine.forked:
        return
    if isinstance(error, KeyboardInterrupt):
        terminate(driver, gently=False)
        driver.wait(1.0)
        return
    if error is not None:
        driver.give_up_at = monotonic() + LAST_CALL_SECONDS
    try:
        close(driver)
        driver.wait()
    except KeyboardInterrupt as interrupt:
        finish(driver, interrupt)
        raise


def _at_exit() -> None:
    global _exiting
    _exiting = True
    # At a prompt, the last error did not end the program.
    error: Any = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    interrupted = None
    for driver in list(_drivers):
        try:
            finish(driver, interrupted or error)
        except KeyboardInterrupt as interrupt:
            interrupted = interrupt
    if interrupted is not None:
        raise interrupted


def _after_fork() -> None:
    signals.after_fork()
    for driver in list(_drivers):
        driver.engine.disown()
    _drivers.clear()


# As the standard pools do: unlike `atexit`, this runs while threads can still work, and before
# multiprocessing joins its children.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
