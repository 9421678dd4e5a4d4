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
    steps: list[int]
    seen: set[Hashable]
    resize: Resize | None


def write(path: Path, items: Sequence[Any]) -> None:
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        file.writelines(encode(items))
    partial.replace(path)


def read(path: Path) -> list[Any]:
    ((_, head, frames),) = Decoder().feed(path.read_bytes())
    return decode(head, frames, 0)


class State:
    def __init__(self, folder: Path) -> None:
        self._folder, self._saved = folder, set[int]()

    def load(self) -> tuple[Index, list[Step]] | None:
        if not (self._folder / "state").exists():
            return None
        (index,) = read(self._folder / "state")
        self._saved = set(index.steps)
        return index, [read(self._folder / f"step-{id}")[0] for id in index.steps]

    def save(self, replay: Sequence[SetUp], step_of: Callable[[SetUp], Step], *rest: Any) -> None:
        ids = [setup.task.id for setup in replay]
        for setup in replay:
            if setup.task.id not in self._saved:
                write(self._folder / f"step-{setup.task.id}", [step_of(setup)])
                self._saved.add(setup.task.id)
        write(self._folder / "state", [Index(ids, *rest)])
        for id in self._saved.difference(ids):
            (self._folder / f"step-{id}").unlink()
            self._saved.remove(id)
