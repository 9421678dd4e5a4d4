"""The main thread of `callq work`: it starts the workers and the feeder, and handles signals.

Every request to the store is made on the feeder's thread. So a signal is obeyed at once, and the
command can end without that thread if a silent store has it stuck.
"""

import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

import callq
from callq import waits
from callq.errors import CallqError
from callq.jobs.client import StoreClient
from callq.jobs.errors import StoreLocked
from callq.jobs.operations import Create
from callq.jobs.signals import STOP_SIGNALS
from callq.jobs.work.feeder import Feeder, WorkSettings
from callq.jobs.work.tasks import prepare_worker

log = logging.getLogger("callq.work")

# The seconds that the store gets to record each job's end, once there is no work to wait for.
_SETTLE_TIMEOUT = 1.5


def work(settings: WorkSettings) -> int:
    """Run jobs until a signal comes or a burst is over, and return the exit status."""
    clients = [_open(StoreClient(settings.store, queue)) for queue in settings.functions]
    if settings.preload:  # Workers import these before their set-up, by this process's path.
        sys.path.insert(0, os.getcwd())
    initargs = os.getcwd(), list(settings.functions.values()), settings.setup
    try:
        pool = callq.TaskQueue(
            settings.workers,
            initializer=prepare_worker,
            initargs=initargs,
            preload=settings.preload,
        )
    except ValueError as error:  # such as an unknown CALLQ_BACKEND
        raise CallqError(str(error)) from error
    with pool:
        feeder = Feeder(settings, clients, pool)
        _supervise(feeder, settings)
        if any(worker.state == "starting" for worker in pool.status().workers):
            pool.terminate_workers()  # Loading a model is not worth waiting for now.
    return 130 if feeder.interrupting else 0


def _open(client: StoreClient) -> StoreClient:
    """Create the queue. A locked store is waited for, but an unreachable one may be mistyped."""
    while True:
        try:
            client.store.run(Create(client.queue))
        except StoreLocked as error:
            log.warning("%s", error)
        else:
            return client


def _supervise(feeder: Feeder, settings: WorkSettings) -> None:
    signals: SimpleQueue[int | None] = SimpleQueue()  # Its put is safe in a signal handler.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: signals.put(number))
    for queue, function in settings.functions.items():
        log.info("Feeding %r at %s to %s", queue, settings.store, function)
    feeding = _start(feeder)
    feeding.add_done_callback(lambda _: signals.put(None))
    timeout_from = time.monotonic()
    while not feeding.done():
        with suppress(Empty):
            if received := waits.get(signals, 0.05 if feeder.draining else None):
                feeder.stop(interrupt=feeder.draining or received == signal.SIGINT)
                timeout_from = time.monotonic()
        if feeder.has_work_to_wait_for():
            timeout_from = time.monotonic()
        elif time.monotonic() - max(timeout_from, feeder.settled_at) > _SETTLE_TIMEOUT:
            log.warning("The store does not answer. Leases will bring back any jobs still held")
            feeder.abandon()
            return
    feeding.result()


def _start(feeder: Feeder) -> Future[None]:
    """Run the feeder on a daemon thread. An executor's thread would hold up the exit."""
    feeding: Future[None] = Future()

    def feed() -> None:
        try:
            feeder.run()
        except BaseException as error:
            feeding.set_exception(error)
        else:
            feeding.set_result(None)

    threading.Thread(target=feed, name="callq-feeder", daemon=True).start()
    return feeding
