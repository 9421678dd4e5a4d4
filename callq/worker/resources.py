"""Building a worker's resources, and swapping one for a new version."""

import gc
from collections.abc import Callable, Hashable, Sequence
from contextvars import copy_context
from time import monotonic
from traceback import clear_frames
from typing import Any

from callq.backend import Frame
from callq.errors import TaskTimeout, crash_error
from callq.shipping.resources import Built
from callq.worker.control import Interrupt
from callq.worker.runner import Runner


class Resources(dict[Hashable, Built]):
    def __init__(self, runner: Runner, unbind: Callable[[Hashable], None]) -> None:
        """`unbind` takes a resource's present object out of the globals that it arrived in."""
        self._runner, self._unbind = runner, unbind

    def build(self, order: tuple[Any, ...], frames: Sequence[Frame], limit: float | None) -> None:
        """A build that fails keeps its error for the tasks. A swap that fails changes nothing."""
        key, version, call, *worker_exit = order
        previous = self.get(key)
        # A retry of the same version has nothing to fall back on.
        if previous is not None and previous.version == version:
            previous = None
        try:
            if worker_exit:  # the factory crashed another worker
                raise crash_error(*worker_exit)
            value = self._run_factory(key, call, frames, limit)
        except BaseException as error:
            if previous is None:
                clear_frames(error.__traceback__)  # the frames may hold half a model
                self[key] = Built(version, None, error)
            raise
        self._unbind(key)
        self[key] = Built(version, value, None, previous)

    def _run_factory(
        self, key: Hashable, call: Any, frames: Sequence[Frame], limit: float | None
    ) -> Any:
        self._runner.seed(None)
        loaded = self._runner.load(call, frames, limit)
        self._runner.streams.begin(key, replaces=True)
        began = monotonic()
        try:
            value = self._runner.run(*loaded, copy_context())
        except Interrupt as interrupt:
            if limit is None:
                raise
            raise _too_slow(limit) from interrupt
        if limit is not None and monotonic() - began > limit:  # not every backend can stop it
            raise _too_slow(limit)
        return value

    def settle(self, key: Hashable, version: int, keep: bool) -> None:
        """A swap has ended: drop the old version, or go back to it."""
        if (found := self.get(key)) is None or found.version != version or found.previous is None:
            return
        if not keep:
            self._unbind(key)
        self[key] = found._replace(previous=None) if keep else found.previous
        del found
        gc.collect()  # a model is usually full of cycles, and its memory is wanted back now

    def free(self, key: Hashable) -> None:
        self._unbind(key)
        if self.pop(key, None) is not None:
            gc.collect()


def _too_slow(limit: float) -> TaskTimeout:
    return TaskTimeout(f"the factory ran past its timeout of {limit:g} s")
