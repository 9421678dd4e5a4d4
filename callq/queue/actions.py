"""Carrying out what the scheduler decides, apart from sending tasks."""

import threading
from typing import TYPE_CHECKING, Any

from callq.backend import Launch, Lost
from callq.errors import CallqError
from callq.queue import environment
from callq.queue.flag import Flag
from callq.queue.jobs import Job
from callq.queue.links import Link
from callq.scheduler.model import (
    LEAVING,
    Action,
    Cause,
    Dismiss,
    End,
    Interrupt,
    Kill,
    Revoke,
    Start,
    Worker,
)
from callq.wire.messages import SIGNAL, STOP, encode

if TYPE_CHECKING:
    from callq.queue.engine import Engine

# A timeout follows its task's output, but a slow stream or log handler delays it only this long.
_OUTPUT_SECONDS = 0.5


def carry_out(engine: "Engine", action: Action) -> None:
    """Under the engine's lock, so whatever may block or run the user's code is put off."""
    backend = engine.backend
    match action:
        case Revoke(worker):
            engine.scheduler.revoked(worker, backend.revoke(worker.identity))
        case End(Job() as job, Cause.CANCELLED, _):
            job.mark_cancelled()
            engine.afterwards.append((_after_cancelling, (engine, job)))
        case End(Job() as job, cause, detail):
            engine.afterwards.append((_end, (engine, job, cause, detail)))
        case Start(worker):
            engine.links[worker.identity] = Link(engine, worker)
            engine.errands.append((_launch, (engine, worker)))
        case Interrupt(worker, number):
            backend.signal(worker.identity, SIGNAL.pack(number, 0))
        case Dismiss(worker, number):
            head = encode((STOP, 0, None, None, False, None))
            backend.send(worker.identity, [(number, head, ())])
        case Kill(worker, gently):
            engine.errands.append((backend.kill, (worker.identity, gently)))


def _after_cancelling(engine: "Engine", job: Job) -> None:
    if threading.get_ident() == engine.polling:
        engine.completions.put(job.after_cancelling)
    else:
        job.after_cancelling()


def _end(engine: "Engine", job: Job, cause: Cause | None, detail: Any) -> None:
    """Behind what its worker reported. A set-up or `ready` concerns every worker."""
    reports, completions = engine.reports, engine.completions
    place = reports.submitted if detail is None else engine.last_report.get(detail.worker, 0)
    if cause is Cause.TIMED_OUT:
        shown = Flag()
        if place > reports.finished:
            reports.put(shown.set)
        else:
            shown.set()
        completions.put_first(_end_once_shown, shown, job, cause, detail)
    elif place > reports.finished:
        reports.put(completions.put, job.end, cause, detail)
    else:
        completions.put(job.end, cause, detail)


def _end_once_shown(shown: Flag, job: Job, cause: Cause, detail: Any) -> None:
    shown.wait(_OUTPUT_SECONDS)
    job.end(cause, detail)


def _launch(engine: "Engine", worker: Worker) -> None:
    backend, size = engine.backend, engine.scheduler.roster.size
    try:
        if worker.state == LEAVING:
            raise CallqError("it is no longer wanted")
        variables = engine.variables[worker.index]
        if engine.cpu_share is not None:
            variables = environment.with_thread_caps(variables, engine.cpu_share)
        capture = engine.output != "inherit"
        backend.launch(Launch(worker.identity, worker.index, variables, capture, size))
    except Exception as error:
        lost = Lost(worker.identity, reason=f"could not be launched: {error}")
        engine.change_only(engine.absorb, [lost])
