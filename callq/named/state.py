"""A pool's set-ups and size on disk, for the process that follows one that was killed.

Each set-up has a file that is written once. One small file, replaced whole, lists those in force.
"""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from callq.named.messages import Step, decode, encode
from callq.wire.framing import Decoder
from callq.wire.requests import Resize, SetUp


class Index(NamedTuple):
    steps: list[int]  # the ids of the set-ups that a new worker runs
    seen: set[Hashable]  # the ids of all set-ups so far, and the resources that have been swapped
    resize: Resize | None


def write(path: Path, item: Any) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.writelines(encode([item]))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> list[Any]:
    ((_, head, frames),) = Decoder().feed(path.read_bytes())
    return decode(head, frames, 0)


class State:
    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder, set[int]()

    def load(self) -> tuple[Index, list[Step]] | None:
        if not (self._folder / "state").exists():
            return None
        (index,) = read(self._folder / "state")
        self._written = set(index.steps)
        return index, [read(self._folder / f"step-{id}")[0] for id in index.steps]

    def save(self, index: Index, replay: Sequence[SetUp], step_of: Callable[[SetUp], Step]) -> None:
        for setup in replay:
            if setup.task.id not in self._written:
                write(self._folder / f"step-{setup.task.id}", step_of(setup))
                self._written.add(setup.task.id)
        write(self._folder / "state", index)
        for id in self._written.difference(index.steps):
            (self._folder / f"step-{id}").unlink(missing_ok=True)
            self._written.remove(id)
