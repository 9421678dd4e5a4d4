import compileall

import pytest
from support import ROOT, require

import callq
from callq.testing.tasks import Gate


def pytest_sessionstart():
    """Compiles callq once.

    Many tests turn off Python's writing of bytecode, as do many containers. Each of the thousands
    of processes that the tests start would then compile callq again, which doubles its cost.
    """
    for folder in ("callq", "backends"):
        compileall.compile_dir(ROOT / folder, quiet=2)


@pytest.fixture
def page():
    """A page in the system's headless Chromium."""
    from playwright.sync_api import sync_playwright

    chromium = require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser.new_context(viewport={"width": 1200, "height": 850}).new_page()
        browser.close()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def make():
    """Makes queues, and stops them after the test."""
    queues = []

    def make(workers=1, **options):
        queues.append(callq.TaskQueue(workers, **options))
        return queues[-1]

    yield make
    for queue in queues:
        queue.kill_workers()
        queue.shutdown()


@pytest.fixture(params=["subprocess", "zmq", "loky"])
def backend(request):
    return request.param
