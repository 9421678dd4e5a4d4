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
from callq.pipeline.building.plan import Branch, Planner, TargetPlan
from callq.pipeline.code.digest import checksum
from callq.pipeline.errors import StaleCode
from callq.pipeline.worker import runner
from callq.pipeline.worker.bundle import pack
from callq.pipeline.worker.isolation import Borrowed, Mismatch
from callq.pipeline.worker.runner import Made, TargetPayload

_TASKS_PER_WORKER = 4  # Enough to keep it busy, without every branch's inputs in memory at once.
_WORTH_SHARING = 1 << 18
_WAIT_FOR_ROOM = 0.05  # A queue that others have filled gives no sign when it has room again.

log = logging.getLogger("callq.pipeline")


class Ended(NamedTuple):
    plan: TargetPlan
    branch: Branch
    outcome: Made | BaseException


@dataclass(slots=True)
class _Task:
    plan: TargetPlan
    branch: Branch
    restarts: int = 0
    """How often the workers had been replaced when it was submitted."""
    was_refused: bool = False


class Submitter:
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
        self._payloads: dict[str, dict[str, Any]] = {}  # A payload, a handle on one, or an error.
        self._lent: list[str] = []
        self._restarts = 0
        self._imports: set[str] = set()  # What targets with a timeout need. Seeding needs numpy.

    def add(self, plan: TargetPlan) -> None:
        self._waiting += (_Task(plan, branch) for branch in plan.todo)
        self._payloads[plan.target.name] = {}

    def release(self, name: str) -> None:
        self._payloads.pop(name, None)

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
                    return Ended(task.plan, task.branch, error)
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
                finished.append(Ended(task.plan, task.branch, future.result()))
        for payload in self._lent:
            del runner.borrowed[payload]
        return [ended for ended in finished if isinstance(ended.outcome, Made)]

    @property
    def _is_wary(self) -> bool:
        """Whether the workers may have run anything at all before this build."""
        return not (self._fresh or self._restarts)

    @cached_property
    def _queue(self) -> "callq.TaskQueue":
        return self._open_queue()

    def _submit(self, task: _Task) -> None:
        target, branch = task.plan.target, task.branch
        payloads = self._payloads[target.name]
        if branch.code.digest not in payloads:
            try:
                payloads[branch.code.digest] = self._prepare(task.plan, branch)
            except Exception as error:
                payloads[branch.code.digest] = error
        if isinstance(payload := payloads[branch.code.digest], Exception):
            raise payload.with_traceback(None)
        inputs = {name: self._planner.pack(name, each) for name, each in branch.elements.items()}
        view = self._queue.options(
            seed=int(checksum([target.name, branch.id]), 16) % 2**63,
            timeout=None if self._debugging else target.timeout,
            retries=target.retries,
        )
        task.restarts = self._restarts
        files = list(task.plan.input_files(branch))
        future = view.submit(runner.run, payload, inputs, files, self._is_wary)
        self._running[future] = task
        future.add_done_callback(self._ended.put)

    def _prepare(self, plan: TargetPlan, branch: Branch) -> Any:
        planner, target, (roots, reach, _) = self._planner, plan.target, branch.code
        bundle = pack(roots, reach, planner.project.names, self._home_is_script)
        inputs = {name: planner.pack(name, each) for name, each in plan.whole.items()}
        store = str(planner.store.folder)
        payload = TargetPayload(uuid.uuid4().hex, self._build, store, target.file, bundle, inputs)
        runner.borrowed[payload.id] = Borrowed(roots, reach, planner.project.names)
        self._lent.append(payload.id)
        if reach.unknown and self._is_wary:
            self._restart()  # A worker cannot vouch for code that the fingerprint does not cover.
        if target.timeout is not None and self._debugging:
            log.warning("`%s` runs without its timeout, because max_workers is 0", target.name)
        elif target.timeout is not None and self._queue.can_interrupt:
            self._imports.update(["numpy.random"], bundle.imported, bundle.packages)
            self._warm_up()
        is_bulky = len(plan.todo) > 1 and payload.size > _WORTH_SHARING
        return self._queue.share(payload) if is_bulky else payload

    def _collect(self, future: Any) -> Ended | None:
        task = self._running.pop(future)
        try:
            outcome = future.exception() or future.result()
        except Exception as error:  # Cancelled by the queue's owner.
            outcome = error
        if not isinstance(outcome, Mismatch):
            return Ended(task.plan, task.branch, outcome)
        if task.was_refused:
            refusal = StaleCode(f"a new worker does not match this process: {outcome}")
            self._payloads[task.plan.target.name][task.branch.code.digest] = refusal
            return Ended(task.plan, task.branch, refusal)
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
