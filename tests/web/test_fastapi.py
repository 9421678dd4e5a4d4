"""callq.web.fastapi, under real uvicorn."""

import json
from pathlib import Path

import psutil
import pytest
from support import is_gone, wait_until
from web.serving import send_only, serve

COMMAND = "uvicorn", "--app-dir", Path(__file__).with_name("apps"), "api:app"
FIRST_LINE = {"text": "two\nlines \u2028 <b>", "path": "a"}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("api"), *COMMAND) as server:
        yield server


def load(api):
    status = api.http.get("/status").json()
    return status["running"], status["pending"]


@pytest.mark.parametrize("route", ["act", "lines"])
def test_a_client_that_leaves_stops_its_task_and_the_worker_stays(api, route):
    pid, logged = api.http.get("/act/pid").json(), len(api.log)
    with send_only(api, "GET", f"/{route}/left-{route}"):
        api.wait_for_file(f"left-{route}.started")
    api.wait_for_file(f"left-{route}.ended")
    assert api.http.get("/act/pid").json() == pid
    assert "Traceback" not in api.log[logged:]


def test_a_client_that_leaves_a_stream_unread_stops_it(api):
    with send_only(api, "GET", "/lines/flood") as connection, connection.getresponse() as response:
        assert json.loads(response.readline()) == FIRST_LINE
    api.wait_for_file("flood.ended")
    wait_until(lambda: load(api) == (0, 0))


def test_a_full_queue_answers_503_and_a_waiting_client_can_leave(api):
    wait_until(lambda: load(api) == (0, 0))
    with send_only(api, "GET", "/act/first") as first:
        api.wait_for_file("first.started")
        with send_only(api, "GET", "/act/second"):
            wait_until(lambda: load(api) == (1, 1))
            for path in ("/act/pid", "/lines/pid"):
                refused = api.http.get(path)
                assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
                assert "busy" in refused.json()["detail"]
        wait_until(lambda: load(api) == (1, 0))
        (api.folder / "first.released").touch()
        assert json.load(first.getresponse()) == "released first"
    assert api.http.get("/act/pid").status_code == 200
    assert not (api.folder / "second.started").exists()


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/act/crash", 503, "died"),
        ("/act/slow?timeout=0.05", 504, "time limit"),
        ("/lose-session", 410, "Start again"),
        ("/lack-resource", 503, "could not load"),
        ("/act/raise", 500, "Internal Server Error"),
        ("/act/exit", 500, "Internal Server Error"),
    ],
)
def test_a_failure_has_its_status_and_gives_nothing_away(api, path, status, words):
    response = api.http.get(path)
    assert response.status_code == status
    assert words in response.text and "private" not in response.text
    assert api.http.get("/act/pid").status_code == 200


def test_a_line_is_sent_before_the_next_is_made(api):
    with api.http.stream("GET", "/lines/paced") as response:
        lines = map(json.loads, response.iter_lines())
        assert next(lines) == FIRST_LINE
        (api.folder / "paced.released").touch()
        assert list(lines) == ["released paced"]
    assert response.headers["Content-Type"] == "application/jsonl"


@pytest.mark.parametrize(
    ("what", "told", "logged"),
    [
        ("raise", "The task failed.", "ValueError: private words"),
        ("exit", "The task failed.", "SystemExit: 3"),
        ("nan", "The task failed.", "not JSON compliant"),
        ("crash", "The worker that ran this task died. Try again.", "WorkerCrashed"),
    ],
)
def test_a_streams_failure_is_its_last_line(api, what, told, logged):
    before = len(api.log)
    lines = api.http.get(f"/lines/{what}").text.splitlines()
    assert list(map(json.loads, lines)) == [FIRST_LINE, {"error": told}]
    assert logged in api.log[before:]


# With --reload the listening socket is passed between processes, so it is inheritable.
@pytest.mark.slow
@pytest.mark.parametrize("flags", [pytest.param([], marks=pytest.mark.slow), ["--reload"]], ids=str)
def test_a_forced_kill_spares_the_server_and_no_worker_holds_its_socket(tmp_path, flags):
    def ports(pid):
        return [each.laddr.port for each in psutil.Process(pid).net_connections("tcp")]

    with serve(tmp_path, *COMMAND, *flags, env={"GRACE": "0.1"}) as api:
        first = api.http.get("/act/pid").json()
        assert api.port in ports(api.process.pid)
        assert ports(first) == []
        assert api.http.get("/force-kill").json() == "TaskInterrupted"
        response = api.http.get("/act/pid")
        assert response.status_code == 200
        wait_until(lambda: is_gone(first))
        assert ports(response.json()) == []
