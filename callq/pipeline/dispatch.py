"""Hands branches to a queue, a few at a time, and replaces workers that hold stale code."""

import logging
import sys
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import callq
from callq.pipeline import runner
from callq.pipeline.digest import checksum
from callq.pipeline.errors import StaleCode
from callq.pipeline.isolation import Borrowed, Mismatch
from callq.pipeline.plan import Branch, Planner, Step
from callq.pipeline.recipe import pack
from callq.pipeline.runner import Job, Made

_TASKS_PER_WORKER = 4  # Enough to keep it busy, without every branch's inputs in memory at once.
_WORTH_SHARING = 1 << 18
_WAIT_FOR_ROOM = 0.05  # A queue that others have filled gives no sign when it has room again.

log = logging.getLogger("callq.pipeline")


class Ended(NamedTuple):
    step: Step
    branch: Branch
    outcome: Made | BaseException


@dataclass(slots=True)
class _Task:
    step: Step
    branch: Branch
    restarts: int = 0
    """How often the workers had been replaced when it was submitted."""
    was_refused: bool = False


class Dispatcher:
    """Opens its queue only if something has to run. A `fresh` queue has run nothing else."""

    def __init__(
        self,
        planner: Planner,
        open_queue: Callable[[], "callq.TaskQueue"],
        fresh: bool,
        home_is_script: bool,
        debugging: bool,
    ) -> None:
        self._planner = planner
        self._open_queue = open_queue
        self._fresh = fresh
        self._home_is_script = home_is_script
        self._debugging = debugging
        self._build = uuid.uuid4().hex
        self._waiting: deque[_Task] = deque()
        self._running: dict[callq.Future[Any], _Task] = {}
        self._ended: SimpleQueue[Future[Any]] = SimpleQueue()
        self._jobs: dict[str, dict[str, Any]] = {}  # A job, a handle on one, or an error.
        self._lent: list[str] = []
        self._restarts = 0
        self._imports: set[str] = set()  # What targets with a timeout need. Seeding needs numpy.

    def add(self, step: Step) -> None:
        self._waiting += (_Task(step, branch) for branch in step.todo)
        self._jobs[step.target.name] = {}

    def release(self, name: str) -> None:
        self._jobs.pop(name, None)

    def next(self) -> Ended:
        """Wait for a branch to end. Those that have ended come first, so that they get stored."""
        while True:
            has_room = len(self._running) < _TASKS_PER_WORKER * max(self._queue.max_workers, 1)
            if self._waiting and has_room and self._ended.empty():
                task = self._waiting.popleft()
                try:
                    self._submit(task)
                except callq.QueueFull:
                    self._waiting.appendleft(task)
                    with suppress(Empty):
                        self._ended.put(self._ended.get(timeout=_WAIT_FOR_ROOM))
                except Exception as error:
                    return Ended(task.step, task.branch, error)
            elif ended := self._collect(self._ended.get()):
                return ended

    def abandon(self) -> list[Ended]:
        """Stop what is still running. Returns the branches that had just succeeded."""
        finished = []
        for future, task in reversed(self._running.items()):
            if not future.done():
                with suppress(callq.Unsupported):
                    future.interrupt()
            elif not future.cancelled() and future.exception() is None:
                finished.append(Ended(task.step, task.branch, future.result()))
        for job in self._lent:
            del runner.borrowed[job]
        return [ended for ended in finished if isinstance(ended.outcome, Made)]

    @property
    def _is_wary(self) -> bool:
        """Whether the workers may have run anything at all before this build."""
        return not (self._fresh or self._restarts)

    @cached_property
    def _queue(self) -> "callq.TaskQueue":
        return self._open_queue()

    def _submit(self, task: _Task) -> None:
        target, branch = task.step.target, task.branch
        jobs = self._jobs[target.name]
        if branch.code.digest not in jobs:
            try:
                jobs[branch.code.digest] = self._prepare(task.step, branch)
            except Exception as error:
                jobs[branch.code.digest] = error
        if isinstance(job := jobs[branch.code.digest], Exception):
            raise job.with_traceback(None)
        inputs = {name: self._planner.pack(name, each) for name, each in branch.elements.items()}
        view = self._queue.options(
            seed=int(checksum([target.name, branch.id]), 16) % 2**63,
            timeout=None if self._debugging else target.timeout,
            retries=target.retries,
        )
        task.restarts = self._restarts
        files = list(task.step.input_files(branch))
        future = view.submit(runner.run, job, inputs, files, self._is_wary)
        self._running[future] = task
        future.add_done_callback(self._ended.put)

    def _prepare(self, step: Step, branch: Branch) -> Any:
        planner, target, (roots, reach, _) = self._planner, step.target, branch.code
        recipe = pack(roots, reach, planner.project.names, self._home_is_script)
        inputs = {name: planner.pack(name, each) for name, each in step.whole.items()}
        store = str(planner.store.folder)
        job = Job(uuid.uuid4().hex, self._build, store, target.file, recipe, inputs)
        runner.borrowed[job.id] = Borrowed(roots, reach, planner.project.names)
        self._lent.append(job.id)
        if reach.unknown and self._is_wary:
            self._restart()  # A worker cannot vouch for code that the fingerprint does not cover.
        if target.timeout is not None and self._debugging:
            log.warning("`%s` runs without its timeout, because max_workers is 0", target.name)
        elif target.timeout is not None and self._queue.can_interrupt:
            self._imports.update(["numpy.random"], recipe.imported, recipe.packages)
            self._warm_up()
        is_bulky = len(step.todo) > 1 and job.size > _WORTH_SHARING
        return self._queue.share(job) if is_bulky else job

    def _collect(self, future: Any) -> Ended | None:
        task = self._running.pop(future)
        try:
            outcome = future.exception() or future.result()
        except Exception as error:  # Cancelled by the queue's owner.
            outcome = error
        if not isinstance(outcome, Mismatch):
            return Ended(task.step, task.branch, outcome)
        if task.was_refused:
            refusal = StaleCode(f"a new worker does not match this process: {outcome}")
            self._jobs[task.step.target.name][task.branch.code.digest] = refusal
            return Ended(task.step, task.branch, refusal)
        if task.restarts == self._restarts:
            log.info("replacing the workers, as one does not match this process: %s", outcome)
            self._restart()
        task.was_refused = True
        self._waiting.appendleft(task)
        return None

    def _restart(self) -> None:
        self._restarts += 1
        self._queue.restart()
        if self._imports:
            self._warm_up()

    def _warm_up(self) -> None:
        self._queue.broadcast(runner.warm_up, sys.path, sorted(self._imports))
