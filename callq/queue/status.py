"""A snapshot of a queue."""

from dataclasses import dataclass
from typing import Literal

from callq.queue.engine import Engine
from callq.scheduler.model import LEAVING, STARTING, USER, Worker


@dataclass(frozen=True)
class WorkerStatus:
    index: int
    pid: int
    state: Literal["starting", "idle", "busy", "stopping"]
    finished: int  # tasks


@dataclass(frozen=True)
class Status:
    pending: int
    running: int
    crashes: int
    workers: list[WorkerStatus]


def snapshot(engine: Engine) -> Status:
    scheduler = engine.scheduler
    pids = {identity: link.pid for identity, link in engine.links.items() if link.pid is not None}
    joined = [worker for worker in scheduler.roster.workers.values() if worker.identity in pids]
    joined.sort(key=lambda worker: worker.index)
    return Status(
        pending=scheduler.count_pending(),
        running=sum(bool(worker.sent) and worker.sent[0].role is USER for worker in joined),
        crashes=scheduler.crashes,
        workers=[WorkerStatus(w.index, pids[w.identity], _state(w), w.finished) for w in joined],
    )


def _state(worker: Worker) -> Literal["starting", "idle", "busy", "stopping"]:
    if worker.state == STARTING:
        return "starting"
    if worker.state == LEAVING:
        return "stopping"
    return "busy" if worker.sent else "idle"
