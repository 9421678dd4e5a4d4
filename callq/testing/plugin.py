"""The pytest plugin, which installing callq registers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

import callq

if TYPE_CHECKING:
    from callq.queue import TaskQueue


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("callq").addoption(
        "--callq-backend",
        action="append",
        metavar="NAME",
        help="the backend of the callq_queue fixture; repeat it to run each test on several",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    names = metafunc.config.getoption("callq_backend")
    if names and "callq_backend" in metafunc.fixturenames:
        metafunc.parametrize("callq_backend", list(dict.fromkeys(names)))


@pytest.fixture
def callq_backend() -> str | None:
    """The name that `--callq-backend` gave, or None for the default."""
    return None


@pytest.fixture
def callq_queue(callq_backend: str | None) -> Iterator["TaskQueue"]:
    """A fresh queue of two workers. Whatever the test leaves running is stopped."""
    queue = callq.TaskQueue(2, backend=callq_backend)
    yield queue
    queue.kill_workers()
    queue.shutdown()
