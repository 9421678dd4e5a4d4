"""Importing this registers callq with joblib: `joblib.parallel_config(backend="callq")`.

It takes the options that joblib documents for its own process backend, loky, and means the same.
"""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import callq
from callq.shipping.objects import memmaps

try:
    import joblib
    from joblib.parallel import (
        AutoBatchingMixin,
        FallbackToBackend,
        ParallelBackendBase,
        SequentialBackend,
    )
except ImportError as error:
    raise callq.MissingExtra("callq.joblib", "joblib") from error

_IDLE_SECONDS = 300
_MEMORY_FOLDER = "/dev/shm"
_ROOMY = 2_000_000_000  # the free bytes that folder needs, which a container often lacks


class CallqBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs on `queue`, or else on a queue of `n_jobs` workers that lasts as long as this does."""

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True
    default_n_jobs = -1
    # All that batching reads of the Parallel. The real one would form a cycle with this backend,
    # and keep its workers until the garbage collector next ran.
    parallel = SimpleNamespace(verbose=0)

    def __init__(self, queue: "callq.TaskQueue | None" = None, **options: Any) -> None:
        super().__init__(**options)
        self._queue, self._own = queue, queue is None
        self._made_with: Any = None  # what the workers were last given
        self._files = memmaps.Files(None, None, "")
        self._unfinished: set[callq.Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        most = joblib.cpu_count() if self._own or not self._queue else self._queue.max_workers
        # Never 1, which would make joblib run the calls itself and not on the given queue.
        return max(int(most) + 1 + (n_jobs or -1), 1 if self._own else 2)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        if (n_jobs := self.effective_n_jobs(n_jobs)) == 1:
            # joblib then runs the calls itself, and warns that it cannot keep to a timeout.
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        options = self.backend_kwargs | options
        if "timeout" in options:
            raise ValueError(
                "a backend takes no timeout: give it to Parallel, or idle_worker_timeout"
            )
        setup = options.get("initializer"), tuple(options.get("initargs", ()))
        idle = options.get("idle_worker_timeout")
        queue = self._open(n_jobs, setup, idle) if self._own else self._borrow(setup, idle)
        mode = options.get("mmap_mode") if queue._client.backend.local else None
        folder = options.get("temp_folder") or _default_folder()
        self._files = memmaps.Files(options.get("max_nbytes"), mode, folder)
        return n_jobs

    def _open(self, n_jobs: int, setup: tuple[Any, Any], idle: float | None) -> "callq.TaskQueue":
        threads = self.inner_max_num_threads
        wanted = n_jobs, threads, idle, setup[0], *map(id, setup[1])
        if self._queue is None or self._made_with[0] != wanted:
            env = {} if threads is None else dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(threads))
            idle = _IDLE_SECONDS if idle is None else idle
            self._queue = callq.TaskQueue(n_jobs, None, *setup, env=env, idle_timeout=idle)
            self._queue.ready()  # all start now, not one by one
            self._made_with = wanted, setup
        return self._queue

    def _borrow(self, setup: tuple[Any, Any], idle: float | None) -> "callq.TaskQueue":
        assert self._queue is not None
        if self.inner_max_num_threads is not None or idle is not None:
            raise ValueError(
                "inner_max_num_threads and idle_worker_timeout cannot change a queue that exists; "
                "give that queue env={'OMP_NUM_THREADS': ...} or idle_timeout instead"
            )
        wanted = setup[0], *map(id, setup[1])
        if setup[0] is not None and (self._made_with or [None])[0] != wanted:
            self._queue.setup(setup[0], *setup[1], replace=True).result()
            self._made_with = wanted, setup
        return self._queue

    def submit(self, func: Callable[[], Any], callback: Any = None) -> "callq.Future[Any]":
        with self._files.in_use():
            future = self._submit_when_there_is_room(partial(memmaps.run, func))
        self._unfinished.add(future)
        future.add_done_callback(partial(_forget, self._unfinished, self._files))
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def _submit_when_there_is_room(self, func: Callable[[], Any]) -> "callq.Future[Any]":
        """joblib submits from callbacks too, where an error would leave it waiting for ever."""
        assert self._queue is not None
        while True:
            try:
                return self._queue.submit(func)
            except callq.QueueFull:
                time.sleep(0.01)
            except (RuntimeError, callq.CallqError) as error:
                refused: callq.Future[Any] = callq.Future()
                refused.set_exception(error)
                return refused

    def retrieve_result_callback(self, future: "callq.Future[Any]") -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in list(self._unfinished):
            with suppress(callq.Unsupported):
                future.interrupt()

    def terminate(self) -> None:
        if not self._unfinished:  # else calls still need the files, and free them as they end
            self._files.remove()
        self.reset_batch_stats()


def _forget(unfinished: "set[callq.Future[Any]]", _files: memmaps.Files, future: Any) -> None:
    """Until it runs, this callback keeps alive the files that the call may need."""
    unfinished.discard(future)


def _default_folder() -> str:
    if folder := os.environ.get("JOBLIB_TEMP_FOLDER"):
        return folder
    if os.access(_MEMORY_FOLDER, os.W_OK):
        space = os.statvfs(_MEMORY_FOLDER)
        if space.f_bsize * space.f_bavail > _ROOMY:
            return _MEMORY_FOLDER
    return tempfile.gettempdir()


joblib.register_parallel_backend("callq", CallqBackend)
