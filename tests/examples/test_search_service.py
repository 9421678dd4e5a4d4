"""The search service, under real uvicorn and with the real model."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from huggingface_hub import hf_hub_download
from support import ROOT, is_gone, run_script, unavailable, wait_until
from web.serving import send_only, serve
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

EXAMPLE = ROOT / "examples" / "search_service"
COMMAND = "uvicorn", "--app-dir", EXAMPLE, "app:app"
QUERY = "my bike has a flat tyre"
# More than a minute of work, which no test waits for.
LONG_JOB = {"query": "rain", "texts": ["a b " * 130] * 2_000}


@pytest.fixture(scope="module")
def model_files():
    names = "tokenizer.json", "onnx/model.onnx", "onnx/model_quantized.onnx"
    try:
        return [Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)) for name in names]
    except OSError as error:
        unavailable(f"the model cannot be fetched: {error}")


@pytest.fixture(scope="module")
def shared_service(model_files, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("search"), *COMMAND) as server:
        yield server


@pytest.fixture
def service(shared_service):
    wait_until_idle(shared_service)
    return shared_service


def health(service):
    return service.http.get("/health").json()


def pids(service):
    return [worker["pid"] for worker in health(service)["workers"]]


def wait_until_idle(service):
    def states():
        return [worker["state"] for worker in health(service)["workers"]]

    wait_until(lambda: states() == ["idle", "idle"])


def search(service, query=QUERY):
    return service.http.get("/search", params={"q": query}).raise_for_status().json()


def swap(service, variant):
    return service.http.put("/model", json={"variant": variant})


def notebook(service):
    return connect(f"ws://127.0.0.1:{service.port}/notes", proxy=None, open_timeout=60)


def write(notes, text):
    notes.send(text)
    return json.loads(notes.recv(timeout=60))


def test_search_goes_by_meaning(service):
    for query, word in [(QUERY, "puncture"), ("  INSOMNIA ", "asleep"), ("backups", "copies")]:
        hits = search(service, query)["hits"]
        scores = [hit["score"] for hit in hits]
        assert word in hits[0]["text"]
        assert len(hits) == 5 and scores == sorted(scores, reverse=True)
    assert search(service, f"  {QUERY.upper()} ") == search(service)


def test_only_the_workers_load_the_model(service):
    def runs_onnx(pid):
        return any("onnxruntime" in area.path for area in psutil.Process(pid).memory_maps())

    assert [runs_onnx(pid) for pid in (service.process.pid, *pids(service))] == [False, True, True]


def test_streamed_vectors_agree_with_the_ranking(service):
    texts = ["a kitten", "a young cat", "tax law\n<b>"]
    response = service.http.post("/embed", json={"texts": texts})
    lines = [json.loads(line) for line in response.iter_lines()]
    vectors = np.array([line["vector"] for line in lines])
    hits = service.http.post("/rank", json={"query": texts[0], "texts": texts}).json()["hits"]
    assert [line["position"] for line in lines] == [0, 1, 2]
    assert [hit["text"] for hit in hits] == texts
    assert [hit["score"] for hit in hits] == pytest.approx(vectors @ vectors[0], abs=1e-5)
    assert hits[0]["score"] == pytest.approx(1, abs=1e-5)


def test_a_stream_starts_at_once_and_stops_when_its_client_leaves(service):
    before = pids(service)
    with service.http.stream("POST", "/embed", json=LONG_JOB) as response:
        lines = response.iter_lines()
        assert len(json.loads(next(lines))["vector"]) == 384
        assert health(service)["running"] == 1
    wait_until_idle(service)
    assert pids(service) == before


def test_a_full_service_answers_503_until_its_clients_leave(service):
    def load():
        status = health(service)
        return status["running"], status["pending"]

    before = pids(service)
    with ExitStack() as clients:
        for _ in range(2):
            clients.enter_context(send_only(service, "POST", "/rank", LONG_JOB))
        wait_until(lambda: load() == (2, 0))
        for _ in range(64):
            clients.enter_context(send_only(service, "POST", "/rank", LONG_JOB))
        wait_until(lambda: load() == (2, 64))
        refused = service.http.get("/search", params={"q": QUERY})
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert service.http.get("/health").status_code == 200
    wait_until_idle(service)
    assert pids(service) == before
    assert "puncture" in search(service)["hits"][0]["text"]


@pytest.mark.parametrize("variant", ["quantized", "full"])
def test_a_search_has_the_same_answer_in_a_batch_as_alone(service, variant):
    swap(service, variant).raise_for_status()
    queries = [QUERY, "insomnia", "how do I keep copies of my files? " * 30, "bread", "rain"]
    alone = [search(service, query)["hits"] for query in queries]
    with ThreadPoolExecutor(len(queries)) as threads, send_only(service, "POST", "/rank", LONG_JOB):
        with send_only(service, "POST", "/rank", LONG_JOB):
            wait_until(lambda: health(service)["running"] == 2)
            answers = threads.map(lambda query: search(service, query)["hits"], queries)
            wait_until(lambda: health(service)["pending"] == len(queries))
        together = list(answers)  # from the one worker that is now free
    for hits, expected in zip(together, alone, strict=True):
        assert hits == [hit | {"score": pytest.approx(hit["score"], abs=1e-5)} for hit in expected]


def test_a_swap_beside_an_open_stream_stalls_no_search(service):
    with ThreadPoolExecutor(1) as thread:
        with service.http.stream("POST", "/embed", json=LONG_JOB) as response:
            lines = response.iter_lines()
            next(lines)
            swapping = thread.submit(swap, service, "quantized")
            wait_until(lambda: search(service)["model"] == "quantized")
            assert json.loads(next(lines))["model"] == "full"
            assert not swapping.done()
        swapping.result().raise_for_status()
    swap(service, "full").raise_for_status()


def test_a_live_swap_never_mixes_two_models(service):
    """A text scores 1 against itself only if one model made both vectors."""
    document = search(service)["hits"][0]["text"]
    before, answers = pids(service), []
    with notebook(service) as notes, ThreadPoolExecutor(1) as thread:
        write(notes, "a note")
        for typed, variant in [(" Quantized ", "quantized"), ("FULL", "full")]:
            swapping = thread.submit(swap, service, typed)
            while not swapping.done():
                answers.append(search(service, document))
            assert swapping.result().json() == {"variant": variant}
            answers += [search(service, document), write(notes, "a note")]
            assert [answer["model"] for answer in answers[-2:]] == [variant] * 2
            assert answers[-1]["hits"][-1]["score"] == pytest.approx(1, abs=1e-5)
    assert all(answer["hits"][0]["score"] == pytest.approx(1, abs=1e-5) for answer in answers)
    runners_up = {a["model"]: a["hits"][1]["score"] for a in answers if len(a["hits"]) == 5}
    assert runners_up["full"] != runners_up["quantized"]
    assert pids(service) == before


def test_each_connection_has_its_own_notes(service):
    with notebook(service) as mine, notebook(service) as yours:
        assert write(mine, "buy carrots")["hits"] == write(yours, "buy potatoes")["hits"] == []
        write(mine, "renew the passport")
        related = write(mine, "vegetables")["hits"]
        assert [hit["text"] for hit in related] == ["buy carrots", "renew the passport"]


def test_each_notebook_has_its_own_notes_over_plain_http(service):
    def post(notebook, text):
        return service.http.post("/notes", json={"notebook": notebook, "text": text})

    mine, yours = "a" * 16, "b" * 16
    assert post(mine, "buy carrots").json()["hits"] == post(yours, "buy leeks").json()["hits"] == []
    assert [hit["text"] for hit in post(mine, "vegetables").json()["hits"]] == ["buy carrots"]
    assert post("guessable", "vegetables").status_code == 422


def test_a_second_stage_reranks_what_the_search_found(service):
    hits = service.http.get("/rerank", params={"q": QUERY, "limit": 3}).json()["hits"]
    scores = [hit["score"] for hit in hits]
    assert "puncture" in hits[0]["text"] and len(hits) == 3 and scores == sorted(scores)[::-1]
    assert scores[0] != search(service)["hits"][0]["score"]
    (same,) = service.http.get("/rerank", params={"q": hits[1]["text"], "limit": 1}).json()["hits"]
    assert same == {"text": hits[1]["text"], "score": pytest.approx(1, abs=1e-5)}


@pytest.mark.parametrize("note", ["  ", "x" * 2_001, b"bytes"], ids=["blank", "long", "binary"])
def test_a_bad_note_closes_the_connection_with_the_reason(service, note):
    with notebook(service) as notes, pytest.raises(ConnectionClosed, match="1 to 2000 characters"):
        write(notes, note)


@pytest.mark.parametrize(
    ("method", "path", "body", "words"),
    [
        ("GET", "/search?q=%20", None, "at least 1 character"),
        ("GET", "/search?q=a&limit=0", None, "greater than or equal to 1"),
        ("POST", "/embed", {"texts": []}, "at least 1 item"),
        ("POST", "/embed", {"texts": ["a"] * 2_001}, "at most 2000 items"),
        ("POST", "/embed", {"texts": ["a" * 2_001]}, "at most 2000 characters"),
        ("POST", "/embed", {"texts": ["\ud800"]}, "unicode"),
        ("POST", "/rank", {"texts": ["a"], "query": "a", "limit": float("nan")}, "finite"),
        ("PUT", "/model", {"variant": "tiny"}, "'full' or 'quantized'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(service, method, path, body, words):
    with send_only(service, method, path, body) as connection:
        response = connection.getresponse()
        assert response.status == 422
        assert words in json.load(response)["detail"][0]["msg"]


def test_a_huge_body_is_refused(service):
    assert service.http.post("/embed", json={"texts": ["a" * (9 << 20)]}).status_code == 413


def test_the_api_describes_itself(service):
    paths = service.http.get("/openapi.json").json()["paths"]
    assert set(paths) == {"/search", "/rerank", "/rank", "/embed", "/notes", "/model", "/health"}


def test_the_docs_page_is_sent_lines_as_plain_text(service):
    """It asks for the declared type, and cannot show several lines of any type named "json"."""
    operation = service.http.get("/openapi.json").json()["paths"]["/embed"]["post"]
    (declared,) = operation["responses"]["200"]["content"]
    response = service.http.post("/embed", json={"texts": ["a", "b"]}, headers={"Accept": declared})
    assert response.headers["Content-Type"] == "text/plain; charset=utf-8"
    assert [json.loads(line)["position"] for line in response.iter_lines()] == [0, 1]


def test_killed_workers_come_back_with_the_swapped_model(service):
    swap(service, "quantized").raise_for_status()
    expected, crashes = search(service), health(service)["crashes"]
    with notebook(service) as notes:
        write(notes, "kept in a worker")
        with send_only(service, "POST", "/rank", LONG_JOB) as victim:
            wait_until(lambda: health(service)["running"])
            for pid in pids(service):
                os.kill(pid, signal.SIGKILL)
            assert victim.getresponse().status == 503
        assert search(service) == expected
        wait_until(lambda: health(service)["crashes"] == crashes + 2)
        with pytest.raises(ConnectionClosed, match="Start again"):
            write(notes, "where is it?")
    swap(service, "full").raise_for_status()


@pytest.mark.slow
def test_a_swap_that_fails_keeps_the_old_model(model_files, tmp_path):
    repository = model_files[0].parents[2]
    without_quantized = shutil.ignore_patterns("blobs", model_files[2].name)
    shutil.copytree(repository, tmp_path / "hub" / repository.name, ignore=without_quantized)
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    with serve(tmp_path, *COMMAND, env=env) as service:
        before, expected, refused = pids(service), search(service), swap(service, "quantized")
        assert (refused.status_code, "unchanged" in refused.text) == (502, True)
        assert (search(service), pids(service)) == (expected, before)


def test_it_runs_inline_for_a_test(model_files, tmp_path):
    source = f"""
        import os, sys
        sys.path.insert(0, {str(EXAMPLE)!r})
        from app import app
        from fastapi.testclient import TestClient

        with TestClient(app) as client:
            assert "puncture" in client.get("/search?q={QUERY}").json()["hits"][0]["text"]
            texts = {{"query": "cat", "texts": ["tax", "kitten"] * 10}}
            assert client.post("/rank", json=texts).json()["hits"][0]["text"] == "kitten"
            assert len(client.post("/embed", json=texts).text.splitlines()) == 20
            assert client.put("/model", json={{"variant": "quantized"}}).status_code == 200
            with client.websocket_connect("/notes") as notes:
                notes.send_text("first")
                assert notes.receive_json() == {{"model": "quantized", "hits": []}}
            assert client.get("/health").json()["workers"][0]["pid"] == os.getpid()
    """
    run_script(tmp_path, source, env={"CALLQ_BACKEND": "inline"})


def test_health_shows_that_the_model_is_loaded(service):
    status = health(service)
    assert status["ready"]
    assert status["resources"] == [{"name": "Searcher", "workers": 2, "error": None}]


@pytest.mark.slow
def test_the_service_does_not_start_without_its_model(tmp_path):
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", *COMMAND, "--port", "0"]
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    assert ended.returncode != 0 and "ResourceError" in ended.stderr


@pytest.mark.slow
def test_ctrl_c_finishes_a_request_and_leaves_no_process(model_files, tmp_path):
    job = {"texts": LONG_JOB["texts"][:12]}
    with serve(tmp_path, *COMMAND) as service, ThreadPoolExecutor(1) as thread:
        with service.http.stream("POST", "/embed", json=job) as response:
            lines = response.iter_lines()
            next(lines)
            ending = thread.submit(service.press_ctrl_c)
            assert [json.loads(line)["position"] for line in lines] == list(range(1, 12))
        ending.result()
        assert "Application shutdown complete" in service.log
        assert "Traceback" not in service.log


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_a_request(model_files, tmp_path):
    with serve(tmp_path, *COMMAND) as service, send_only(service, "POST", "/rank", LONG_JOB):
        wait_until(lambda: health(service)["running"])
        workers = pids(service)
        os.killpg(service.process.pid, signal.SIGINT)
        wait_until(lambda: "to force quit" in service.log)
        os.killpg(service.process.pid, signal.SIGINT)
        wait_until(lambda: all(map(is_gone, [service.process.pid, *workers])))


@pytest.mark.slow
def test_a_reload_replaces_the_workers_and_their_code(model_files, tmp_path):
    def first_hit():
        with suppress(httpx.TransportError):  # the old server may close what it has just accepted
            return search(service)["hits"][0]["text"]

    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    with serve(tmp_path, "uvicorn", "app:app", "--reload") as service:
        old, tasks = pids(service), tmp_path / "tasks.py"
        assert "puncture" in first_hit()
        tasks.write_text(tasks.read_text().replace('read_text("utf-8")', "read_text().upper()"))
        wait_until(lambda: "PUNCTURE" in (first_hit() or ""), timeout=90)
        wait_until(lambda: all(map(is_gone, old)))  # their pool stays for a few seconds
        assert "Traceback" not in service.log
