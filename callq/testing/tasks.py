"""Importable pieces for the contract's tasks."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import callq

T = TypeVar("T")

PATIENCE = 60.0


def eventually(predicate: Callable[[], T]) -> T:
    """Poll until `predicate` is true, for conditions that no event announces."""
    deadline = time.monotonic() + PATIENCE
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still false after {PATIENCE} s: {predicate}")
        time.sleep(0.002)
    return value


class Gate:
    """Holds tasks until the test opens it. It is made of files, so it works on any backend."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir()

    def hold(self, name: str = "task") -> str:
        self.mark(name)
        eventually((self.folder / "open").exists)
        return name

    def mark(self, name: str) -> None:
        (self.folder / f"{name}.mark").touch()

    def is_marked(self, name: str) -> bool:
        return (self.folder / f"{name}.mark").exists()

    def wait_for(self, name: str = "task") -> None:
        eventually(lambda: self.is_marked(name))

    def open(self) -> None:
        (self.folder / "open").touch()


class Model:
    """A resource, which leaves a mark at the gate when it is freed."""

    def __init__(self, name: str, gate: Gate | None = None) -> None:
        self.name, self.calls, self._gate = name, 0, gate

    def __del__(self) -> None:
        if self._gate is not None:
            self._gate.mark(f"freed {self.name}")

    def version(self) -> str:
        return self.name

    def count(self) -> int:
        self.calls += 1
        return self.calls

    def embed(self, texts: list[str]) -> list[str]:
        return [f"{self.name}:{text}" for text in texts]

    def words(self, count: int) -> Iterator[str]:
        yield from [self.name] * count


def load(model: Any) -> None:
    callq.current().state.model = model


def model() -> Any:
    return callq.current().state.model


def note(entry: Any) -> list[Any]:
    """Add to this worker's log, and return all of it."""
    log: list[Any] = vars(callq.current().state).setdefault("log", [])
    log.append(entry)
    return log


def throw(error: BaseException) -> NoReturn:
    raise error


class PickyError(Exception):
    """Its constructor does not match its `args`, which defeats plain pickle."""

    def __init__(self, code: int, detail: str) -> None:
        super().__init__(f"{code}: {detail}")
        self.code = code


class Unloadable:
    def __reduce__(self) -> Any:
        return throw, (OSError("cannot be loaded"),)
