"""Executors that submit to a queue: with options, or as a session on one worker."""

import concurrent.futures
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from time import monotonic
from typing import Any, ParamSpec, Self, TypeVar, overload

from callq.errors import SerializationError, Unsupported
from callq.queue import arguments
from callq.queue.engine import Engine
from callq.queue.failures import without_frames
from callq.queue.future import Future
from callq.queue.jobs import ForgetJob, Job
from callq.queue.map import MapRun, feed_unread_maps
from callq.queue.scope import Scope, is_within
from callq.queue.stream import Stream, StreamJob, wait_past_unread_streams
from callq.scheduler import Retry
from callq.scheduler.model import USER
from callq.wire.calls import Sender
from callq.worker.seeds import derive

P = ParamSpec("P")
T = TypeVar("T")


class Seeds:
    """Hands out the positions in one family of streams."""

    position = 0

    def __init__(self, base: int, family: str) -> None:
        self.base, self.family = base, family


class View(concurrent.futures.Executor):
    """The same queue, with options applied to every task that goes through it."""

    _engine: Engine
    _sender: Sender
    _scope: Scope | None = None
    _seeds: Seeds | None = None
    _terms: dict[str, Any]  # attributes of each task

    def __init__(self, parent: "View", terms: dict[str, Any]) -> None:
        self._parent = parent  # dropping a queue or a session must not end it while views remain
        self._engine, self._sender, self._seeds = parent._engine, parent._sender, parent._seeds
        self._terms = parent._terms | terms
        self._scope = Scope(parent._scope)

    def options(
        self,
        *,
        worker: int | None = None,
        timeout: float | None = None,
        retries: int | Retry | None = None,
        priority: int | None = None,
        seed: int | None = None,
    ) -> "View":
        """An Executor for this queue whose tasks have these options. None leaves one as it is."""
        terms: dict[str, Any] = {}
        if worker is not None:
            terms["pin"] = arguments.integer("worker", worker, 0)
            if (session := self._terms.get("session")) and session.index != worker:
                raise ValueError(f"this session is tied to worker {session.index}")
            if not session and worker >= (size := self._engine.scheduler.roster.size):
                raise ValueError(f"there is no worker {worker}: they are numbered 0 to {size - 1}")
        if timeout is not None:
            if not self._engine.backend.can_interrupt:
                backend = type(self._engine.backend).__name__
                raise Unsupported(f"{backend} cannot interrupt a task, so it cannot time one out")
            terms |= {"timeout": arguments.seconds("timeout", timeout, zero=False), "alone": True}
        if retries is not None:
            retry = retries if isinstance(retries, Retry) else Retry(retries)
            terms["retry"] = retry if retry.retries else None
        if priority is not None:
            terms["priority"] = arguments.integer("priority", priority)
        view = View(self, terms)
        if seed is not None:
            view._seeds = Seeds(arguments.integer("seed", seed, 0), "view")
        return view

    @overload
    def submit(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]: ...

    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run `fn(*args, **kwargs)` in a worker, with the arguments as they are now."""
        job = Job(self._engine)
        self._submit(job, fn, args, kwargs)
        return job.future

    def stream(
        self, fn: Callable[P, Iterable[T] | AsyncIterable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[T]:
        """Run a generator function in a worker, and read its items as they are made."""
        if self._terms.get("retry"):
            raise ValueError("a stream cannot be retried: its reader would get items twice")
        job = StreamJob(self._engine)
        stream: Stream[T] = Stream(job)
        try:
            self._submit(job, fn, args, kwargs)
        except KeyboardInterrupt:  # it may have been sent, and nobody will read it
            stream._leave()
            raise
        return stream

    def map(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        ordered: bool = True,
    ) -> Iterator[T]:
        """As `Executor.map`. With no `chunksize`, chunks are sized by how long the items take."""
        deadline = None if timeout is None else monotonic() + timeout
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        if chunksize is not None:
            chunksize = arguments.integer("chunksize", chunksize, 1)
        recycles = self._engine.scheduler.policy.most_tasks is not None
        if self._terms.get("timeout") or self._terms.get("retry") or recycles:
            chunksize = 1
        return MapRun(self, fn, chunksize).start(iterables, buffersize).results(deadline, ordered)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks through this view. The queue goes on."""
        scope, engine = self._scope, self._engine
        assert scope is not None
        if engine.forked:
            return
        if not cancel_futures:
            feed_unread_maps(engine, scope)
        over = scope.close()
        if cancel_futures:
            engine.change(engine.cancel_where, lambda job: is_within(job.scope, scope))
        if wait and not engine.waits_for_this_thread():
            wait_past_unread_streams(engine, over, scope)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        hurried = isinstance(error, KeyboardInterrupt)
        self.shutdown(wait=not hurried, cancel_futures=hurried)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        import asyncio

        hurried = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
        try:
            await asyncio.to_thread(
                self.__exit__, kind, KeyboardInterrupt() if hurried else error, None
            )
        except asyncio.CancelledError:
            await asyncio.to_thread(self.__exit__, kind, KeyboardInterrupt(), None)
            raise

    def _submit(self, job: Job, fn: Any, args: Any, kwargs: Any) -> None:
        try:
            packed = self._sender.pack_call(fn, args, kwargs, bool(self._seeds))
        except SerializationError as error:
            self._refuse_if_closed()
            job.future.seed = self._skip_seeds(1)
            job.settle(None, without_frames(error))
        else:
            job.call, job.frames, job.kept = packed
            self._enter(job)

    def _enter(self, job: Job) -> None:
        engine = self._engine
        if job.frames:
            job.alone = True  # too large to send twice
        if self._scope is not None:
            vars(job).update(self._terms, scope=self._scope)
        if engine.interpreter.may_have_changed() and engine.interpreter.update():
            engine.change_only(engine.follow_interpreter)
        if self._seeds:
            engine.change(self._admit_seeded, job)
        elif self._scope is None:
            engine.submit_ordinary(job)
        else:
            engine.change(engine.admit, job)

    def _admit_seeded(self, job: Job) -> None:
        self._engine.admit(job)
        if job.role is USER and self._seeds is not None:
            job.seed = self._seeds.base, self._seeds.family, self._seeds.position
            job.future.seed = self._skip_seeds(1 if job.items is None else len(job.items))

    def _skip_seeds(self, count: int) -> int | None:
        """Use up positions, and return the first one's seed."""
        if (seeds := self._seeds) is None:
            return None
        with self._engine.lock:
            seeds.position += count
            return derive(seeds.base, seeds.family, seeds.position - count)

    def _refuse_if_closed(self) -> None:
        if self._engine.scheduler.closing or (self._scope is not None and self._scope.closed):
            raise RuntimeError("cannot schedule new futures after shutdown")


class Session(View):
    """Runs every task on one worker, where `current().session` holds its state."""

    def __init__(self, queue: View) -> None:
        engine, scheduler = queue._engine, queue._engine.scheduler
        queue._refuse_if_closed()
        record = engine.change(scheduler.open_session)
        super().__init__(queue, {"pin": record.index, "session": record})
        self.worker = record.index

        def forget() -> None:
            engine.later(scheduler.close_session, record, ForgetJob(engine, (record.key, None)))

        self._scope = Scope(None, forget)
        weakref.finalize(self, self._scope.close).atexit = False

    def close(self) -> None:
        """Take no more tasks, and free the state once those submitted have ended."""
        self.shutdown(wait=False)
