"""TaskQueue: an Executor whose workers keep their state."""

import os
import weakref
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, cast, overload

from callq import forks, shipping
from callq.backend import Backend
from callq.errors import SerializationError, Unsupported
from callq.plugins import DEFAULT_BACKEND, find_plugin, make_backend
from callq.pool import InlineMailbox, Mailbox, Policy, Pool, ThreadMailbox, environment
from callq.queue import arguments, lifetime, setups, shared_pools, start_methods
from callq.queue.calls import FutureCall, StackCall
from callq.queue.client import Client
from callq.queue.future import Future
from callq.queue.observers import Event
from callq.queue.session import Session
from callq.queue.submitter import Seeds
from callq.queue.view import View
from callq.wire import requests
from callq.wire.messages import derive_seed
from callq.wire.notices import Reply, Status
from callq.wire.requests import NO_TERMS, SessionKey, SetUp, Terms
from callq.worker import context
from callq.worker.memory import with_memory

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

P = ParamSpec("P")
T = TypeVar("T")

MOST_WORKERS = 100_000
_MOST_SENT_AHEAD = 256
_TTL = 900.0
_TOP_PRIORITY = 1 << 80
_used_backends: weakref.WeakSet[Backend] = weakref.WeakSet()


class TaskQueue(View):
    """A pool of persistent workers, and a `concurrent.futures.Executor`.

    Workers are fresh interpreters that start in the background and stay, so what a task or a
    set-up loads is there for the next task. A crash, a timeout or an interrupt costs one task.
    Scripts need no `__main__` guard, and may submit lambdas, closures and their own classes.

        with callq.TaskQueue(2, initializer=load_model) as q:
            print(q.submit(predict, "text").result())

    Args:
        max_workers: How many workers; by default, one for each CPU. 0 runs tasks inline.
        mp_context: A `multiprocessing` context, or its name. With "spawn" or "forkserver" each
            worker first imports the script, and with "fork" it is a copy of the caller.
        initializer: The first set-up of every worker, called with `initargs`.
        name: Share one pool, in a process of its own, with every process of this project that makes
            the same queue. `shutdown` then ends only this process's use of it.
        backend: A name, such as "subprocess" or "zmq", or a `Backend`. By default, the variable
            `CALLQ_BACKEND`, else "subprocess", or "loky" on Windows.
        env: Environment variables for the workers, or a function of a worker's index that returns
            them.
        output: "prefix" shows what workers print with their index, "inherit" lets them write to
            the caller's descriptors, and "discard" hides it.
        grace: Seconds that a stopped task, or a leaving worker, gets before it is killed.
        max_pending: `submit` raises `QueueFull` while this many tasks wait.
        min_workers: How many workers stay in spite of `idle_timeout`.
        idle_timeout: Start workers on demand, and let one leave after this many idle seconds.
        max_tasks_per_child: Replace a worker after this many tasks.
        max_memory: Replace a worker that has grown past this many bytes, after its task.
        concurrency: How many `async def` tasks and async streams each worker runs at once.
        seed: Give each task its own reproducible random stream.
        ship: Modules whose source is sent to workers that cannot import them.
        preload: Modules that are imported once, in a fresh process that each worker is forked from.

    Attributes:
        name: The queue's name, or None.
        seed: The queue's seed, or None.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: "BaseContext | str | None" = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        name: str | None = None,
        backend: str | Backend | None = None,
        env: arguments.Env | None = None,
        output: Literal["prefix", "inherit", "discard"] = "prefix",
        grace: float = 10.0,
        max_pending: int | None = None,
        min_workers: int = 0,
        idle_timeout: float | None = None,
        max_tasks_per_child: int | None = None,
        max_memory: int | None = None,
        concurrency: int = 1,
        seed: int | None = None,
        ship: Iterable[ModuleType | str] = (),
        preload: Iterable[ModuleType | str] = (),
    ) -> None:
        forks.notice()
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if (shown := str(output).strip().lower()) not in ("prefix", "inherit", "discard"):
            raise ValueError(f'output must be "prefix", "inherit" or "discard", not {output!r}')
        self.name = None if name is None else arguments.queue_name(name)
        transport, registered = _choose(backend, max_workers)
        wanted = _size(environment.cpu_count() if max_workers is None else max(int(max_workers), 1))
        size = wanted if transport.needs_driver else 1
        method = start_methods.choose(mp_context, transport, self.name is not None)
        if env and transport.in_process:
            raise Unsupported(f"{type(transport).__name__} has no processes to give env to")
        if max_memory is not None:
            max_memory = arguments.integer("max_memory", max_memory, 1)
            if transport.in_process:
                raise Unsupported(f"{type(transport).__name__} cannot measure a worker's memory")
        limits = min_workers, idle_timeout, max_tasks_per_child, max_pending, grace, concurrency
        policy = _policy(transport, size, *limits)
        self.seed = _inherited_seed() if seed is None else arguments.integer("seed", seed, 0)
        self._env, self._variables = env, [arguments.variables(env, index) for index in range(size)]

        initargs, modules = tuple(initargs), arguments.module_names(preload)
        parameters = policy, shown, self._variables, max_memory, modules
        mailbox: Mailbox
        if shared_pools.is_hosting and not transport.in_process and method is None:
            mailbox = shared_pools.host(
                transport, parameters, self.seed, partial(arguments.variables, env)
            )
            client = Client(mailbox, transport, ship, shown)
            client.name = self.name or "callq pool"
        # A worker that imports an app's module makes its queue too, and is no client.
        elif self.name is None or transport.in_process or policy.dormant:
            pool = Pool(transport, *parameters)
            mailbox = ThreadMailbox(pool) if transport.needs_driver else InlineMailbox(pool)
            client = Client(mailbox, transport, ship, shown, None, method)
            if method == "fork":
                client.before_launch = [partial(transport.fork_caller, modules, shown != "inherit")]
        else:
            call: setups.Factory = initializer, (*initargs, self.seed), {}
            mailbox = shared_pools.join(self.name, transport, registered, parameters, call)
            client = Client(mailbox, transport, ship, shown, shipping.signatures.script_identity())
            client.name = self.name
        client.size, client.max_pending, client.dormant = size, policy.most_pending, policy.dormant
        client.indices = wanted
        self._begin(client)
        first = self._pack_initializer(initializer, initargs)
        _used_backends.add(transport)
        lifetime.start(client, self, *first)
        if client.name is not None and transport.known_once_open and not mailbox.is_deferred:
            client.settle()

    def _begin(self, client: Client) -> None:
        self._counts = 0, 0  # the last counts of crashes and finished tasks, which never fall
        super().__init__(client, NO_TERMS)
        self._seeds = None if self.seed is None else Seeds(self.seed, "queue")

    def _pack_initializer(
        self, fn: Any, args: tuple[Any, ...]
    ) -> tuple[SetUp | None, Reply | None]:
        if fn is None:
            return None, None
        client = self._client
        try:
            fn, args = client.inheritance.pass_on(fn, args, client.sender.script.can_copy)
            return setups.pack(client, next(client.ids), NO_TERMS, (fn, args, {})), None
        except SerializationError as error:
            return None, Reply(0, 0, 0, 0.0, (), 0, shipping.replies.encode_error(error))

    @property
    def max_workers(self) -> int:
        """The most workers that the queue may have."""
        return self._client.size

    @property
    def _max_workers(self) -> int:
        """Where Dask and others look for the size of an Executor."""
        return self.max_workers

    @property
    def can_interrupt(self) -> bool:
        """Whether this backend can stop a running task. If not, one that times out runs on."""
        return self._client.backend.can_interrupt

    def ready(self) -> Future[None]:
        """A future that ends once every worker is up and set up, or raises `WorkerStartError`."""
        self._refuse_if_closed()
        self._client.prepare()
        call = FutureCall(self._client)
        call.post(requests.AwaitReady(self._client.id, call.id))
        return call.future

    def status(self) -> Status:
        """How many tasks wait and run, what each worker is doing, and whether it is ready.

        If a named pool's process is silent for 1.5 s, it is shown with no workers, and not ready.
        """
        client = self._client
        if (status := client.status()) is None:
            crashes, finished = self._counts
            return Status(0, 0, client.closed.crashes if client.closed else crashes, [], finished)
        self._counts = status.crashes, status.finished
        return with_memory(status) if client.backend.local else status

    def stack(self, worker: int) -> Future[str]:
        """Where the worker with this index is now, as the text of a traceback.

        It works while the worker is busy or stuck, and does not disturb its task.
        """
        client, index = self._client, arguments.integer("worker", worker, 0)
        if client.backend.in_process:
            raise Unsupported("this backend's workers are in your own process, with no stack apart")
        self._refuse_if_closed()
        arguments.worker_index(index, client.size)
        call = StackCall(client)
        call.post(requests.GetStack(client.id, call.id, index))
        return call.future

    def add_observer(self, fn: Callable[[Event], object]) -> None:
        """Call `fn` with a `TaskEvent` for each task that ends, and with each `WorkerEvent`.

        Events arrive in order, on a thread that nothing else waits for, and all before `shutdown`
        returns. On a named queue they cover this process's tasks, and every worker.
        """
        if not callable(fn):
            raise TypeError(f"an observer is a function of one event, not {fn!r}")
        self._refuse_if_closed()
        self._client.observers.functions.append(fn)

    @overload
    def broadcast(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[T]]: ...

    @overload
    def broadcast(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[T]]: ...

    def broadcast(self, fn: Any, /, *args: Any, **kwargs: Any) -> list[Future[Any]]:
        """Run `fn` once on each present worker, ahead of the backlog. Later workers do not run it.

        Returns a future for each worker, by index.
        """
        client, futures = self._client, []
        self._refuse_if_closed()
        for index in client.ask(requests.ListWorkers(client.id, next(client.ids))) or ():
            view = View(self, Terms(_TOP_PRIORITY, pin=index, refusable=False))
            view._seeds = None
            futures.append(view.submit(fn, *args, **kwargs))
        return futures

    def session(self, key: str | None = None, ttl: float = _TTL) -> Session:
        """An Executor tied to the least loaded worker, with state of its own there.

        With no key, the state lasts until the session is closed or dropped, and keeps its worker
        from being recycled. If the worker is lost, its tasks fail with `StateLost`.

        Args:
            key: Text of up to 1,000 characters. The same key then gives the same state, from any
                client of the pool. If its worker goes, the next task raises `StateLost`, and the
                key starts afresh.
            ttl: Free a key's state this many seconds after its last task. So does `close`.
        """
        ttl = arguments.seconds("ttl", ttl, zero=False)
        if key is None and ttl != _TTL:
            raise ValueError("ttl is for a session with a key, and the key is None")
        return Session(self, None if key is None else SessionKey(arguments.session_key(key), ttl))

    def share(self, obj: T) -> T:
        """A handle that this queue's tasks receive as `obj` itself, as it is now.

        It is sent to each worker once, its buffers are read-only, and on Linux local workers map
        one physical copy. It is freed when the handle, and every task that uses it, is gone.
        """
        self._refuse_if_closed()
        return cast(T, self._client.sender.share(obj))  # as which it can be passed to a task

    def resize(self, max_workers: int) -> None:
        """Change the number of workers. One that leaves finishes its running task first."""
        size, client = _size(arguments.integer("max_workers", max_workers, 1)), self._client
        self._refuse_if_closed()
        more = [arguments.variables(self._env, i) for i in range(len(self._variables), size)]
        self._variables = [*self._variables, *more]
        client.size, client.indices = size if client.backend.needs_driver else 1, size
        client.post(requests.Resize(client.id, client.size, self._variables))

    def restart(self) -> None:
        """Replace the workers one at a time, each between two tasks, while the others serve.

        `ready()` then ends once all have been replaced.
        """
        self._refuse_if_closed()
        self._client.post(requests.Restart(self._client.id))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and stop the workers once those submitted have ended.

        Args:
            wait: Return only then. From a callback, it never waits.
            cancel_futures: Cancel the tasks that have not started.
        """
        lifetime.close(self._client, cancel_futures)
        if wait:
            self._client.wait()

    def terminate_workers(self) -> None:
        """Shut down now: cancel waiting tasks, send SIGTERM, and kill what outlasts `grace`.

        On a named queue, this and `kill_workers` stop only this process's tasks.
        """
        lifetime.terminate(self._client, gently=True)

    def kill_workers(self) -> None:
        """Shut down now: cancel waiting tasks, and kill every worker."""
        lifetime.terminate(self._client, gently=False)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        lifetime.finish(self._client, error)

    def __repr__(self) -> str:
        client, name = self._client, "" if self.name is None else f" {self.name!r}"
        state = "closed" if client.closed else "closing" if client.closing else "open"
        can_ask = not (client.forked or client.mailbox.is_own_thread())
        # A debugger may have stopped the thread that answers.
        if can_ask and (status := client.status(timeout=0.5)):
            state += f", {status.running} running, {status.pending} pending"
        backend = type(client.backend).__name__
        return f"<callq.TaskQueue{name} of {self.max_workers} workers on {backend}: {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a TaskQueue cannot be sent to a worker; a task can open one of its own")


def _choose(backend: str | Backend | None, max_workers: int | None) -> tuple[Backend, str | None]:
    """The backend, and its name if it was chosen by one."""
    if max_workers is not None and arguments.integer("max_workers", max_workers) < 0:
        raise ValueError("max_workers must be greater than 0, or 0 to run tasks inline")
    if backend is None:
        backend = os.environ.get("CALLQ_BACKEND", "").strip() or DEFAULT_BACKEND
    if not isinstance(backend, str | Backend):
        raise TypeError(f"backend must be a name or a Backend instance, not {backend!r}")
    if max_workers == 0:
        if isinstance(backend, str):
            find_plugin(backend)  # a mistyped name should not wait for production
        backend = "inline"
    name = backend.strip().lower() if isinstance(backend, str) else None
    if isinstance(backend, str):
        backend = make_backend(backend)
    if backend in _used_backends:
        raise ValueError("a backend instance serves one queue; make another")
    return backend, name


def _size(workers: int) -> int:
    if workers > MOST_WORKERS:
        raise ValueError(f"max_workers can be at most {MOST_WORKERS}")
    return workers


def _policy(
    backend: Backend,
    size: int,
    minimum: int,
    idle: float | None,
    most: int | None,
    pending: int | None,
    grace: float,
    concurrency: int,
) -> Policy:
    if arguments.integer("min_workers", minimum, 0) > size and backend.needs_driver:
        raise ValueError(f"min_workers ({minimum}) is more than max_workers ({size})")
    idle = None if idle is None else arguments.seconds("idle_timeout", idle)
    concurrency = arguments.integer("concurrency", concurrency, 1) if backend.needs_driver else 1
    sends_ahead = (backend.can_send_ahead or backend.can_recall) and not most and concurrency == 1
    return Policy(
        size,
        minimum,
        idle_timeout=idle if backend.needs_driver else None,
        most_tasks=None if most is None else arguments.integer("max_tasks_per_child", most, 1),
        most_pending=None if pending is None else arguments.integer("max_pending", pending, 1),
        grace=arguments.seconds("grace", grace),
        # A worker that imports an app's module makes its queue too, but must not start it.
        dormant=not backend.in_process and context.is_importing(),
        concurrency=concurrency,
        window=_MOST_SENT_AHEAD if sends_ahead else 1,
        distant=backend.can_recall,
        can_interrupt=backend.can_interrupt,
        prompt=backend.local,
        launches=backend.launches,
        inline=not backend.needs_driver,
    )


def _inherited_seed() -> int | None:
    task = context.running()
    if task is None or task.seed is None:
        return None
    task.queues_opened += 1
    return derive_seed(task.seed, "nested", task.queues_opened)
