import importlib.util
import sys
import types
import uuid
from contextlib import ExitStack

import pytest
from jobs.rig import Program, callq_server, redis_server
from support import slow

import callq


@pytest.fixture(autouse=True)
def private_defaults(monkeypatch, tmp_path):
    """No test reads the settings of the person who runs it, or touches their jobs."""
    monkeypatch.delenv("CALLQ_URI", raising=False)
    monkeypatch.delenv("CALLQ_TOKEN", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    pytest.importorskip("redis")
    with redis_server(tmp_path_factory.mktemp("redis")) as service:
        yield service


@pytest.fixture(scope="session")
def shared_http(tmp_path_factory):
    pytest.importorskip("aiohttp")
    with callq_server(tmp_path_factory.mktemp("http")) as service:
        yield service
    assert "Traceback" not in service.log.read_text()


@pytest.fixture(scope="session")
def shared_http_redis(tmp_path_factory, shared_redis):
    pytest.importorskip("aiohttp")
    with callq_server(tmp_path_factory.mktemp("http"), store=f"{shared_redis.uri}/1") as service:
        yield service


@pytest.fixture(params=["redis", "http"])
def remote(request):
    return request.getfixturevalue(f"shared_{request.param}")


@pytest.fixture(params=[slow("redis"), slow("http")])
def own_service(request, tmp_path):
    """A server that the test may kill."""
    pytest.importorskip({"redis": "redis", "http": "aiohttp"}[request.param])
    with {"redis": redis_server, "http": callq_server}[request.param](tmp_path) as service:
        yield service


@pytest.fixture(params=["sqlite", slow("redis"), slow("http")])
def uri(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "jobs.db")
    return request.getfixturevalue(f"shared_{request.param}").uri


@pytest.fixture(scope="module")
def heartbeats():
    consumers = {}
    yield consumers
    for consumer in consumers.values():
        consumer.close()


@pytest.fixture
def warm(heartbeats, uri):
    """Keeps a consumer open, so that a module's tests of a server share one heartbeat process."""
    if "://" in uri and uri not in heartbeats:
        heartbeats[uri] = callq.JobQueue("warm", uri)
        heartbeats[uri].take()


@pytest.fixture
def name():
    return f"test-{uuid.uuid4()}"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(stack, name, uri):
    """Opens the test's queue once more, as another consumer would."""
    return lambda name=name, **options: stack.enter_context(callq.JobQueue(name, uri, **options))


@pytest.fixture
def queue(connect):
    return connect()


@pytest.fixture
def run(stack, name, uri):
    return lambda source, **options: stack.enter_context(Program(source, name, uri, **options))


@pytest.fixture
def zaku(monkeypatch):
    """The real zaku, which imports torch for every payload without depending on it."""
    if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
        stand_in = types.ModuleType("torch")
        stand_in.Tensor = type("Tensor", (), {})
        monkeypatch.setitem(sys.modules, "torch", stand_in)
    return pytest.importorskip("zaku")
