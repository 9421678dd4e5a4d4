"""What `mypy --strict` makes of a user's code."""

import re
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

# mypy must report each error that is marked here, and no other.
PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

import callq

class Embedder:
    def __init__(self, name: str) -> None: ...
    def embed(self, texts: list[str]) -> list[float]: return [0.0 for _ in texts]
    async def count(self, texts: list[str]) -> list[int]: return [0 for _ in texts]
    def words(self, text: str) -> Iterator[str]: yield text
    async def letters(self, text: str) -> AsyncIterator[str]: yield text

def total(numbers: list[int]) -> int: return sum(numbers)
def describe(model: Embedder) -> str: return repr(model)
def load(name: str) -> None: ...
async def fetch(number: int) -> str: return str(number)
async def connect(name: str) -> Embedder: return Embedder(name)

async def use(q: callq.TaskQueue) -> None:
    numbers = q.share([1, 2])
    assert_type(await q.submit(total, numbers), int)
    q.submit(total, q.share("text"))  # error
    assert_type(await q.submit(fetch, q.submit(total, numbers)), str)
    q.submit(total, q.submit(fetch, 1))  # error

    model = assert_type(q.resource(Embedder, "small"), Embedder)
    assert_type(q.resource(connect, "small"), Embedder)
    assert_type(q.submit(model.embed, ["a"]).result(), list[float])
    assert_type(await q.session().submit(describe, model), str)
    assert_type(q.stream(model.words, "a"), callq.Stream[str])
    assert_type(q.stream(model.letters, "a"), callq.Stream[str])
    assert_type(await q.options(timeout=120).swap(model, Embedder, "large"), None)
    q.resource(Embedder, 1)  # error
    q.submit(model.embedd, ["a"])  # error
    q.submit(model.embed, "a")  # error
    q.swap(model, connect, name="large")
    q.swap(model, Embedder, 1)  # error
    q.swap(model, total, [1])  # error
    q.swap("not a handle", Embedder, "large")  # error

    embed = q.options(deadline=2).batched(model.embed, max_size=32)
    assert_type(await embed.submit("a"), float)
    assert_type(embed.map(["a"]), Iterator[float])
    assert_type(q.batched(model.count, max_size=32), callq.Batched[str, int])
    embed.submit(["a"])  # error
    q.batched(load, max_size=32)  # error
    q.batched(model.embed)  # error

    assert_type(q.map(fetch, [1]), Iterator[str])
    assert_type(q.map(total, [numbers]), Iterator[int])
    assert_type(q.submit(fetch, 1), callq.Future[str])
    assert_type(q.broadcast(fetch, 1), list[callq.Future[str]])

    q.setup(load, "small")
    q.setup(load, "large", replace=True)
    q.setup(load, 1, 2, 3)  # error
    q.setup(load, 1)  # error
    q.options(timeuot=1)  # error

def each_or_error(texts: list[str]) -> list[float | ValueError]: return [0.0 for _ in texts]

async def use_returned_errors(q: callq.TaskQueue) -> None:
    assert_type(await q.batched(each_or_error, max_size=32).submit("a"), float)
"""


def test_mypy_finds_a_users_mistakes_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # mypy cannot follow an editable install everywhere, and must not read the project's settings.
    settings = f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\n"
    (tmp_path / "mypy.ini").write_text(settings)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = {int(line) for line in re.findall(r"^program\.py:(\d+): error", report.stdout, re.M)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    marked = {number for number, line in lines if line.endswith("# error")}
    assert found == marked, report.stdout + report.stderr
