"""Importing this registers callq with joblib: `joblib.parallel_config(backend="callq")`."""

import time
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import callq

try:
    import joblib
    from joblib.parallel import AutoBatchingMixin, ParallelBackendBase
except ImportError as error:
    raise callq.MissingExtra("callq.joblib", "joblib") from error


class CallqBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs on `queue`, or else on a queue of `n_jobs` workers that lasts as long as this does."""

    supports_retrieve_callback = True
    default_n_jobs = -1
    # All that batching reads of the Parallel. The real one would form a cycle with this backend,
    # and keep its workers until the garbage collector next ran.
    parallel = SimpleNamespace(verbose=0)

    def __init__(self, queue: "callq.TaskQueue | None" = None, **options: Any) -> None:
        super().__init__(**options)
        self._queue, self._own = queue, queue is None
        self._unfinished: set[callq.Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        most = joblib.cpu_count() if self._own or not self._queue else self._queue.max_workers
        # Never 1, which would make joblib run the calls itself and not on the given queue.
        return max(int(most) + 1 + (n_jobs or -1), 1 if self._own else 2)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **_: Any) -> int:
        n_jobs = self.effective_n_jobs(n_jobs)
        if self._queue is None and n_jobs > 1:
            self._queue = callq.TaskQueue(n_jobs)
        elif self._queue is not None and self._own and self._queue.max_workers != n_jobs:
            self._queue.resize(n_jobs)
        return n_jobs

    def submit(self, func: Callable[[], Any], callback: Any = None) -> "callq.Future[Any]":
        future = self._submit_when_there_is_room(func)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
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
        self.reset_batch_stats()


joblib.register_parallel_backend("callq", CallqBackend)
