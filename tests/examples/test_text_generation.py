"""The text generation example, under real uvicorn and with the real model."""

import json
from importlib.util import find_spec

import psutil
import pytest
from huggingface_hub import snapshot_download
from support import ROOT, unavailable, wait_until
from web.serving import send_only, serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

COMMAND = "uvicorn", "--app-dir", ROOT / "examples" / "text_generation", "app:app"
# The model repeats itself on this, for far longer than the queue's grace.
ENDLESS = {"prompt": "List 200 animals.", "most_tokens": 2_000}
SHORT = {"prompt": "What is the capital of France?", "most_tokens": 12}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    if not (find_spec("torch") and find_spec("transformers")):
        unavailable('needs pip install ".[examples-torch]"')
    files = ["*.json", "*.txt", "model.safetensors"]
    try:
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    except OSError as error:
        unavailable(f"the model cannot be fetched: {error}")
    with serve(tmp_path_factory.mktemp("generation"), *COMMAND) as server:
        yield server


def worker(service):
    (only,) = service.http.get("/health").json()["workers"]
    return only


def pieces(service, question):
    response = service.http.post("/generate", json=question).raise_for_status()
    return [json.loads(line) for line in response.iter_lines()]


def test_a_reply_comes_in_pieces(service):
    reply = pieces(service, SHORT)
    assert len(reply) > 1 and "Paris" in "".join(reply)


def test_only_the_worker_loads_torch(service):
    def runs_torch(pid):
        return any("libtorch" in area.path for area in psutil.Process(pid).memory_maps())

    assert (runs_torch(service.process.pid), runs_torch(worker(service)["pid"])) == (False, True)


def test_a_client_that_leaves_stops_the_model_and_the_worker_stays(service):
    """The task waits for its thread, so if that ran on, the worker would be killed."""
    expected, pid = pieces(service, SHORT), worker(service)["pid"]
    with service.http.stream("POST", "/generate", json=ENDLESS) as response:
        lines = response.iter_lines()
        assert json.loads(next(lines))
        assert worker(service)["state"] == "busy"
    wait_until(lambda: worker(service)["state"] == "idle", timeout=100)
    assert (pieces(service, SHORT), worker(service)["pid"]) == (expected, pid)
    assert "Traceback" not in service.log


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ({"prompt": " "}, "at least 1 character"),
        ({"prompt": "a" * 1_001}, "at most 1000 characters"),
        ({"prompt": "a", "most_tokens": 2_001}, "less than or equal to 2000"),
        ({"prompt": "hi \ud83d"}, "unicode"),
        ({"prompt": "a", "most_tokens": float("nan")}, "finite"),
        ({"prompt": "a", "most_tokens": float("inf")}, "finite"),
        ({"prompt": "a", "max_tokens": 5}, "'max_tokens': the fields are prompt and most_tokens"),
        ({"prompt": "a", "\ud83d": 5}, "there is no field"),
    ],
)
def test_bad_input_is_refused_with_its_cause(service, question, words):
    with send_only(service, "POST", "/generate", question) as connection:
        response = connection.getresponse()
        assert response.status == 422 and words in json.load(response)["detail"][0]["msg"]
