"""What workers and their backend report: passed to the scheduler, then to whoever waits."""

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from callq.backend import Event, Frame, Joined, Leaving, Lost, Message, Printed, Spoke
from callq.queue import reports
from callq.queue.failures import Loss, Raised
from callq.queue.jobs import Job
from callq.queue.progress import Progress
from callq.scheduler.model import STARTUP, Worker
from callq.wire.messages import ITEM, LOG, PARCEL, PROGRESS, REPLY, STARTED, decode, encode
from callq.wire.parcels import Parcel

if TYPE_CHECKING:
    from callq.queue.engine import Engine


class Link:
    """One worker, as its queue knows it. Public methods run under the engine's lock."""

    pid: int | None = None

    def __init__(self, engine: "Engine", worker: Worker) -> None:
        self.engine, self.worker = engine, worker
        self.parcels: set[int] = set()
        self._stdout, self._stderr = reports.Lines(), reports.Lines()

    def send(self, jobs: list[Any]) -> None:
        messages: list[Message] = []
        index = self.worker.index
        for job in jobs:
            for kept in job.kept:
                if type(kept) is Parcel and kept.key not in self.parcels:
                    self.parcels.add(kept.key)
                    head = encode((PARCEL, 0, None, None, False, kept.description))
                    messages.append((0, head, kept.frames))
            head, frames = job.order(index)
            messages.append((job.number, head, frames))
        self.engine.backend.send(self.worker.identity, messages)

    def absorb(self, event: Event) -> None:
        scheduler = self.engine.scheduler
        if type(event) is Spoke:
            self._hear(event.messages)
        elif isinstance(event, Printed):
            lines = self._stdout if event.stream == 1 else self._stderr
            self._print(event.stream, lines.feed(event.data))
        elif isinstance(event, Joined):
            self.pid = event.pid
            scheduler.joined(self.worker)
        elif isinstance(event, Leaving):
            scheduler.retire(self.worker)
        elif isinstance(event, Lost):
            self._flush_output()
            tail = self._stderr.tail()
            loss = Loss(self.worker.index, self.pid, event.exitcode, event.reason, tail)
            scheduler.lost(self.worker, event.last_started, loss)
            del self.engine.links[self.worker.identity]

    def _hear(self, messages: Sequence[Message]) -> None:
        worker, finished = self.worker, self.engine.scheduler.finished
        ended = []
        for number, head, frames in messages:
            content = decode(head)
            job: Any = worker.sent[0] if worker.sent and worker.sent[0].number == number else None
            if content[0] != REPLY:
                self._take_report(job, content[0], content[1], frames)
            elif job is not None:
                _, seconds, failure, done, outcome = content
                raised = None
                if type(outcome) is dict:
                    raised = Raised(worker.index, seconds, outcome)
                    self._note_failed_start(job, raised)
                if job := finished(worker, seconds, failure, done, raised):
                    ended.append((job, content, frames))
        if self._stdout.partial or self._stderr.partial:
            self._flush_output()
        if ended:
            self.engine.afterwards.append((self._complete, (ended,)))

    def _complete(self, ended: list[tuple[Job, Any, Sequence[Frame]]]) -> None:
        index, lane = self.worker.index, self.engine.reports
        last_report = self.engine.last_report.get(index, 0)
        for job, content, frames in ended:
            if last_report > lane.finished:
                lane.put(job.complete, index, content, frames)  # behind what it printed
            else:
                job.complete(index, content, frames)

    def _note_failed_start(self, job: Job, raised: Raised) -> None:
        """With other workers up, no future may ever show this."""
        if job.role is STARTUP and self.engine.scheduler.roster.ready:
            logger, summary = logging.getLogger("callq"), raised.sealed["summary"]
            self._report(logger.error, "worker %d could not start: %s", raised.worker, summary)

    def _take_report(self, job: Any, kind: int, content: Any, frames: Sequence[Frame]) -> None:
        if kind == LOG:
            self._report(reports.log, self.worker.index, content, self.engine.output != "discard")
        elif kind not in (STARTED, ITEM, PROGRESS):
            self._report(self._warn, job, content)
        elif job is None:
            return  # from a thread that has outlived its task
        elif kind == STARTED:
            self.engine.scheduler.started(self.worker)
        elif kind == ITEM:
            job.feed.add(content, frames)
        elif job.future._job is job:
            job.progress = job.progress or Progress(job.future)
            job.progress.unseen.append((content, frames))
            self.engine.afterwards.append((self.engine.completions.put, (job.progress.show,)))

    def _warn(self, job: Job | None, content: Any) -> None:
        warning, is_error = self.engine.warner.warn(self.worker.index, content)
        if job is not None and job.future._job is job:
            job.future.warnings = [*job.future.warnings, warning]
            if is_error and job.warning is None:
                job.warning = warning
        elif is_error:
            reports.show_warning(warning, content)

    def _flush_output(self) -> None:
        self._print(1, self._stdout.flush())
        self._print(2, self._stderr.flush())

    def _print(self, stream: int, data: bytes) -> None:
        if data and self.engine.output != "discard":
            self._report(reports.write, stream, self.worker.index, data)

    def _report(self, work: Callable[..., object], *args: Any) -> None:
        self.engine.afterwards.append((self._pass_on, (work, args)))

    def _pass_on(self, work: Callable[..., object], args: tuple[Any, ...]) -> None:
        lane = self.engine.reports
        lane.put(work, *args)
        self.engine.last_report[self.worker.index] = lane.submitted
