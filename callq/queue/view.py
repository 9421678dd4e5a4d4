"""Executors that submit to a queue: with options, or as a session on one worker."""

import concurrent.futures
import threading
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, ParamSpec, Self, TypeVar, overload

from callq._compat import FINISHED
from callq.errors import QueueFull, SerializationError, Unsupported
from callq.queue import arguments, setups
from callq.queue.batched import Batched
from callq.queue.calls import Call, FutureCall, Scope
from callq.queue.client import CLOSED, Client
from callq.queue.failures import without_frames
from callq.queue.future import Future
from callq.queue.map import MapRun, is_lazy
from callq.queue.retry import Retry
from callq.queue.stream import Stream, StreamCall
from callq.shipping.calls import Packed
from callq.shipping.resources import Handle, target_of
from callq.wire import requests
from callq.wire.messages import SeedSource
from callq.wire.notices import Cause
from callq.wire.requests import Items, Submit, Terms
from callq.worker.control import Interrupt
from callq.worker.seeds import derive

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


class Seeds:
    """Hands out the positions in one family of streams."""

    def __init__(self, base: int, family: str) -> None:
        self.lock = threading.RLock()  # only callers take it
        self.next: SeedSource = base, family, 0

    def advance(self, count: int) -> None:
        self.next = *self.next[:2], self.next[2] + count


class View(concurrent.futures.Executor):
    """An Executor for a queue, which applies its options to every task. See `TaskQueue.options`.

    Shutting a view down waits for its own tasks, and leaves the queue running.
    """

    def __init__(self, parent: "View | Client", terms: Terms) -> None:
        self._terms = terms
        self._parent = parent  # dropping a queue or a session must not end it while views remain
        self._client: Client = parent._client if isinstance(parent, View) else parent
        self._seeds: Seeds | None = parent._seeds if isinstance(parent, View) else None
        self._scopes: Sequence[Scope] = (
            (Scope(), *parent._scopes) if isinstance(parent, View) else ()
        )

    def options(
        self,
        *,
        worker: int | None = None,
        timeout: float | None = None,
        retries: int | Retry | None = None,
        priority: int | None = None,
        seed: int | None = None,
        deadline: float | None = None,
    ) -> "View":
        """An Executor for this queue whose tasks have these options. None leaves one as it is.

        Args:
            worker: Run on the worker with this index, ahead of the shared backlog.
            timeout: Stop a task this many seconds after its function starts.
            deadline: End a task this many seconds after `submit`, whether it waits or runs.
            retries: How many more times to run a task that fails, or a `Retry`.
            priority: Higher runs first. A running task is never displaced.
            seed: The view's first task gets this seed, and later ones get seeds derived from it.
        """
        terms, client = self._terms, self._client
        if worker is not None:
            index = arguments.integer("worker", worker, 0)
            if terms.session is not None and terms.pin != index:
                raise ValueError(f"this session is tied to worker {terms.pin}")
            if terms.session is None and index >= client.size:
                last = client.size - 1
                raise ValueError(f"there is no worker {index}: they are numbered 0 to {last}")
            terms = replace(terms, pin=index)
        for name, limit in (("timeout", timeout), ("deadline", deadline)):
            if limit is not None and not client.backend.can_interrupt:
                backend = type(client.backend).__name__
                raise Unsupported(f"{backend} cannot interrupt a task, so it cannot keep a {name}")
        if timeout is not None:
            terms = replace(terms, timeout=arguments.seconds("timeout", timeout, zero=False))
        if deadline is not None:
            terms = replace(terms, deadline=arguments.seconds("deadline", deadline, zero=False))
        if retries is not None:
            retry = retries if isinstance(retries, Retry) else Retry(retries)
            terms = replace(terms, retry=retry._policy())
        if priority is not None:
            terms = replace(terms, priority=arguments.integer("priority", priority))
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
        """Run `fn(*args, **kwargs)` in a worker, with the arguments as they are now.

        `fn` may be `async def`. Every argument is the function's own; options go on a view.
        Raises `QueueFull` if `max_pending` tasks are waiting, and `RuntimeError` after a shutdown.
        Whatever else goes wrong, even in pickling, is the future's error.
        """
        call = FutureCall(self._client)
        self._run(call, fn, args, kwargs)
        return call.future

    def stream(
        self, fn: Callable[P, Iterable[T] | AsyncIterable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[T]:
        """Run a generator function, sync or async, in a worker, and read items as they are made."""
        if self._terms.retry:
            raise ValueError("a stream cannot be retried: its reader would get items twice")
        call = StreamCall(self._client)
        try:
            stream: Stream[T] = Stream(call)
            self._run(call, fn, args, kwargs)
        except KeyboardInterrupt:  # at a prompt its traceback is kept, and the stream with it
            call.abandon()
            raise
        return stream

    @overload
    def map(
        self,
        fn: Callable[..., Awaitable[T]],
        /,
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        ordered: bool = True,
    ) -> Iterator[T]: ...

    @overload
    def map(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        ordered: bool = True,
    ) -> Iterator[T]: ...

    def map(
        self,
        fn: Any,
        /,
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        ordered: bool = True,
    ) -> Iterator[Any]:
        """Run `fn` on each item, as the built-in `map` does, and return an iterator of results.

        An item's error is raised in its turn, and the results after it can still be read. Closing
        the iterator, or dropping it halfway, cancels the items that have not started.

        Args:
            timeout: Raise `TimeoutError` if the results have not all come within this many seconds.
            chunksize: How many items travel together. By default it follows how long they take.
            buffersize: Read only this many items, or chunks of `chunksize`, ahead of the results.
            ordered: If false, results come as they finish.
        """
        deadline = None if timeout is None else monotonic() + timeout
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        if chunksize is not None:
            chunksize = arguments.integer("chunksize", chunksize, 1)
        self._refuse_if_closed()
        client = self._client
        run, ahead = (
            MapRun(client, self, fn, chunksize, self._terms.deadline),
            buffersize and buffersize * (chunksize or 1),
        )
        if ahead is None and client.max_pending is not None and is_lazy(iterables):
            ahead, client.unread_maps[run] = client.max_pending, self._scopes
        try:
            run.start(iterables, ahead)
            return run.results(deadline, ordered)
        except (KeyboardInterrupt, Interrupt):
            run.cancel(wait=False)
            raise

    @overload
    def batched(
        self,
        fn: Callable[[list[Item]], Awaitable[Iterable[T | BaseException]]],
        *,
        max_size: int,
        max_wait: float = 0.0,
        isolate: bool = True,
    ) -> Batched[Item, T]: ...

    @overload
    def batched(
        self,
        fn: Callable[[list[Item]], Iterable[T | BaseException]],
        *,
        max_size: int,
        max_wait: float = 0.0,
        isolate: bool = True,
    ) -> Batched[Item, T]: ...

    def batched(
        self, fn: Any, *, max_size: int, max_wait: float = 0.0, isolate: bool = True
    ) -> Batched[Any, Any]:
        """Take items one at a time for `fn`, which takes a list and returns as many results.

        A batch is formed from what is waiting at the moment a worker is free. A result that is an
        exception fails its own item.

        Args:
            max_size: The most items in a batch.
            max_wait: Seconds that an item may wait for a fuller batch while a worker is free.
            isolate: If `fn` raises, split the batch and run it again, until only the items that
                cause the error have failed. Turn this off if `fn` must not see an item twice.
        """
        if not callable(fn):
            raise TypeError(f"batched takes a function of a list, not {fn!r}")
        size, wait = (
            arguments.integer("max_size", max_size, 1),
            arguments.seconds("max_wait", max_wait),
        )
        # Inline, nothing else can arrive while the caller waits.
        wait *= self._client.backend.needs_driver
        return Batched(self, fn, requests.Batching(b"", size, wait, bool(isolate)))

    @overload
    def setup(
        self, fn: Callable[..., object], /, *args: Any, replace: bool, **kwargs: Any
    ) -> Future[None]: ...

    @overload
    def setup(
        self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[None]: ...

    def setup(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[None]:
        """Run `fn(*args, **kwargs)` on every worker, present and future.

        On each worker it comes after the tasks submitted before it, and before those submitted
        after it. If it fails, times out or is interrupted, its future raises, and the workers that
        ran it are replaced. For a model or any other object, `resource` and `swap` do better.

        Args:
            replace: Drop this function's earlier calls from what later workers replay.
        """
        client, replace = self._client, bool(kwargs.pop("replace", False))
        return self._post_control(
            "set-up",
            lambda call: setups.pack(client, call.id, call.terms, (fn, args, kwargs), replace),
        )

    @overload
    def resource(
        self, factory: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    def resource(self, factory: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    def resource(self, factory: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Build `factory(*args, **kwargs)` once in each worker, present and future.

        Returns at once, with a handle that stands for each worker's own object. Submit its methods,
        as in `q.submit(model.embed, texts)`, or use it as an argument or a global. If the factory
        raises, or outlasts a view's `timeout`, the tasks that use it fail with `ResourceError`. It
        is freed when the handle, and every task that uses it, is gone. Raises `SerializationError`
        if the call cannot be pickled.
        """
        self._refuse_if_closed()
        if self._terms.pin is not None:
            raise ValueError("a resource is for every worker, so it cannot be tied to one")
        terms = Terms(timeout=self._terms.timeout)
        return setups.make_resource(self._client, terms, (factory, args, kwargs))

    def swap(
        self, handle: object, factory: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[None]:
        """Replace a resource with `factory(*args, **kwargs)`, on one worker at a time.

        Each worker builds the new object beside the old, between two tasks, while the others serve.
        Once the future has ended, every task has the new one. If it raises, because the factory did
        or was stopped, every worker is back on the old one. Raises `ValueError` if a set-up or
        another resource's factory uses the resource.
        """
        if not isinstance(handle, Handle) or target_of(handle, self._client.sender.script)[1]:
            raise TypeError(f"swap takes the handle that resource() returned, not {handle!r}")
        resource, _ = target_of(handle, self._client.sender.script)
        new = factory, args, kwargs
        return self._post_control("swap", lambda call: setups.pack_swap(call, resource, new))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks through this view. The queue goes on.

        Args:
            wait: Return only once the view's tasks have ended.
            cancel_futures: Cancel those that have not started.
        """
        client, scope = self._client, self._scopes[0]
        if client.forked:
            return
        if not cancel_futures:
            client.feed_unread_maps(scope)
        scope.closed = True
        if (ids := list(scope.calls)) and cancel_futures:
            client.withdraw(ids, wait=True)
        self._on_closed()
        if ids and wait and not client.waits_for_this_thread():
            client.post(requests.Hurry(client.id, ids))
            if scope.calls:
                scope.emptied.wait()

    def _on_closed(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        hurried = isinstance(error, KeyboardInterrupt | Interrupt)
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

    def _run(self, call: FutureCall, fn: Any, args: Any, kwargs: Any) -> None:
        if self._terms.deadline is not None:
            call.expires = monotonic() + self._terms.deadline
        try:
            packed = self._client.sender.pack_call(fn, args, kwargs)
        except SerializationError as error:
            call.future.seed = self._skip(1)
            call.settle(FINISHED, None, without_frames(error))
            return
        if self._seeds is None:
            self._post(call, packed, self._terms)
        else:
            self._submit(call, packed)

    def _submit_item(self, call: FutureCall, pack: Callable[[], tuple[Packed, Terms]]) -> None:
        if self._terms.deadline is not None:
            call.expires = monotonic() + self._terms.deadline
        try:
            packed, terms = pack()
        except SerializationError as error:
            self._refuse_if_closed()
            call.settle(FINISHED, None, without_frames(error))
        else:
            self._post(call, packed, terms)

    def _skip(self, count: int) -> int | None:
        """What could not be pickled still takes its turn among the seeds. Returns the first."""
        self._refuse_if_closed()
        if (seeds := self._seeds) is None:
            return None
        with seeds.lock:
            first = derive(*seeds.next)
            seeds.advance(count)
        return first

    def _submit(self, call: Call, packed: Packed, items: Items | None = None) -> None:
        if (seeds := self._seeds) is None:
            self._post(call, packed, self._terms, None, items)
            return
        with seeds.lock:  # a task that is refused takes no turn
            if isinstance(call, FutureCall):
                call.future.seed = derive(*seeds.next)
            self._post(call, packed, self._terms, seeds.next, items)
            seeds.advance(1 if items is None else items.size)

    def _post(
        self,
        call: Call,
        packed: Packed,
        terms: Terms,
        seed: SeedSource | None = None,
        items: Items | None = None,
    ) -> None:
        client = self._client
        body, frames, shared, call.kept = packed
        call.terms, call.scopes = terms, self._scopes
        if client.dormant or client.interpreter.may_have_changed():
            client.prepare()
        id, kind = call.id, call.kind
        call.post(
            Submit(client.id, id, body, frames, shared, terms, kind, seed, items, call.expires)
        )
        if client.max_pending is not None and isinstance(call, FutureCall) and terms.refusable:
            call.ask()
            if call.ended is not None and call.ended.cause is Cause.REFUSED:
                raise QueueFull(f"max_pending tasks ({client.max_pending}) are already waiting")

    def _post_control(self, what: str, make: Callable[[FutureCall], Any]) -> Future[None]:
        """For a set-up or a swap, which takes only the view's limits on time."""
        self._refuse_if_closed()
        if self._terms.pin is not None:
            raise ValueError(f"a {what} is for every worker, so it cannot be tied to one")
        call = FutureCall(self._client)
        call.scopes = self._scopes
        call.terms = Terms(timeout=self._terms.timeout, deadline=self._terms.deadline)
        try:
            request = make(call)
        except SerializationError as error:
            call.settle(FINISHED, None, without_frames(error))
        else:
            request.task.expires = call.terms.deadline and monotonic() + call.terms.deadline
            self._client.follow_interpreter()
            call.post(request)
        return call.future

    def _refuse_if_closed(self) -> None:
        self._client.refuse_a_fork()
        if self._client.closing or any(scope.closed for scope in self._scopes):
            raise RuntimeError(CLOSED)
