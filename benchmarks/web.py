"""The example apps as a visitor meets them: health checks under load, and the four-plot page.

Run `python benchmarks/web.py`. The page is timed in the Chromium on PATH.
"""

import http.client
import json
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from loopback import serve
from playwright.sync_api import sync_playwright

EXAMPLES = Path(__file__).parent.parent / "examples"
CHECKS = 2_000
PAUSE = 0.005  # between checks, so that they meet the workers at every point of their work
CLIENTS = 6  # for two workers, so that some always wait
JOB = json.dumps({"query": "rain", "texts": ["The morning was wet and grey. " * 8] * 40})
VISITS = 7
QUIET = "--log-level", "warning"


def ask(connection: http.client.HTTPConnection, path: str, body: str | None = None) -> bytes:
    connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"{path} answered {response.status}")
    return response.read()


@contextmanager
def saturated(port: int, path: str) -> Iterator[None]:
    def client() -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            while not stop.is_set():
                ask(connection, path, JOB)

    stop = threading.Event()
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client) for _ in range(CLIENTS)]
        try:
            yield
        finally:
            stop.set()
    for each in clients:
        each.result()


def report_health(label: str, port: int) -> None:
    milliseconds: list[float] = []
    answers: list[dict[str, Any]] = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for _ in range(CHECKS):
            time.sleep(PAUSE)
            start = time.perf_counter()
            answer = ask(connection, "/health")
            milliseconds.append(1000 * (time.perf_counter() - start))
            answers.append(json.loads(answer))
    cuts = statistics.quantiles(milliseconds, n=100)
    busy = statistics.mean(answer["running"] == len(answer["workers"]) for answer in answers)
    print(f"{label:24}{cuts[49]:8.2f}{cuts[98]:8.2f}{max(milliseconds):8.2f}{busy:18.0%}")


def page_seconds(port: int, chromium: str) -> list[float]:
    """From asking for the page, with an empty cache, until its four pictures are decoded."""
    complete = "[...document.images].filter(each => each.naturalWidth).length == 4"
    seconds = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        for _ in range(1 + VISITS):
            with browser.new_page() as page:
                start = time.perf_counter()
                page.goto(f"http://127.0.0.1:{port}")
                page.wait_for_function(complete, polling=20)
                seconds.append(time.perf_counter() - start)
    return seconds[1:]  # the first visit may have waited for the workers to start


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    search = "--app-dir", EXAMPLES / "search_service", "app:app"
    with serve("-m", "uvicorn", *QUIET, *search) as (port, _):
        print(f"{'GET /health, ms':24}{'median':>8}{'99th':>8}{'most':>8}{'all workers busy':>18}")
        report_health("idle", port)
        for path in ("/rank", "/embed"):
            with saturated(port, path):
                report_health(f"saturated by {path}", port)
    print("(target: the 99th percentile under 20 ms)\n")
    with serve("-m", "shiny", "run", *QUIET, EXAMPLES / "shiny_plots" / "app.py") as (port, _):
        seconds = page_seconds(port, chromium)
    print(
        f"Four plots of 2.5 s: the page is complete in {statistics.median(seconds):.2f} s "
        f"({min(seconds):.2f} to {max(seconds):.2f} over {VISITS} visits; target: about 3)"
    )


if __name__ == "__main__":
    main()
