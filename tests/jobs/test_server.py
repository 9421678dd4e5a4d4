"""`callq server`: whom it lets in, what it refuses, and what it shows."""

import base64
import http.client
import json
import subprocess
from contextlib import closing

import msgpack
import psutil
import pytest
from jobs.rig import CALLQ, callq_server
from support import require, wait_until

import callq
from callq.cli import main
from callq.jobs import StoreError
from callq.jobs.operations import Add, Forget, Take

pytest.importorskip("aiohttp")

MARKUP = '<img src=x onerror="document.title=1">\\"\n</script>'


@pytest.fixture
def uri(shared_http):
    return shared_http.uri


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    options = ["--verbose", "--max-request-mb", "1", "--allow-host", "Jobs.Test"]
    folder = tmp_path_factory.mktemp("guarded")
    with callq_server(folder, *options, env={"CALLQ_TOKEN": "s3cret\r\n"}) as service:
        yield service


def ask(service, method, path, body=None, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", service.port, timeout=30)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")


def test_by_default_it_listens_on_loopback_only(shared_http):
    sockets = psutil.Process(shared_http.process.pid).net_connections()
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "CALLQ_TOKEN"),
        (["--host", ""], "CALLQ_TOKEN"),
        (["--cert", "a.pem", "--no-tls"], "not both"),
        (["--cert", "missing.pem"], "cannot load --cert missing.pem: "),
        (["--store", "http://127.0.0.1:1"], "not another server"),
    ],
)
def test_a_bad_setting_stops_it_before_it_listens(capsys, options, message):
    assert main(["server", "--port", "0", *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "jobs.test"])
def test_off_loopback_it_will_not_send_the_token_in_clear(capsys, monkeypatch, host):
    monkeypatch.setenv("CALLQ_TOKEN", "s3cret")
    assert main(["server", "--host", host, "--port", "0"]) == 1
    assert "Give --cert FILE, or --no-tls" in capsys.readouterr().err


def test_a_host_that_is_no_name_is_explained(capsys, monkeypatch):
    monkeypatch.setenv("CALLQ_TOKEN", "s3cret")
    assert main(["server", "--host", "a..b", "--no-tls"]) == 1
    assert capsys.readouterr().err.startswith("callq: cannot listen on a..b")


def test_a_path_in_the_uri_is_sent_as_typed(shared_http):
    with pytest.raises(StoreError, match="/é x answered 404"):
        callq.JobQueue("q", f"{shared_http.uri}/é x")


def test_a_busy_port_is_explained(shared_http, monkeypatch):
    monkeypatch.setenv("CALLQ_URI", shared_http.uri)  # as set for clients in the same shell
    command = [*CALLQ, "server", "--port", str(shared_http.port)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert finished.returncode == 1
    assert finished.stderr.startswith(f"callq: cannot listen on 127.0.0.1:{shared_http.port}")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://elsewhere.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.test:9000", "Origin": "http://rebound.test:9000"}, 403),
        ({"Host": "localhost.rebound.test"}, 403),
        ({"Host": "[bad"}, 403),
        ({"Host": "LOCALHOST:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:9000"}, 200),
    ],
)
def test_a_foreign_page_takes_no_job(shared_http, queue, headers, status):
    queue.add_job({})
    assert (
        ask(shared_http, "POST", "/tasks", json.dumps({"queue": queue.name}), headers)[0] == status
    )
    assert queue.count() == (status == 403)


def test_every_route_needs_the_token(guarded):
    def basic(text):
        return "Basic " + base64.b64encode(text).decode()

    for method, path in [("GET", "/"), ("GET", "/metrics"), ("POST", "/tasks"), ("GET", "/status")]:
        for wrong in ("", "Bearer", "Bearer s3cre", "Bearer é", "Basic !", basic(b"s3cret:x")):
            assert ask(guarded, method, path, headers={"Authorization": wrong})[0] == 401
    for right in ("Bearer s3cret", "bearer  s3cret", basic(b"anyone:s3cret")):
        assert (
            ask(guarded, "GET", "/", headers={"Authorization": right, "Host": "jobs.test"})[0]
            == 200
        )


@pytest.mark.slow
def test_each_client_can_give_the_token(guarded, zaku, name, monkeypatch):
    with pytest.raises(StoreError, match=r"401.*CALLQ_TOKEN"):
        callq.JobQueue(name, guarded.uri)
    with_password = guarded.uri.replace("//", "//user:s3cret@")
    zaku.TaskQ(name=name, uri=with_password).add({})
    with (
        callq.JobQueue(name, guarded.uri, token="s3cret") as a,
        callq.JobQueue(name, with_password) as b,
    ):
        monkeypatch.setenv("CALLQ_TOKEN", "s3cret\n")
        with callq.JobQueue(name, guarded.uri) as c:
            assert a.count() == b.count() == c.count() == 1
    wait_until(lambda: "PUT /tasks" in guarded.log.read_text())
    assert "s3cret" not in guarded.log.read_text()


def test_tls(tmp_path, stack, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "req -x509 -nodes -newkey ed25519 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([require("openssl"), *make.split(), "-out", cert, "-keyout", key], check=True)
    server = stack.enter_context(callq_server(tmp_path, "--cert", cert, "--key", key))
    uri = server.uri.replace("http", "https")
    with pytest.raises(StoreError, match="SSL_CERT_FILE"):
        callq.JobQueue("q", uri)
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    with callq.JobQueue("q", uri) as queue:
        assert queue.inspect(queue.add_job("secret")).value == "secret"
    server.process.terminate()
    assert server.process.wait() == 0


def test_an_oversized_request_is_refused_before_its_body_is_sent(shared_http):
    status, text = ask(shared_http, "PUT", "/tasks", headers={"Content-Length": "256000001"})
    assert (status, "the limit is 256000000" in text) == (413, True)


def test_the_limit_holds_for_real_bodies(guarded, name):
    chunks, token = iter([bytes(600_000)] * 2), {"Authorization": "Bearer s3cret"}
    assert ask(guarded, "PUT", "/tasks", chunks, token)[0] == 413
    with callq.JobQueue(name, guarded.uri, token="s3cret") as queue:
        with pytest.raises(StoreError, match=r"413.*the limit is 1000000"):
            queue.add_job(bytes(20_000_000))
        queue.add_job(bytes(900_000))
        assert queue.count() == 1


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("POST /tasks", b"", "JSON"),
        ("POST /tasks", b"\xff\xfe\xfd", "JSON"),
        ("POST /tasks", b"[]", "found list"),
        ("POST /tasks", b"[" * 50_000, "JSON"),
        ("POST /tasks", b'{"queue": 5}', "queue must be a string"),
        ("POST /tasks", b'{"queue": "\\ud800"}', "surrogate"),
        ("DELETE /tasks", b'{"queue": "q"}', "job_id"),
        ("PUT /tasks/unstale", b'{"queue": "q", "ttl": NaN}', "ttl"),
        ("POST /subscribe_stream", b'{"queue": "q", "topic_id": "t", "timeout": -1}', "timeout"),
        ("POST /subscribe_one", b'{"queue": "q", "topic_id": "t"}', "timeout is missing"),
        ("PUT /tasks", b"\xc1", "msgpack"),
        ("PUT /tasks", b"\xdd\xff\xff\xff\xff", "exceeds"),
        ("PUT /tasks", msgpack.packb([[[]] * 100] * 100), "too many lists"),
        ("PUT /tasks", msgpack.packb({"queue": "q", "payload": "text"}), "payload must be binary"),
        ("POST /callq/3/_remove", msgpack.packb([{}, None]), "no operation"),
        ("POST /callq/3/extend_leases", msgpack.packb([{"outage": 1}, None]), "no operation"),
        ("POST /callq/3/take", msgpack.packb([{"queue": "q"}, None]), "token is missing"),
        ("POST /callq/3/take", msgpack.packb([vars(Take("q", "f" * 16, 1)), None]), "token must"),
        ("POST /callq/3/clear", msgpack.packb([{"queue": "q"}, ["sender", "x"]]), "number"),
        ("POST /callq/3/add", msgpack.packb([vars(Add("q", ["a"], [])), None]), "as many"),
        ("POST /callq/3/forget", msgpack.packb([vars(Forget("q", ["a"], [])), None]), "as many"),
        ("POST /callq/3/listen", msgpack.packb({"queue": "q", "subject": "x"}), "cursor"),
        ("POST /callq/1/queues", msgpack.packb([[], None]), "format 3"),
        ("GET /status/dead?queue=q&skip=x", None, "skip=N"),
        ("GET /status/failures?queue=q", None, "id must be"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_malformed_request_gets_a_400_that_names_the_cause(shared_http, route, body, cause):
    status, text = ask(shared_http, *route.split(), body)
    assert status == 400 and cause in text


def test_what_is_not_http_gets_a_400_and_one_line_in_the_log(shared_http):
    assert ask(shared_http, "PUT", "/tasks", headers={"Content-Length": "x"})[0] == 400
    log = shared_http.log.read_text()
    assert "Invalid character in Content-Length" in log and "Traceback" not in log


@pytest.mark.slow
def test_a_body_that_breaks_off_gets_a_408(shared_http):
    status, text = ask(shared_http, "PUT", "/tasks", b"abc", {"Content-Length": "10"})
    assert (status, "broke off after 3 bytes" in text) == (408, True)


def test_payloads_are_never_decoded(shared_http, name):
    body = msgpack.packb({"queue": name, "payload": b"\xc1 is not msgpack"})
    assert ask(shared_http, "PUT", "/tasks", body) == (200, "OK")
    assert ask(shared_http, "GET", "/status")[0] == 200
    assert ask(shared_http, "POST", "/tasks", json.dumps({"queue": name}))[1].endswith(
        "not msgpack"
    )


@pytest.mark.parametrize("path", ["/static/pyproject.toml", "/pyproject.toml", "/page/page.js"])
def test_no_file_is_served(shared_http, path):
    assert ask(shared_http, "GET", path)[0] == 404


def test_metrics(shared_http, connect, name):
    from prometheus_client.parser import text_string_to_metric_families

    queue = connect(name + MARKUP)
    queue.add_jobs(range(4))
    queue.mark_done(queue.take()[0])
    queue.take()
    samples = {
        (sample.name, sample.labels.get("state")): sample.value
        for family in text_string_to_metric_families(ask(shared_http, "GET", "/metrics")[1])
        for sample in family.samples
        if sample.labels["queue"] == queue.name
    }
    assert samples.pop(("callq_oldest_wait_seconds", None)) > 0
    assert samples == {
        ("callq_jobs", "waiting"): 2,
        ("callq_jobs", "delayed"): 0,
        ("callq_jobs", "held"): 1,
        ("callq_jobs", "dead"): 0,
        ("callq_jobs_done_total", None): 1,
    }
