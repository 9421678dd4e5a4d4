"""The fixtures that the parts of the contract share."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import pytest

from callq.backend import Backend
from callq.errors import Unsupported
from callq.plugins import make_backend
from callq.queue import TaskQueue
from callq.testing.tasks import PATIENCE, Gate

Make: TypeAlias = Callable[..., TaskQueue]

# What a test may ask of a backend.
_ABILITIES: dict[str, Callable[[Backend], bool]] = {
    "background": lambda backend: backend.needs_driver,
    "processes": lambda backend: backend.can_kill and not backend.in_process,
    "interrupts": lambda backend: backend.can_interrupt,
    "separate memory": lambda backend: not backend.in_process,
    "linux processes": lambda backend: not backend.in_process and sys.platform == "linux",
    "no interrupts": lambda backend: not backend.can_interrupt,
}


class Base:
    backend: str

    @pytest.fixture
    def new_backend(self) -> Callable[[], Backend]:
        return lambda: make_backend(self.backend)

    @pytest.fixture
    def gate(self, tmp_path: Path) -> Gate:
        return Gate(tmp_path / "gate")

    @pytest.fixture
    def make(self, new_backend: Callable[[], Backend], gate: Gate) -> Iterator[Make]:
        """Makes a queue that is ready, or skips the test if the backend lacks what it `needs`."""
        queues: list[TaskQueue] = []

        def make(
            workers: int = 1, needs: str | None = None, ready: bool = True, **options: Any
        ) -> TaskQueue:
            try:
                backend = new_backend()
            except Unsupported as error:  # on this operating system
                pytest.skip(str(error))
            if needs is not None and not _ABILITIES[needs](backend):
                pytest.skip(f"needs a backend with {needs}")
            queues.append(TaskQueue(workers, backend=backend, **options))
            if ready:
                queues[-1].ready().result(PATIENCE)
            return queues[-1]

        yield make
        gate.open()
        for queue in queues:
            queue.kill_workers()
            queue.shutdown()
