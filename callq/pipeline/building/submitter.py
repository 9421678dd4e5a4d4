"""Hands branches to their queues, a few at a time, and replaces workers that hold stale code."""

import logging
import pickle
import sys
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import callq
from callq import waits
from callq.errors import Verdict
from callq.pipeline.building.plan import BranchPlan, Input, Planner, TargetPlan
from callq.pipeline.building.project import Code
from callq.pipeline.building.queues import OwnQueue
from callq.pipeline.code import sources
from callq.pipeline.errors import StaleCode
from callq.pipeline.graph import DEFAULT_QUEUE
from callq.pipeline.observed.watch import WatchSettings
from callq.pipeline.worker import runner
from callq.pipeline.worker.bundle import CodeBundle, pack
from callq.pipeline.worker.isolation import Borrowed, Mismatch
from callq.pipeline.worker.runner import StoreUnreachable, TargetPayload, TaskOutput
from callq.pipeline.worker.seeding import derive_seed
from callq.pipeline.worker.setup import Setup, aliases

# Enough to keep a worker busy, without every branch's inputs in memory at once. A worker that sees
# the store reads large inputs from there, so it can be given more tasks.
_TASKS_PER_WORKER, _TASKS_IN_PLACE = 4, 16
_WAIT_FOR_ROOM = 0.05  # A queue that others have filled gives no sign when it has room again.

log = logging.getLogger("callq.pipeline")


class EndedTask(NamedTuple):
    plan: TargetPlan
    branch: BranchPlan
    outcome: TaskOutput | BaseException
    seconds: float | None = None
    warnings: Sequence[str] = ()
    status: Verdict = "error"  # if the outcome is an exception


@dataclass(slots=True)
class _Task:
    plan: TargetPlan
    branch: BranchPlan
    restarts: int = 0
    """How often the workers had been replaced when this task was submitted."""
    was_refused: bool = False

    def end(
        self, outcome: TaskOutput | BaseException, future: "callq.Future[Any] | None"
    ) -> EndedTask:
        if future is None:
            return EndedTask(self.plan, self.branch, outcome)
        warnings = [str(each) for each in future.warnings]
        status: Verdict = "error" if future.status == "success" else future.status or "cancel"
        return EndedTask(self.plan, self.branch, outcome, future.seconds, warnings, status)


Event = Callable[[], EndedTask | None]
"""Any thread may post an event. The build's thread calls it."""


class Submitters:
    """A submitter for each open queue. They take turns, so a full queue holds up no other."""

    def __init__(self, planner: Planner, debugging: bool) -> None:
        self._planner, self._debugging = planner, debugging
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._by_queue: dict[callq.TaskQueue, _Submitter] = {}  # A lent one may have two names.

    def add(self, plan: TargetPlan) -> None:
        source = self._planner.queues[plan.target.on]
        try:
            queue = source.open()
        except Exception as error:
            if not isinstance(source, OwnQueue):  # Then an option of `make` is wrong.
                raise
            for branch in plan.todo:
                self._events.put(partial(EndedTask, plan, branch, error))
            return
        if queue not in self._by_queue:
            debugging = self._debugging and plan.target.on == DEFAULT_QUEUE
            options = source.is_fresh, debugging
            self._by_queue[queue] = _Submitter(self._planner, queue, self._events.put, *options)
        self._by_queue[queue].add(plan)

    def release(self, name: str) -> None:
        for each in self._by_queue.values():
            each.release(name)

    def next(self) -> EndedTask:
        """Wait for a branch to end. Ended branches are returned before any more are submitted."""
        submitters = self._by_queue.values()
        while True:
            if self._events.empty() and sum(each.submit_next() for each in submitters):
                continue
            timeout = _WAIT_FOR_ROOM if any(each.is_full for each in submitters) else None
            with suppress(Empty):
                if ended := waits.get(self._events, timeout)():
                    return ended

    def abandon(self) -> list[EndedTask]:
        return [ended for each in self._by_queue.values() for ended in each.abandon()]


class _Submitter:
    """Feeds one queue. Only a queue that `is_fresh`, opened for this build alone, is traced."""

    def __init__(
        self,
        planner: Planner,
        queue: "callq.TaskQueue",
        post: Callable[[Event], None],
        is_fresh: bool,
        debugging: bool,
    ) -> None:
        self._planner, self._queue, self._post = planner, queue, post
        self._is_fresh, self._debugging = is_fresh, debugging
        self.is_full = False
        self._is_tracing = False  # Whether the current workers may have a seccomp filter.
        self._in_place = True  # Whether the workers are assumed to see the store.
        self._waiting: deque[_Task] = deque()
        self._running: dict[callq.Future[Any], _Task] = {}
        # By target and code digest: a pickled payload, a handle on a shared one, or an error.
        self._payloads: dict[str, dict[str, Any]] = {}
        self._lent: list[str] = []
        self._setup = cache(self._make_setup)
        self._named: set[str] = set()  # The statements that a warning has named.
        self._warming: bytes | None = None  # A payload whose `setup` or script is slow to start.
        self._restarts = 0
        # A future for each new worker that is still starting.
        self._starting: set[Future[None]] = set()
        # Imported ahead of time, so that no timeout is spent on it.
        self._imports: set[str] = set()

    def add(self, plan: TargetPlan) -> None:
        self._waiting += (_Task(plan, branch) for branch in plan.todo)
        self._payloads[plan.target.name] = {}

    def release(self, name: str) -> None:
        self._payloads.pop(name, None)

    def submit_next(self) -> bool:
        """Returns whether there was a branch to submit, and room for it."""
        each = _TASKS_IN_PLACE if self._in_place else _TASKS_PER_WORKER
        has_room = len(self._running) < each * max(self._queue.max_workers, 1)
        self.is_full = False
        if not (self._waiting and has_room and self._can_start_next()):
            return False
        task = self._waiting.popleft()
        try:
            self._submit(task)
        except callq.QueueFull:
            self._waiting.appendleft(task)
            self.is_full = True
        except Exception as error:
            self._post(partial(task.end, error, None))
        return not self.is_full

    def abandon(self) -> list[EndedTask]:
        """Interrupt the running branches, and return them with any that had just ended."""
        finished = []
        for future, task in reversed(self._running.items()):
            if not future.done():
                with suppress(callq.Unsupported):
                    future.interrupt()
                outcome: Any = callq.TaskInterrupted("the build was stopped")
            else:
                outcome = _outcome(future)
            if not isinstance(outcome, Mismatch | StoreUnreachable):
                finished.append(task.end(outcome, future))
        for bundle in self._lent:
            del runner.borrowed[bundle]
        return finished

    @property
    def _is_reused(self) -> bool:
        """Whether the workers may have run other tasks before this build."""
        return not (self._is_fresh or self._restarts)

    @cached_property
    def _inbox(self) -> str:
        return self._planner.store.open_inbox(uuid.uuid4().hex)

    def _traces(self, plan: TargetPlan) -> bool:
        return self._is_fresh and plan.target.trace

    def _can_start_next(self) -> bool:
        """A seccomp filter cannot be removed, so an untraced target waits for new workers."""
        if (traces := self._traces(self._waiting[0].plan)) != self._is_tracing:
            if self._running:
                return False
            was_tracing, self._is_tracing = self._is_tracing, traces
            if was_tracing:
                self._restart()
        return not self._starting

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
        inputs = pickle.dumps(self._pack(branch.elements), 5)
        view = self._queue.options(
            seed=derive_seed(target.name, branch.id, *branch.code.seeds),
            timeout=None if self._debugging else target.timeout,
            retries=target.retries,
        )
        task.restarts = self._restarts
        future = view.submit(runner.run, payload, inputs, self._is_reused)
        self._running[future] = task
        self._when_done(future, self._collect)

    def _prepare(self, plan: TargetPlan, branch: BranchPlan) -> Any:
        target, code = plan.target, branch.code
        bundle, scope = self._lend(code, target.ignore, self._traces(plan))
        unseen = (each.statement.title for each in code.effects if not each.is_counted)
        inputs, own = self._pack(plan.whole), next(unseen, "")
        setup, same = self._setup(scope.trace), aliases(code, self._planner.project.setup)
        payload = TargetPayload(
            self._inbox, target.file, scope, code.settings, bundle, inputs, setup, same, own
        )
        if code.reach.unknown and self._is_reused:
            self._restart()  # A reused worker cannot check code that the fingerprint misses.
            wait(self._starting)
        if target.timeout is not None and self._debugging:
            log.warning("`%s` runs without its timeout, because max_workers is 0", target.name)
        elif target.timeout is not None and not self._queue.can_interrupt:
            raise callq.Unsupported(f"`{target.name}` has a timeout, but its worker cannot stop")
        elif target.timeout is not None:
            self._imports.update(
                ["numpy.random"], bundle.imported, bundle.packages, scope.data_modules
            )
            if setup or bundle.script:
                self._warming = pickle.dumps(replace(payload, inputs={}), 5)
            self._warm_up()
        data = pickle.dumps(payload, 5)
        is_bulky = len(plan.todo) > 1 and len(data) >= runner.WORTH_SHARING
        return self._queue.share(data) if is_bulky else data

    def _lend(
        self, code: Code, ignore: tuple[str, ...], trace: bool
    ) -> tuple[CodeBundle, WatchSettings]:
        """Pack some code for worker processes, and lend it to any worker in this one."""
        project = self._planner.project
        bundle = pack(code.roots, code.reach, project.names, project.home, code.effects)
        runner.borrowed[bundle.id] = Borrowed(code.roots, code.reach, project.names)
        self._lent.append(bundle.id)
        self._warn_of_unrun_statements(code)
        configured = {each.module for each in code.effects if each.is_counted}
        configured |= {bundle.script.name_in_workers} if bundle.script else set()
        store, data_modules = str(self._planner.store.folder), sources.data_modules(code.reach)
        return bundle, WatchSettings(store, ignore, trace, frozenset(configured), data_modules)

    def _warn_of_unrun_statements(self, code: Code) -> None:
        lacking = (each.statement.title for each in code.effects if not each.is_in_workers)
        for title in () if self._queue._client.backend.in_process else lacking:
            if title not in self._named:
                self._named.add(title)
                log.warning(
                    "workers do not run this statement; if targets need it, move it to a function "
                    "and give that to `Pipeline(setup=...)`: %s",
                    title,
                )

    def _make_setup(self, trace: bool) -> Setup | None:
        """`setup` counts for every target, so it ignores only what they all ignore."""
        if (code := (project := self._planner.project).setup) is None:
            return None
        ignored = set.intersection(*(set(each.ignore) for each in project.targets.values()))
        return Setup(code.digest, *self._lend(code, tuple(sorted(ignored)), trace), code.settings)

    def _pack(self, inputs: dict[str, Input]) -> dict[str, runner.Packed]:
        return {x: self._planner.pack(x, each, self._in_place) for x, each in inputs.items()}

    def _collect(self, future: Any) -> EndedTask | None:
        task, outcome = self._running.pop(future), _outcome(future)
        if isinstance(outcome, StoreUnreachable):
            if self._in_place:
                self._in_place = False
                self._payloads = {name: {} for name in self._payloads}
            self._waiting.appendleft(task)
            return None
        if isinstance(outcome, TaskOutput) and (name := self._stale_class(outcome)):
            outcome = Mismatch(f"it loaded another version of `{name}`")
        if not isinstance(outcome, Mismatch):
            return task.end(outcome, future)
        if task.was_refused:
            refusal = StaleCode(f"a new worker does not match this process: {outcome}")
            self._payloads[task.plan.target.name][task.branch.code.digest] = refusal
            return task.end(refusal, None)
        if task.restarts == self._restarts:
            log.info("replacing the workers, as one does not match this process: %s", outcome)
            self._restart()
        task.was_refused = True
        self._waiting.appendleft(task)
        return None

    def _stale_class(self, output: TaskOutput) -> str | None:
        if not (theirs := output.unpickled_digests):
            return None
        project = self._planner.project
        ours = runner.definition_digests(list(filter(project.defines, theirs)), project.names)
        return next((name for name in ours if ours[name] != theirs[name]), None)

    def _restart(self) -> None:
        """Workers are replaced one at a time, and only a broadcast waits for the new ones."""
        self._restarts += 1
        self._queue.restart()
        for future in self._warm_up():
            self._starting.add(future)
            self._when_done(future, self._starting.discard)

    def _when_done(self, future: Future[Any], handle: Callable[[Any], EndedTask | None]) -> None:
        future.add_done_callback(lambda done: self._post(partial(handle, done)))

    def _warm_up(self) -> "Sequence[Future[None]]":
        imports = sorted(self._imports)
        return self._queue.broadcast(
            runner.warm_up, sys.path, imports, self._is_tracing, self._warming
        )


def _outcome(future: "Future[Any]") -> Any:
    if future.cancelled():  # The owner of a lent queue may cancel its tasks.
        return callq.TaskInterrupted("the task was cancelled")
    error = future.exception()
    return pickle.loads(future.result()) if error is None else error
