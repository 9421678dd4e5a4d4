"""The recipes of docs/jobs.md, as they are printed there."""

import re
import runpy
import subprocess
import sys
from datetime import datetime, timedelta

import pytest
from jobs.rig import CALLQ, Service
from support import ROOT, free_port, wait_until

TASKS = """
import os, time, callq

def build(job):
    callq.current().progress("half")
    while not os.path.exists("go"):
        time.sleep(0.01)
    return {"year": job["year"], "pages": 3}
"""


@pytest.fixture
def uri(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CALLQ_URI", uri := str(tmp_path / "jobs.db"))
    return uri


def recipe(heading):
    section = (ROOT / "docs/jobs.md").read_text("utf-8").partition(f"### {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


@pytest.mark.slow
def test_a_page_submits_and_polls_through_any_process(uri, tmp_path, stack):
    httpx = pytest.importorskip("httpx")
    pytest.importorskip("fastapi")
    (tmp_path / "app.py").write_text(recipe("Submit and poll from FastAPI"))
    (tmp_path / "tasks.py").write_text(TASKS)
    command, log = [sys.executable, "-m", "uvicorn", "app:app"], tmp_path / "log"
    first, second = (
        stack.enter_context(Service("http", command, free_port(), log, {"CALLQ_URI": uri})).uri
        for _ in range(2)
    )
    job_id = httpx.post(f"{first}/reports?year=2026", timeout=60).json()["id"]

    def poll(server):
        return httpx.get(f"{server}/reports/{job_id}", timeout=60).json()

    assert poll(second) == {"state": "waiting", "progress": None, "result": None}
    work = [*CALLQ, "work", "reports", "tasks:build", "--workers", "1", "--burst"]
    worker = stack.enter_context(subprocess.Popen(work))
    stack.callback(worker.kill)
    wait_until(lambda: poll(second) == {"state": "held", "progress": "half", "result": None})
    (tmp_path / "go").touch()
    assert worker.wait() == 0
    done = {"state": "done", "progress": "half", "result": {"year": 2026, "pages": 3}}
    assert [poll(server) for server in (first, second, first)] == [done] * 3
    for wrong in ("unknown", "%00"):
        assert httpx.get(f"{first}/reports/{wrong}", timeout=60).status_code == 404


def test_a_nightly_job_is_added_once_and_each_run_adds_the_next(connect, tmp_path, stack):
    (script := tmp_path / "nightly.py").write_text(recipe("A nightly job"))
    queue, start = connect("nightly"), datetime.now()
    names = runpy.run_path(str(script))
    stack.callback(names["nightly"].close)
    names["schedule"](start)
    first = queue.inspect(queue.jobs("delayed")[0].id)
    assert start < first.value <= start + timedelta(days=1) and first.value.hour == 3
    for _ in range(2):  # A retry, and by a clock that is behind.
        names["back_up"](first.value)
    days = [first.value.date() + timedelta(days) for days in (0, 1)]
    assert [job.id for job in queue.jobs("delayed")] == [f"backup-{day}" for day in days]

    names["schedule"](start - timedelta(days=5))  # It fell due while nothing was running.
    work = [*CALLQ, "work", "nightly", "nightly:back_up", "--workers", "1", "--burst"]
    assert subprocess.check_output(work, text=True).count("backing up") == 1
    assert (queue.stats().done, queue.stats().delayed) == (1, 2)
