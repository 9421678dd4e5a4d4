"""The public ways to submit, which a queue, its views and its sessions all have."""

import concurrent.futures
from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from callq.queue import arguments, setups
from callq.queue.batched import Batched
from callq.queue.calls import FutureCall
from callq.queue.client import Pending
from callq.queue.future import Future
from callq.queue.map import start_map
from callq.queue.retry import Retry
from callq.queue.stream import Stream, StreamCall
from callq.queue.submitter import Seeds, Submitter
from callq.wire import requests
from callq.worker.control import Interrupt

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


class View(Submitter, concurrent.futures.Executor):
    """An Executor for a queue, which applies its options to every task. See `TaskQueue.options`.

    Shutting a view down waits for its own tasks, and leaves the queue running.
    """

    def options(
        self,
        *,
        worker: int | None = None,
        timeout: float | None = None,
        retries: int | Retry | None = None,
        priority: int | None = None,
        seed: int | None = None,
        deadline: float | None = None,
        affinity: Hashable = None,
    ) -> "View":
        """An Executor for this queue whose tasks have these options. None leaves one as it is.

        Args:
            worker: Run on the worker with this index, in its turn by priority and age.
            timeout: Stop a task this many seconds after its function starts.
            deadline: End a task this many seconds after `submit`, whether it waits or runs.
            retries: How many more times to run a task that fails, or a `Retry`.
            priority: Higher runs first. A running task is never displaced.
            seed: The view's first task gets this seed, and later ones get seeds derived from it.
            affinity: A key, such as a customer's id. Tasks prefer the worker that last had one with
                that key, and go to an idle worker only after waiting 0.1 s.
        """
        terms, client = self._terms, self._client
        if worker is not None:
            index = arguments.integer("worker", worker, 0)
            pin = index if client.backend.needs_driver else 0
            if terms.key is not None:
                raise ValueError("a session with a key chooses its own worker")
            if terms.session is not None and terms.pin != index:
                raise ValueError(f"this session is tied to worker {terms.pin}")
            if terms.session is None:
                arguments.worker_index(index, client.indices)
            terms = replace(terms, pin=pin)
        if timeout is not None:
            terms = replace(terms, timeout=arguments.seconds("timeout", timeout, zero=False))
        if deadline is not None:
            terms = replace(terms, deadline=arguments.seconds("deadline", deadline, zero=False))
        if retries is not None:
            retry = retries if isinstance(retries, Retry) else Retry(retries)
            terms = replace(terms, retry=retry._policy())
        if priority is not None:
            terms = replace(terms, priority=arguments.integer("priority", priority))
        if affinity is not None:
            terms = replace(terms, affinity=arguments.affinity(affinity))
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

    # A type checker can follow a future only as the first argument.
    @overload
    def submit(
        self,
        fn: Callable[Concatenate[Item, P], Awaitable[T]],
        first: concurrent.futures.Future[Item],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[T]: ...

    @overload
    def submit(
        self,
        fn: Callable[Concatenate[Item, P], T],
        first: concurrent.futures.Future[Item],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[T]: ...

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run `fn(*args, **kwargs)` in a worker, with the arguments as they are now.

        `fn` may be `async def`. Every argument is the function's own; options go on a view.
        A future anywhere among them arrives as its result: the task waits for it, and fails or is
        cancelled if that is.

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
        except KeyboardInterrupt:  # a prompt keeps the traceback, which keeps the stream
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
        return start_map(self, fn, iterables, timeout, chunksize, buffersize, ordered)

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
        replace = bool(kwargs.pop("replace", False))
        return setups.set_up(self, (fn, args, kwargs), replace)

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
        raises, or outlasts a view's `timeout`, the tasks that use it fail with `ResourceError`
        until a later try succeeds. Once the queue has served a task, half of the workers build at a
        time. It is freed when the handle, and every task that uses it, is gone. Raises
        `SerializationError` if the call cannot be pickled.
        """
        return setups.make_resource(self, (factory, args, kwargs))

    def swap(
        self,
        handle: T,
        # As a union, so that mypy takes T from the handle alone and does not widen it to fit.
        factory: Callable[P, T] | Callable[P, Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[None]:
        """Replace a resource with `factory(*args, **kwargs)`, on one worker at a time.

        Each worker builds the new object beside the old, between two tasks, while the others serve.
        Once the future has ended, every task has the new one. If it raises, because the factory did
        or was stopped, every worker is back on the old one. Raises `ValueError` if a set-up or
        another resource's factory uses the resource.
        """
        return setups.swap(self, handle, (factory, args, kwargs))

    def cancel_all(self) -> int:
        """Cancel this executor's waiting tasks, and interrupt its running ones. It stays open.

        Returns how many there were. Set-ups and swaps go on, and so do running tasks on a backend
        that cannot interrupt them.
        """
        self._client.refuse_a_fork()
        calls = self._own_calls()
        count = sum(call.count_unfinished() for call in calls.values())
        self._client.withdraw(list(calls), wait=True, interrupt=True)
        if not self._client.backend.can_interrupt:
            count -= sum(call.count_unfinished() for call in calls.values())
        return count

    def _own_calls(self) -> dict[int, Pending]:
        calls = self._client.calls.copy()
        ids = list(self._scopes[0].calls) if self._scopes else calls
        return {id: calls[id] for id in ids if id in calls and calls[id].name}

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
        is_interrupted = isinstance(error, KeyboardInterrupt | Interrupt)
        self.shutdown(wait=not is_interrupted, cancel_futures=is_interrupted)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        import asyncio

        is_interrupted = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
        try:
            await asyncio.to_thread(
                self.__exit__, kind, KeyboardInterrupt() if is_interrupted else error, None
            )
        except asyncio.CancelledError:
            await asyncio.to_thread(self.__exit__, kind, KeyboardInterrupt(), None)
            raise

    def __repr__(self) -> str:
        terms = self._terms
        chosen = {"worker": terms.pin, "timeout": terms.timeout, "deadline": terms.deadline}
        chosen |= {
            "retries": terms.retry and terms.retry.retries,
            "priority": terms.priority or None,
        }
        options = "".join(
            f" {name}={value:g}" for name, value in chosen.items() if value is not None
        )
        unfinished = sum(call.count_unfinished() for call in self._own_calls().values())
        state = "closed" if self._is_closed() else "open"
        return f"<callq.{type(self).__name__}{options}: {state}, {unfinished} unfinished>"
