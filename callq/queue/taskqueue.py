"""TaskQueue: an Executor whose workers keep their state."""

import os
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType, ModuleType
from typing import Any, Literal, ParamSpec, TypeVar

from callq.backend import Backend
from callq.errors import SerializationError, Unsupported
from callq.plugins import find_plugin, make_backend
from callq.queue import arguments, environment, lifetime, status
from callq.queue.engine import Engine
from callq.queue.failures import Raised, without_frames
from callq.queue.future import Future
from callq.queue.interpreter import Interpreter
from callq.queue.jobs import Job, SettingsJob, SetupJob
from callq.queue.view import Seeds, Session, View
from callq.scheduler import Scheduler
from callq.scheduler.dispatch import Policy
from callq.scheduler.model import READINESS
from callq.wire.calls import Sender
from callq.wire.parcels import Shared
from callq.wire.replies import seal_error
from callq.worker import context
from callq.worker.seeds import derive

P = ParamSpec("P")
T = TypeVar("T")

MOST_WORKERS = 100_000
_MOST_SENT_AHEAD = 256
_used_backends: weakref.WeakSet[Backend] = weakref.WeakSet()


class TaskQueue(View):
    """A pool of persistent workers. docs/reference.md describes the parameters."""

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        backend: str | Backend | None = None,
        env: environment.Env | None = None,
        output: Literal["prefix", "inherit", "discard"] = "prefix",
        grace: float = 10.0,
        max_pending: int | None = None,
        min_workers: int = 0,
        idle_timeout: float | None = None,
        max_tasks_per_child: int | None = None,
        seed: int | None = None,
        ship: Iterable[ModuleType | str] = (),
    ) -> None:
        if mp_context is not None:
            raise ValueError(
                "mp_context is not supported: workers are always fresh interpreters, never "
                "forks, and backend= chooses how they start"
            )
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if (shown := str(output).strip().lower()) not in ("prefix", "inherit", "discard"):
            raise ValueError(f'output must be "prefix", "inherit" or "discard", not {output!r}')
        transport, size = _choose(backend, max_workers)
        if env and transport.in_process:
            raise Unsupported(f"{type(transport).__name__} has no processes to give env to")
        policy = _policy(transport, size, min_workers, idle_timeout, max_tasks_per_child, grace)

        self._terms, self._env = {}, env
        self.seed = _inherited_seed() if seed is None else arguments.integer("seed", seed, 0)
        self._seeds = None if self.seed is None else Seeds(self.seed, "queue")
        local = transport.local and not transport.in_process
        replaced: list[str] = []
        self._engine = engine = Engine(transport, Interpreter(local, ship, replaced), shown)
        forget = partial(_forget_parcel, weakref.ref(engine))
        self._sender = Sender(transport.local, replaced, forget)
        engine.clear_caches = self._sender.clear
        # Not at launch: it may import loky, which fails once the program is exiting.
        engine.cpu_share = environment.cpu_share(size) if local else None
        engine.variables = [environment.chosen(env, index) for index in range(size)]
        if max_pending is not None:
            engine.max_pending = arguments.integer("max_pending", max_pending, 1)
        engine.scheduler = Scheduler(policy, [SettingsJob(engine)])
        engine.scheduler.dormant = not transport.in_process and context.is_importing()
        if initializer is not None:
            self._add_initializer(initializer, tuple(initargs))
        self._driver = lifetime.start(engine)
        _used_backends.add(transport)
        weakref.finalize(self, engine.later, engine.scheduler.wind_down).atexit = False

    def _add_initializer(self, fn: Callable[..., object], args: tuple[Any, ...]) -> None:
        scheduler = self._engine.scheduler
        try:
            job = SetupJob(self._engine, *self._sender.pack_call(fn, args, {}, False))
        except SerializationError as error:
            scheduler.roster.condemn(Raised(0, 0.0, seal_error(error)))
        else:
            job.key = _identity(fn)
            job.release()  # nobody holds its future
            scheduler.setups.replay.append(job)

    @property
    def max_workers(self) -> int:
        return self._engine.scheduler.roster.size

    @property
    def _max_workers(self) -> int:
        """Where Dask and others look for the size of an Executor."""
        return self.max_workers

    @property
    def can_interrupt(self) -> bool:
        """Whether this backend can stop a running task, as `interrupt` and `timeout` need."""
        return self._engine.backend.can_interrupt

    def ready(self) -> Future[None]:
        """A future that ends once every worker is up and set up."""
        job = Job(self._engine)
        job.role = READINESS
        self._engine.change(self._engine.admit, job)
        return job.future

    def status(self) -> status.Status:
        return self._engine.change_only(status.snapshot, self._engine)

    def broadcast(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[T]]:
        """Run `fn` once on each present worker, ahead of the backlog. Later workers do not."""
        engine = self._engine
        self._refuse_if_closed()
        indices = engine.change(engine.scheduler.present, engine.backend.launches)
        futures = []
        for index in indices:
            view = View(self, {"pin": index, "counts_as_pending": False})
            view._seeds = None
            futures.append(view.submit(fn, *args, **kwargs))
        return futures

    def setup(
        self, fn: Callable[..., object], /, *args: Any, replace: bool = False, **kwargs: Any
    ) -> Future[None]:
        """Run `fn` on every worker, present and future, before any task submitted after this.

        `replace` drops this function's earlier calls from what later workers replay.
        """
        self._refuse_if_closed()
        try:
            job = SetupJob(self._engine, *self._sender.pack_call(fn, args, kwargs, False))
        except SerializationError as error:
            job = SetupJob(self._engine)
            job.settle(None, without_frames(error))
        else:
            job.key, job.replaces = _identity(fn), replace
            self._enter(job)
        return job.future

    def session(self) -> Session:
        """An Executor tied to the least loaded worker."""
        return Session(self)

    def share(self, obj: T) -> Shared[T]:
        """A handle that tasks receive as `obj` itself, read-only, and sent to each worker once."""
        self._refuse_if_closed()
        return self._sender.share(obj)

    def resize(self, max_workers: int) -> None:
        """Change the number of workers. One that leaves finishes its running task first."""
        size, engine = _size(arguments.integer("max_workers", max_workers, 1)), self._engine
        self._refuse_if_closed()
        known = len(engine.variables)
        engine.variables[known:] = [environment.chosen(self._env, i) for i in range(known, size)]
        if engine.cpu_share is not None:
            engine.cpu_share = environment.cpu_share(size)
        engine.change(engine.scheduler.resize, size if engine.backend.needs_driver else 1)

    def restart(self) -> None:
        """Replace each worker once its running task has ended, and replay the set-ups."""
        self._refuse_if_closed()
        self._engine.change(self._engine.scheduler.restart)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and stop the workers once those submitted have ended."""
        lifetime.close(self._driver, cancel_futures)
        if wait and not self._engine.forked:
            self._driver.wait()

    def terminate_workers(self) -> None:
        """Shut down now: cancel waiting tasks, send SIGTERM, and kill what outlasts `grace`."""
        lifetime.terminate(self._driver, gently=True)

    def kill_workers(self) -> None:
        """Shut down now: cancel waiting tasks, and kill every worker."""
        lifetime.terminate(self._driver, gently=False)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        lifetime.finish(self._driver, error)

    def __repr__(self) -> str:
        return f"<callq.TaskQueue of {self.max_workers} on {type(self._engine.backend).__name__}>"

    def __reduce__(self) -> Any:
        raise TypeError("a TaskQueue cannot be sent to a worker; a task can open one of its own")


def _choose(backend: str | Backend | None, max_workers: int | None) -> tuple[Backend, int]:
    if max_workers is not None and arguments.integer("max_workers", max_workers) < 0:
        raise ValueError("max_workers must be greater than 0, or 0 to run tasks inline")
    if backend is None:
        backend = os.environ.get("CALLQ_BACKEND", "").strip() or "subprocess"
    if not isinstance(backend, str | Backend):
        raise TypeError(f"backend must be a name or a Backend instance, not {backend!r}")
    if max_workers == 0:
        if isinstance(backend, str):
            find_plugin(backend)  # a mistyped name should not wait for production
        backend = "inline"
    if isinstance(backend, str):
        backend = make_backend(backend)
    if backend in _used_backends:
        raise ValueError("a backend instance serves one queue; make another")
    if not backend.needs_driver:
        return backend, 1
    return backend, _size(environment.cpu_count() if max_workers is None else int(max_workers))


def _size(workers: int) -> int:
    if workers > MOST_WORKERS:
        raise ValueError(f"max_workers can be at most {MOST_WORKERS}")
    return workers


def _policy(
    backend: Backend, size: int, minimum: int, idle: float | None, most: int | None, grace: float
) -> Policy:
    if arguments.integer("min_workers", minimum, 0) > size and backend.needs_driver:
        raise ValueError(f"min_workers ({minimum}) is more than max_workers ({size})")
    idle = None if idle is None else arguments.seconds("idle_timeout", idle)
    return Policy(
        size,
        minimum,
        idle_timeout=idle if backend.needs_driver else None,
        most_tasks=None if most is None else arguments.integer("max_tasks_per_child", most, 1),
        grace=arguments.seconds("grace", grace),
        window=_MOST_SENT_AHEAD if backend.can_send_ahead and most is None else 1,
        prompt=backend.local,
    )


def _inherited_seed() -> int | None:
    task = context.running()
    if task is None or task.seed is None:
        return None
    task.queues_opened += 1
    return derive(task.seed, "nested", task.queues_opened)


def _identity(fn: Any) -> object:
    """What makes two set-ups calls of one function, even after a notebook has redefined it."""
    if isinstance(fn, partial):
        return _identity(fn.func)
    if isinstance(fn, MethodType):
        return _identity(fn.__func__), id(fn.__self__)
    if getattr(fn, "__name__", "") == "<lambda>":
        return fn.__code__
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return getattr(named, "__module__", None), named.__qualname__


def _forget_parcel(engine_reference: "weakref.ref[Engine]", key: int) -> None:
    if engine := engine_reference():
        engine.later(engine.forget_parcel, key)
