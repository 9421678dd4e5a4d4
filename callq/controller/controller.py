"""`Controller`: named tasks on one or more queues, whose outcomes are popped as they finish."""

import hashlib
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, islice
from queue import SimpleQueue
from typing import Any, Literal, Self, get_args

import callq
from callq import waits
from callq.controller.outcome import Outcome, outcome_of
from callq.controller.progress import progress_bar
from callq.errors import Verdict


class Controller:
    """Owns one TaskQueue, or a group of them by name."""

    def __init__(self, queues: "callq.TaskQueue | Mapping[str, callq.TaskQueue]") -> None:
        self.queues = dict(queues) if isinstance(queues, Mapping) else {"default": queues}
        if not self.queues or not all(isinstance(q, callq.TaskQueue) for q in self.queues.values()):
            raise TypeError(f"a Controller needs a TaskQueue, or a dict of them, not {queues!r}")
        self._views = _with_distinct_seeds(self.queues)
        self._lock = threading.RLock()  # taken directly, since Ctrl-C can leave a Condition held
        self._changed = threading.Condition(self._lock)
        self._in_use: set[str] = set()
        self._unfinished: dict[str, tuple[callq.Future[Any], str]] = {}  # with the queue's name
        self._finished: deque[Outcome] = deque()
        self._load: Counter[str] = Counter()
        self._verdicts: Counter[str] = Counter()
        self._seconds = 0.0
        self._numbers = count(1)
        self._terminated = False

    def push(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        on: str | None = None,
        **options: Any,
    ) -> "callq.Future[Any]":
        """Submit `fn(*args, **kwargs)`. The name is in use until its outcome is popped."""
        if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
            raise TypeError(f"args must be a tuple or a list: did you mean ({args!r},)?")
        on = self._queue_name(on)
        view = self._views[on].options(**options)
        name = self._reserve_name(name)
        try:
            future = view.submit(fn, *args, **(kwargs or {}))
        except BaseException:
            self._in_use.discard(name)
            raise
        with self._lock:
            self._unfinished[name] = future, on
            self._load[on] += 1
        future.add_done_callback(partial(self._record_outcome, name))
        return future

    def _queue_name(self, on: str | None) -> str:
        if on is not None and on not in self.queues:
            raise ValueError(f"no queue is named {on!r}; there are: {', '.join(self.queues)}")
        return next(iter(self.queues)) if on is None else on

    def _reserve_name(self, name: str | None) -> str:
        with self._lock:
            if name in self._in_use:
                raise ValueError(f"the name {name!r} is in use until its outcome is popped")
            while name is None or name in self._in_use:
                name = f"task-{next(self._numbers)}"
            self._in_use.add(name)
            return name

    def _record_outcome(self, name: str, future: "callq.Future[Any]") -> None:
        with self._lock:
            if name in self._unfinished and self._unfinished[name][0] is future:
                self._load[self._unfinished.pop(name)[1]] -= 1
                self._finished.append(self._count(name, future))
                self._changed.notify_all()

    def _count(self, name: str, future: "callq.Future[Any]") -> Outcome:
        outcome = outcome_of(name, future, self._terminated)
        with self._lock:
            self._verdicts[outcome.status] += 1
            self._seconds += outcome.seconds or 0.0
        return outcome

    def _catch_up(self) -> None:
        """Record the futures that are done but whose callbacks have yet to run: the oldest ones."""
        for name, (future, _) in list(islice(self._unfinished.items(), 1000)):
            if future.done():
                self._record_outcome(name, future)

    def wait(self, mode: Literal["all", "one"] = "all", timeout: float | None = None) -> bool:
        """Wait until every task has finished, or until one can be popped. False if it has not."""
        if (wanted := str(mode).strip().lower()) not in ("all", "one"):
            raise ValueError(f'mode must be "all" or "one", not {mode!r}')
        with self._lock:
            self._catch_up()
            self._changed.wait_for(
                lambda: not self._unfinished or (wanted == "one" and self._finished), timeout
            )
            return bool(self._finished) if wanted == "one" else not self._unfinished

    def pop(self) -> Outcome | None:
        """The outcome that finished first, or None. Never waits."""
        with self._lock:
            if not self._finished:
                self._catch_up()
            if not self._finished:
                return None
            self._in_use.remove(self._finished[0].name)
            return self._finished.popleft()

    def collect(self) -> list[Outcome]:
        """Pop every outcome that is ready."""
        with self._lock:
            return list(iter(self.pop, None))

    def empty(self) -> bool:
        """Whether every task has finished and been popped."""
        return not self._in_use

    def saturated(self, on: str | None = None) -> bool:
        """Whether a queue has an unfinished task for each worker that it may have."""
        on = self._queue_name(on)
        with self._lock:
            self._catch_up()
            return self._load[on] >= self.queues[on].max_workers

    def cancel(self, name: str) -> bool:
        """Stop a task, queued or running. False if it had already finished."""
        with self._lock:
            if name not in self._in_use:
                raise KeyError(f"no task is named {name!r}")
            entry = self._unfinished.get(name)
        return entry is not None and entry[0].interrupt()

    def summary(self) -> dict[str, float]:
        """Counts of tasks: unfinished, and by status, popped or not. Also their total seconds."""
        with self._lock:
            self._catch_up()
            counts = {status: self._verdicts[status] for status in get_args(Verdict)}
            return {"unfinished": len(self._unfinished), **counts, "seconds": self._seconds}

    def map(
        self,
        fn: Callable[[Any], Any],
        items: Iterable[Any],
        *,
        on: str | None = None,
        **options: Any,
    ) -> list[Outcome]:
        """Run `fn(item)` for each item, and return the outcomes in order, named by position.

        If Ctrl-C or an error ends it early, the rest is stopped, and the outcomes of the items that
        had finished are left for `collect`.
        """
        view, items = self._views[self._queue_name(on)].options(**options), list(items)
        futures: list[callq.Future[Any]] = []
        done: SimpleQueue[int] = SimpleQueue()
        outcomes: dict[int, Outcome] = {}
        with progress_bar(len(items)) as advance, ExitStack() as on_error:
            on_error.callback(self._keep_finished, futures, outcomes)
            while len(outcomes) < len(items):
                with suppress(callq.QueueFull):
                    while (position := len(futures)) < len(items) and done.empty():
                        futures.append(view.submit(fn, items[position]))
                        futures[-1].add_done_callback(lambda _, at=position: done.put(at))  # type: ignore[misc]
                if len(outcomes) == len(futures):
                    time.sleep(0.01)  # other tasks fill the queue, and nothing says when they end
                    continue
                position = waits.get(done)
                outcomes[position] = self._count(str(position), futures[position])
                advance(outcomes[position].status != "success")
            on_error.pop_all()
        return [outcomes[position] for position in range(len(items))]

    def _keep_finished(
        self, futures: "list[callq.Future[Any]]", counted: dict[int, Outcome]
    ) -> None:
        _stop_all(futures)
        with self._lock:
            for position, future in enumerate(futures):
                if future.status not in (None, "cancel"):
                    outcome = counted.get(position) or self._count(str(position), future)
                    name = outcome.name
                    while name in self._in_use:  # as after an earlier map that was cut short
                        name += "'"
                    self._finished.append(outcome._replace(name=self._reserve_name(name)))

    def terminate(self) -> None:
        """Stop every task and worker now. Unfinished tasks can be popped as cancelled."""
        with self._lock:
            self._catch_up()
            self._terminated = True
        for queue in self.queues.values():
            queue.kill_workers()
        for queue in self.queues.values():
            queue.shutdown()

    def __repr__(self) -> str:
        counts = self.summary()
        ended = "".join(f", {counts[each]} {each}" for each in get_args(Verdict) if counts[each])
        state = f"{counts['unfinished']} unfinished, {len(self._finished)} to pop{ended}"
        return f"<callq.Controller of {', '.join(self.queues)}: {state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        with ExitStack() as stack:
            for queue in self.queues.values():
                stack.push(lambda *later, q=queue: q.__exit__(*(later if later[0] else error)))


def _stop_all(futures: "list[callq.Future[Any]]") -> None:
    for future in reversed(futures):  # or each stop would let the next one start
        with suppress(callq.Unsupported):
            future.interrupt()


def _with_distinct_seeds(queues: "dict[str, callq.TaskQueue]") -> "dict[str, callq.View]":
    views: dict[str, callq.View] = {}
    taken = set()
    for name, queue in queues.items():
        views[name] = queue
        if queue.seed is not None and queue.seed in taken:
            digest = hashlib.sha256(f"{queue.seed:x} {name}".encode()).digest()
            views[name] = queue.options(seed=int.from_bytes(digest[:8]) >> 1)
        taken.add(queue.seed)
    return views
