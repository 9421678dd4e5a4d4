"""What all tests share, and the rules by which `make test` stays quick.

`make test` installs the extra `test` and leaves out the tests that are marked `slow`. A test is
slow if it needs the extra `test-slow`, a browser or a cluster, if it takes over half a second, or
if it repeats on one more backend or store what a quick test shows. Every feature keeps quick tests.
"""

import compileall
import importlib.util
import os
import signal

import pytest
from support import ROOT, require, slow

import callq
from callq.testing.tasks import Gate

SLOW_FIXTURES = {"page", "slurm", "sshd", "zaku"}

# These files are slow as a whole, and cannot be imported without a package of `test-slow`.
HEAVY_IMPORTS = {
    ROOT / "tests" / file: package
    for file, package in {
        "backends/remote/test_dask.py": "distributed",
        "examples/test_search_service.py": "huggingface_hub",
        "examples/test_shiny_plots.py": "playwright",
        "examples/test_text_generation.py": "huggingface_hub",
        "examples/test_walk_dashboard.py": "playwright",
        "jobs/test_page.py": "playwright",
        "queue/test_django.py": "django",
        "web/test_shiny.py": "playwright",
    }.items()
}


def pytest_addoption(parser):
    parser.addoption(
        "--allow-missing-packages",
        action="store_true",
        default=not os.environ.get("CI"),
        help="skip the tests that lack a package, even in CI",
    )


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    if package := HEAVY_IMPORTS.get(collection_path):
        is_missing = importlib.util.find_spec(package) is None
        if config.option.markexpr == "not slow" or (
            is_missing and config.option.allow_missing_packages
        ):
            return True
    return None


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        fixtures = set(item.fixturenames).difference(parameters)
        if item.path in HEAVY_IMPORTS or fixtures & SLOW_FIXTURES:
            item.add_marker("slow")


def fail_for_a_missing_package(report, config):
    """In CI, `pytest.importorskip` must not hide a test."""
    is_missing = report.skipped and "could not import" in str(report.longrepr)
    if is_missing and not config.option.allow_missing_packages:
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_for_a_missing_package((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_for_a_missing_package((yield), item.config)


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
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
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


@pytest.fixture(params=["subprocess", slow("zmq"), slow("loky")])
def backend(request):
    return request.param
